"""Telling Dagster, MLflow and the terminal of one experiment's steps, as they go and as they end."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args, get_type_hints

import dagster as dg
from dagster._core.definitions.source_asset import SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION
from dagster._core.events import AssetMaterializationPlannedData

from assets.build import find_current
from assets.planner.plan import AssetPartition, Step
from assets.planner.run_state import RunState
from assets.planner.selection import partition_ranges
from assets.registry import POLICY_LOADERS
from assets.to_dagster import Metadata, asset_key, metadata_of, partition_key
from assets.tracking import is_tracked, track, track_training
from ops.checks import ChecksFailed
from pipeline.executors.executor import Event, Failure, LogMessage, StepResult
from resources.errors import CraftlineError, one_line
from resources.runtime.progress import Pace, say
from resources.store.artifact import Artifact
from resources.store.checkpoints import Point, Update
from resources.store.manifest import CheckResult

# What Dagster is told about an asset's partitions. The job and the assets' own steps say the same.


# Dagster has no public way to say either, outside an asset job or before its step ends.


# Dagster exports the type of this argument only through the signature that takes it.
_CheckTarget = get_args(get_type_hints(dg.AssetCheckEvaluation)["target_materialization_data"])[0]

Results = Mapping[str | None, tuple[CheckResult, ...]]
"""An asset's checks, by partition."""

ALREADY_REPORTED = {SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION: True}
"""As a step's metadata. Otherwise Dagster reports every partition again as the step ends, with one data version."""


def materialisation(experiment: str, artifact: Artifact, metadata: Metadata) -> dg.AssetMaterialization:
    manifest = artifact.manifest
    tags = {"dagster/data_version": manifest.fingerprint, "dagster/data_version_is_user_provided": "true"}
    partition = partition_key(manifest.asset, manifest.partition)
    return dg.AssetMaterialization(asset_key(experiment, manifest.asset), None, metadata, partition, tags)


def observation(experiment: str, node: AssetPartition, metadata: Metadata) -> dg.AssetObservation:
    return dg.AssetObservation(asset_key(experiment, node.asset), partition=partition_key(*node), metadata=metadata)


def report_attempt(context: dg.OpExecutionContext, experiment: str, node: AssetPartition) -> None:
    """The partition then shows as materialising, and as failed if the run fails without it."""
    planned = AssetMaterializationPlannedData(asset_key(experiment, node.asset), partition_key(*node))
    event = dg.DagsterEvent.build_asset_materialization_planned_event(context.job_name, str(context.op_handle), planned)
    context.instance.report_dagster_event(event, context.run.run_id)


class CheckOutcome(NamedTuple):
    name: str
    passed: bool
    description: str | None


def check_outcomes(results: Results) -> Iterator[CheckOutcome]:
    """One for each check of an asset, from its partitions' results."""
    for name in dict.fromkeys(result.name for own in results.values() for result in own):
        problems = {key: r.problem for key, own in results.items() for r in own if r.name == name and r.problem}
        if problems:
            where = _partitions(list(problems))
            yield CheckOutcome(name, False, f"{where and f'Failed on {where}. '}{next(iter(problems.values()))}")
        else:
            yield CheckOutcome(name, True, f"Passed on {where}." if (where := _partitions(list(results))) else None)


def _partitions(keys: list[str | None]) -> str:
    return partition_ranges(sorted(filter(None, keys), key=lambda key: (len(key), key)))


def check_evaluations(
    instance: dg.DagsterInstance, experiment: str, results: Mapping[str, Results], nodes: Iterable[AssetPartition]
) -> Iterator[dg.AssetCheckEvaluation]:
    """Of the assets of `nodes`, from a step that is not their own. `results` are by asset."""
    for asset in dict.fromkeys(node.asset for node in nodes if any(results.get(node.asset, {}).values())):
        key = asset_key(experiment, asset)
        target: Any = None  # the UI shows a check as not run unless it points at the latest materialisation
        for record in instance.fetch_materializations(key, limit=1).records:
            target = _CheckTarget(storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp)
        for name, passed, text in check_outcomes(results[asset]):
            yield dg.AssetCheckEvaluation(key, name, passed, description=text, target_materialization_data=target)


if TYPE_CHECKING:
    from resources.tracking.mlflow_tracker import Tracker

log = logging.getLogger(__name__)

SECONDS_BETWEEN_EVENTS, SECONDS_AFTER_AN_OUTAGE = 5, 300


class Reporter:
    def __init__(self, run_state: RunState, run_id: str, tracker: Callable[[], "Tracker"]) -> None:
        self._run_state, self._run_id, self._tracker = run_state, run_id, tracker
        self._name = run_state.plan.experiment.name
        self.context: dg.OpExecutionContext | None = None  # of the step of its run that is waiting
        self.checks: dict[str, dict[str | None, tuple[CheckResult, ...]]] = defaultdict(dict)  # by asset
        self._paces: dict[AssetPartition, Pace] = {}
        self._open_runs: dict[AssetPartition, str] = {}  # MLflow's
        self._live_links: dict[AssetPartition, Metadata] = {}
        self._unsent: dict[AssetPartition, list[Point]] = defaultdict(list)
        self._next_try = 0.0

    def progress(self, step: Step, update: Update) -> None:
        if update.points and step.asset in POLICY_LOADERS:
            self._stream(step, update)
        if (context := self.context) is None:  # a later variant's step, whose run has not begun
            return
        for note in update.notes:
            context.log.info(f"{step.name}: {note}")
        if not update.reading:
            return
        if step.node not in self._paces:
            self._paces[step.node] = Pace(SECONDS_BETWEEN_EVENTS)
            self._attempted(context, step)
        elif not self._paces[step.node].is_due():
            return
        context.log.info(f"{step.name}: {update.reading.text}")
        metadata: Metadata = {"progress": update.reading.text, **self._live_links.get(step.node, {})}
        context.instance.report_runless_asset_event(observation(self._name, step.node, metadata))

    def report(self, event: Event) -> Iterator[dg.AssetMaterialization]:
        """A step is in the `RunState` afterwards."""
        assert self.context
        if isinstance(event, LogMessage):
            self.context.log.info(event.text)
            if not event.is_log:
                say(event.text)
        elif event.error:
            self._failed(event.step, event.error)
        else:
            yield from self._published(event)

    def close(self) -> None:
        for node in list(self._open_runs):
            self._end_run(node, "KILLED")

    def _stream(self, step: Step, update: Update) -> None:
        """Points that MLflow does not take wait, and so does the next try."""
        self._unsent[step.node] += update.points
        if time.monotonic() < self._next_try:
            return
        self._next_try = time.monotonic() + SECONDS_AFTER_AN_OUTAGE
        with self._catching_up_later(step):
            if step.node not in self._open_runs:
                run_id = track_training(self._tracker(), self._name, step, update.inputs, self._run_id)
                self._open_runs[step.node], self._live_links[step.node] = run_id, self._link(run_id)
            self._tracker().log_curves(self._open_runs[step.node], self._unsent[step.node])
            self._unsent[step.node], self._next_try = [], 0

    def _published(self, result: StepResult) -> Iterator[dg.AssetMaterialization]:
        step, was_built, store = result.step, result.built_by is not None, self._run_state.home.store
        mlflow_run, is_told = None, False
        try:
            if (artifact := find_current(step, store)) is None:
                raise CraftlineError("It was taken out of the store as soon as it was built. Run again.")
            metadata = {**metadata_of(self._name, artifact), "state": "built" if was_built else "reused"}
            with self._catching_up_later(step):
                mlflow_run = track(self._tracker(), store, self._name, artifact) if is_tracked(step.asset) else None
                metadata, is_told = self._link(mlflow_run) | metadata, True
        except Exception as error:  # noqa: BLE001 - it fails this step, and the others go on
            self._run_state.mark_failed(step, failure := Failure.of(error).as_error())
            self._failed(step, failure)
            return
        self._end_run(step.node, "FINISHED" if is_told and not mlflow_run else None)
        self.checks[step.asset][step.node.partition] = artifact.manifest.checks
        self._done(step, artifact, was_built)
        yield materialisation(self._name, artifact, metadata | (result.built_by or {}))
        if is_told:
            self._run_state.reported.add(artifact, mlflow_run)

    def _done(self, step: Step, artifact: Artifact, was_built: bool) -> None:
        self._run_state.mark_done(step, artifact, was_built)
        if was_built:
            say(f"built   {step.name} in {artifact.manifest.timings.seconds:.1f} s")

    def _failed(self, step: Step, error: CraftlineError) -> None:
        assert self.context
        self._attempted(self.context, step)
        self.context.log.error(f"{step.name} failed: {error.message}\n{error.traceback or ''}".strip())
        say(f"failed  {step.name}")
        self._end_run(step.node, "FAILED")
        if isinstance(error, ChecksFailed):
            self.checks[step.asset][step.node.partition] = tuple(error.results)

    def _attempted(self, context: dg.OpExecutionContext, step: Step) -> None:
        self._run_state.reported.forget(step.name)
        report_attempt(context, self._name, step.node)

    def _link(self, mlflow_run: str | None) -> Metadata:
        return {"mlflow": dg.MetadataValue.url(self._tracker().link(mlflow_run))} if mlflow_run else {}

    def _end_run(self, node: AssetPartition, status: Literal["FINISHED", "FAILED", "KILLED"] | None) -> None:
        """With no status, it is left to its checkpoint."""
        if (run_id := self._open_runs.pop(node, None)) and status:
            with self._catching_up_later(self._run_state.plan.steps[node]):
                self._tracker().end_run(run_id, status)

    @contextmanager
    def _catching_up_later(self, step: Step) -> Iterator[None]:
        try:
            yield
        except CraftlineError:
            raise
        except Exception as error:  # noqa: BLE001 - the store is the truth, and MLflow can catch up
            log.warning("MLflow was not told of %s (%s). The next run tells it.", step.name, one_line(error))
