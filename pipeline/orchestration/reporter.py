"""Dagster, MLflow and the terminal are told here of a run's steps, as they go and as they end.

The whole-graph job and the assets' own steps both report through this, so they say the same.

A `Step` builds one partition of an asset, which is its *node*, and its output in the store is an *artifact*. A *Dagster
step* is an op or an asset's body, which waits for many of those. The *whole-graph job* is the job of ops that builds
all that an experiment lacks. A `RunState` collects how each step ended.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, NamedTuple

import dagster as dg

from assets.build import find_current
from assets.planner.plan import AssetPartition, Step
from assets.planner.run_state import RunState
from assets.planner.selection import partition_ranges
from assets.registry import GRAPH, POLICY_LOADERS
from assets.to_dagster import Metadata, asset_key, metadata_of, partition_key
from assets.tracking import is_tracked, track, track_training
from ops.checks import ChecksFailed
from pipeline.executors.executor import Event, Failure, LogMessage, StepResult
from pipeline.orchestration import dagster_internals
from resources.errors import CraftlineError, one_line
from resources.runtime.progress import Pace, say
from resources.store.artifact import Artifact
from resources.store.checkpoints import CurvePoint, ProgressUpdate
from resources.store.manifest import CheckResult

if TYPE_CHECKING:
    from resources.tracking.mlflow_tracker import Tracker

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_PROGRESS_EVENTS = 5
_SECONDS_AFTER_AN_OUTAGE = 300  # before MLflow is sent a curve again


class CheckOutcome(NamedTuple):
    """A `CheckOutcome` is the result of one check over all the partitions of an asset that a run has reported."""

    name: str
    passed: bool
    description: str | None


class Reporter:
    """A `Reporter` reports the steps of one experiment in one Dagster run.

    `context` must be set to that of the Dagster step whose turn it is, before anything is reported. `get_tracker`
    opens MLflow, and is called only when MLflow has something to hear.
    """

    def __init__(self, run_state: RunState, dagster_run_id: str, get_tracker: Callable[[], "Tracker"]) -> None:
        self.context: dg.OpExecutionContext | None = None
        self._run_state = run_state
        self._experiment_name = run_state.plan.experiment.name
        self._dagster_run_id = dagster_run_id
        self._get_tracker = get_tracker

        # The results of each partition's checks, by asset and then by partition.
        self._checks: dict[str, dict[str | None, tuple[CheckResult, ...]]] = defaultdict(dict)
        self._assets_with_new_checks: set[str] = set()  # since `check_evaluations` last yielded theirs
        self._progress_paces: dict[AssetPartition, Pace] = {}

        # A step that trains a policy has an MLflow run open while it does, and its curve is sent as it comes.
        self._open_mlflow_runs: dict[AssetPartition, str] = {}
        self._mlflow_links: dict[AssetPartition, Metadata] = {}
        self._unsent_points: dict[AssetPartition, list[CurvePoint]] = defaultdict(list)
        self._next_mlflow_try = 0.0

    def report_progress(self, step: Step, update: ProgressUpdate) -> None:
        """Pass on a running step's curve to MLflow, and its notes and progress to Dagster."""
        if update.points and step.asset in POLICY_LOADERS:
            self._send_curve(step, update)

        context = self.context
        if context is None:  # the step belongs to a later variant, whose run has not begun
            return
        for note in update.notes:
            context.log.info(f"{step.name}: {note}")
        if not update.reading:
            return

        if step.node not in self._progress_paces:
            self._progress_paces[step.node] = Pace(_SECONDS_BETWEEN_PROGRESS_EVENTS)
            self._report_attempt(context, step)
        elif not self._progress_paces[step.node].is_due():
            return

        context.log.info(f"{step.name}: {update.reading.text}")
        observation = dg.AssetObservation(
            asset_key(self._experiment_name, step.asset),
            partition=partition_key(*step.node),
            metadata={"progress": update.reading.text, **self._mlflow_links.get(step.node, {})},
        )
        context.instance.report_runless_asset_event(observation)

    def report(self, event: Event) -> Iterator[dg.AssetMaterialization]:
        """Report a message or an ended step, and yield what the Dagster step must yield for it.

        Afterwards an ended step has its state in the `RunState`.
        """
        assert self.context
        if isinstance(event, LogMessage):
            self.context.log.info(event.text)
            if not event.is_job_output:
                say(event.text)
        elif event.error:
            self._report_failure(event.step, event.error)
        else:
            yield from self._report_success(event)

    def check_outcomes(self, asset: str) -> Iterator[CheckOutcome]:
        """Yield the outcome of each of an asset's checks, over the partitions that have been reported."""
        results_by_check: dict[str, dict[str | None, CheckResult]] = defaultdict(dict)
        for partition, results in self._checks[asset].items():
            for result in results:
                results_by_check[result.name][partition] = result

        for name, results_by_partition in results_by_check.items():
            problems = {
                partition: result.problem for partition, result in results_by_partition.items() if result.problem
            }
            if problems:
                failed_on = _describe_partitions(problems)
                first_problem = next(iter(problems.values()))
                yield CheckOutcome(
                    name, False, f"Failed on {failed_on}. {first_problem}" if failed_on else first_problem
                )
            else:
                passed_on = _describe_partitions(results_by_partition)
                yield CheckOutcome(name, True, f"Passed on {passed_on}." if passed_on else None)

    def check_evaluations(
        self, instance: dg.DagsterInstance, nodes: Iterable[AssetPartition]
    ) -> Iterator[dg.AssetCheckEvaluation]:
        """Yield the checks of `nodes`' assets that have news, in the form that any Dagster step can use."""
        for asset in dict.fromkeys(node.asset for node in nodes):
            if asset not in self._assets_with_new_checks:
                continue
            self._assets_with_new_checks.remove(asset)

            self.skip_unreached_checks(instance, asset)
            outcomes = list(self.check_outcomes(asset))
            if not outcomes:
                continue

            # The UI shows a check as not run unless it points at the asset's latest materialisation.
            key = asset_key(self._experiment_name, asset)
            latest = instance.fetch_materializations(key, limit=1).records
            target = dagster_internals.check_target(latest[0]) if latest else None
            for outcome in outcomes:
                yield dg.AssetCheckEvaluation(
                    key,
                    outcome.name,
                    outcome.passed,
                    description=outcome.description,
                    target_materialization_data=target,
                )

    def skip_unreached_checks(self, instance: dg.DagsterInstance, asset: str) -> None:
        """If the asset has failed, have the checks that none of its partitions got as far as show as not run."""
        if not any(node.asset == asset for node in self._run_state.errors):
            return
        reached = {outcome.name for outcome in self.check_outcomes(asset)}
        for check in GRAPH[asset].load_checks():
            if check.name not in reached:
                key = dg.AssetCheckKey(asset_key(self._experiment_name, asset), check.name)
                dagster_internals.report_check_skipped(instance, key)

    def show_as_failed(self, context: dg.OpExecutionContext, step: Step, error: CraftlineError) -> None:
        """Have the step's partition turn red as the run fails, and note the checks that it has failed."""
        self._report_attempt(context, step)
        self._assets_with_new_checks.add(step.asset)
        if isinstance(error, ChecksFailed):
            self._checks[step.asset][step.node.partition] = tuple(error.results)
        elif error.check in [check.name for check in GRAPH[step.asset].load_checks()]:
            self._checks[step.asset][step.node.partition] = (CheckResult(name=error.check, problem=error.message),)

    def close(self) -> None:
        """End the MLflow runs of steps that are still training, as killed."""
        for node in list(self._open_mlflow_runs):
            self._end_mlflow_run(node, "KILLED")

    def _report_success(self, result: StepResult) -> Iterator[dg.AssetMaterialization]:
        step = result.step
        was_built = result.built_by is not None
        store = self._run_state.home.store
        mlflow_run_id = None
        is_mlflow_told = False
        try:
            artifact = find_current(step, store)
            if artifact is None:
                raise CraftlineError("It was taken out of the store as soon as it was built. Run again.")
            metadata = {**metadata_of(self._experiment_name, artifact), "state": "built" if was_built else "reused"}
            with self._tolerating_mlflow_errors(step):
                if is_tracked(step.asset):
                    mlflow_run_id = track(self._get_tracker(), store, self._experiment_name, artifact)
                metadata = {**self._link_to_mlflow(mlflow_run_id), **metadata}
                is_mlflow_told = True
        except Exception as error:  # noqa: BLE001 - it fails this step, and the others go on
            failure = Failure.of(error).as_error()
            self._run_state.mark_failed(step, failure)
            self._report_failure(step, failure)
            return

        if is_mlflow_told and not mlflow_run_id:
            self._end_mlflow_run(step.node, "FINISHED")
        else:  # logging its checkpoint ends the run, either just now or when MLflow catches up
            self._open_mlflow_runs.pop(step.node, None)

        self._checks[step.asset][step.node.partition] = artifact.manifest.checks
        self._assets_with_new_checks.add(step.asset)
        self._run_state.mark_done(step, artifact, was_built)
        if was_built:
            say(f"built   {step.name} in {artifact.manifest.timings.seconds:.1f} s")

        yield materialisation(self._experiment_name, artifact, {**metadata, **(result.built_by or {})})
        if is_mlflow_told:  # and Dagster has now been told too, so no later run need report it
            self._run_state.reported.add(artifact, mlflow_run_id)

    def _report_failure(self, step: Step, error: CraftlineError) -> None:
        assert self.context
        self.show_as_failed(self.context, step, error)
        self.context.log.error(f"{step.name} failed: {error.message}\n{error.traceback or ''}".strip())
        say(f"failed  {step.name}")
        self._end_mlflow_run(step.node, "FAILED")

    def _report_attempt(self, context: dg.OpExecutionContext, step: Step) -> None:
        """Have the step's partition show as materialising, and as failed if the run fails without it."""
        self._run_state.reported.forget(step.name)
        key = asset_key(self._experiment_name, step.asset)
        dagster_internals.report_planned(context, key, partition_key(*step.node))

    def _send_curve(self, step: Step, update: ProgressUpdate) -> None:
        """Send a training step's new points to its MLflow run. If MLflow fails, they wait for a later try."""
        self._unsent_points[step.node] += update.points
        if time.monotonic() < self._next_mlflow_try:
            return

        self._next_mlflow_try = time.monotonic() + _SECONDS_AFTER_AN_OUTAGE  # unless the block gets to its end
        with self._tolerating_mlflow_errors(step):
            tracker = self._get_tracker()
            if step.node not in self._open_mlflow_runs:
                run_id = track_training(tracker, self._experiment_name, step, update.inputs, self._dagster_run_id)
                self._mlflow_links[step.node] = self._link_to_mlflow(run_id)
                self._open_mlflow_runs[step.node] = run_id
            tracker.log_curves(self._open_mlflow_runs[step.node], self._unsent_points[step.node])
            self._unsent_points[step.node] = []
            self._next_mlflow_try = 0

    def _link_to_mlflow(self, mlflow_run_id: str | None) -> Metadata:
        if not mlflow_run_id:
            return {}
        return {"mlflow": dg.MetadataValue.url(self._get_tracker().link(mlflow_run_id))}

    def _end_mlflow_run(self, node: AssetPartition, status: Literal["FINISHED", "FAILED", "KILLED"]) -> None:
        """End the MLflow run that was opened while this step trained, if there is one."""
        run_id = self._open_mlflow_runs.pop(node, None)
        if run_id:
            with self._tolerating_mlflow_errors(self._run_state.plan.steps[node]):
                self._get_tracker().end_run(run_id, status)

    @contextmanager
    def _tolerating_mlflow_errors(self, step: Step) -> Iterator[None]:
        """Turn an error in the block into a warning, unless it is one of Craftline's own."""
        try:
            yield
        except CraftlineError:
            raise
        except Exception as error:  # noqa: BLE001 - the store is the truth, and MLflow can catch up
            log.warning("MLflow was not told of %s (%s). The next run tells it.", step.name, one_line(error))


def materialisation(experiment: str, artifact: Artifact, metadata: Metadata) -> dg.AssetMaterialization:
    """Return the event that tells Dagster of an artifact, with its fingerprint as the data version."""
    manifest = artifact.manifest
    return dg.AssetMaterialization(
        asset_key(experiment, manifest.asset),
        metadata=metadata,
        partition=partition_key(manifest.asset, manifest.partition),
        tags={"dagster/data_version": manifest.fingerprint, "dagster/data_version_is_user_provided": "true"},
    )


def _describe_partitions(partitions: Iterable[str | None]) -> str:
    """Write partitions as ranges, as in `0-3,7`. The text is empty for an unpartitioned asset."""
    keys = [partition for partition in partitions if partition]
    return partition_ranges(sorted(keys, key=lambda key: (len(key), key)))  # so that 10 follows 9
