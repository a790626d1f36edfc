"""Telling Dagster, MLflow and the terminal of one experiment's steps, as they go and as they end."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

import dagster as dg

from assets.build import find_current
from assets.planner.plan import AssetPartition, Step
from assets.planner.run_state import RunState
from assets.registry import POLICY_LOADERS
from assets.to_dagster import Metadata, metadata_of
from assets.tracking import is_tracked, track, track_training
from ops.checks import ChecksFailed
from pipeline.executors.executor import Event, Failure, LogMessage, StepResult
from pipeline.orchestration.events import materialisation, observation, report_attempt
from resources.errors import CraftlineError, one_line
from resources.runtime.progress import Pace, say
from resources.store.artifact import Artifact
from resources.store.checkpoints import Point, Update
from resources.store.manifest import CheckResult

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
