"""One Dagster run's work: build or reuse a step, then tell MLflow. Assets and the whole-graph job share it."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import dagster as dg

from assets.build import ensure
from assets.planner.plan import AssetPartition, Step
from assets.planner.run_state import RunState
from assets.preflight import preflight
from assets.registry import place_of
from assets.to_dagster import Metadata, metadata_of
from assets.tracking import track
from ops.checks import ChecksFailed
from pipeline.executors.dispatcher import Dispatcher
from pipeline.executors.executor import LogMessage, StepResult
from resources.errors import CraftlineError, one_line
from resources.runtime.progress import say
from resources.store.artifact import Artifact
from resources.store.manifest import CheckResult

if TYPE_CHECKING:
    from resources.tracking.mlflow_tracker import Tracker

log = logging.getLogger(__name__)


class Materialised(NamedTuple):
    artifact: Artifact
    was_built: bool
    metadata: Metadata
    is_tracked: bool
    mlflow_run: str | None = None


class Session:
    def __init__(self, run_state: RunState) -> None:
        self.run_state, self.experiment = run_state, run_state.plan.experiment
        self._dispatcher, self._is_prepared = Dispatcher(run_state), False

    @cached_property
    def tracker(self) -> "Tracker":
        from resources.tracking.mlflow_tracker import Tracker  # slow to import, and the UI's reloads don't need it

        return Tracker(self.run_state.home)

    def prepare(self, steps: Sequence[Step]) -> None:
        """Refuse now what would fail after hours."""
        if self._is_prepared:
            return
        self._dispatcher.check(steps)
        _ = self.tracker
        if local := [step for step in steps if place_of(step.asset, self.experiment.execution) == "here"]:
            preflight(self.run_state.plan, local, self.run_state.home.store)
        self._is_prepared = True

    def dispatch(self, steps: Sequence[Step], run_id: str, run_log: logging.Logger) -> Iterator[StepResult]:
        """Each step, once it has been built elsewhere or is ready to be materialised here."""
        for event in self._dispatcher.run(steps, run_id):
            if isinstance(event, LogMessage):
                run_log.info(event.text)
                if not event.is_log:
                    say(event.text)
            else:
                yield event

    def materialise(
        self, asset: str, context: dg.AssetExecutionContext
    ) -> Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]:
        """The body of every Dagster asset."""
        node = AssetPartition(asset, context.partition_key if context.has_partition_key else None)
        if (step := self.run_state.plan.steps.get(node)) is None:
            raise dg.Failure(f"With these settings there is no {node.name}. Reload the definitions.")
        # Dagster starts a chain's partitions in any order, so each sees to those before it. It comes last itself.
        earlier = [self.run_state.plan.steps[own] for own, _ in step.inputs if own.asset == asset]
        try:
            for settled in self.dispatch([*earlier, step], context.run.run_id, context.log):
                materialised = self.build_and_track(settled, context.run.run_id)
        except ChecksFailed as error:
            yield from _check_results(error.results)
            raise dg.Failure(error.message) from None
        except CraftlineError as error:
            raise dg.Failure(f"{node.name}: {error.message}") from None
        yield dg.MaterializeResult(
            metadata=materialised.metadata,
            data_version=dg.DataVersion(step.fingerprint),
            check_results=_check_results(materialised.artifact.manifest.checks),
        )
        self.acknowledge(materialised)

    def close(self) -> None:
        """Cancels the run's jobs, if it has any left."""
        self._dispatcher.close()
        self.run_state.close()
        if "tracker" in vars(self):
            self.tracker.close()

    def build_and_track(self, settled: StepResult, run_id: str) -> Materialised:
        step, built_by, failure = settled
        if failure:
            raise failure
        artifact, was_built = ensure(step, self.run_state.home.store, self.experiment.execution, dagster_run_id=run_id)
        was_built |= built_by is not None
        metadata: Metadata = {"state": "built" if was_built else "reused", **metadata_of(artifact)}
        metadata |= built_by or {}
        try:
            if mlflow_run := track(self.tracker, self.run_state.home.store, self.experiment.name, artifact):
                metadata["mlflow"] = dg.MetadataValue.url(self.tracker.link(mlflow_run))
        except CraftlineError:
            raise
        except Exception as error:  # noqa: BLE001 - the store is the truth, and MLflow can catch up
            log.warning("MLflow was not told of %s (%s). The next run tells it.", step.name, one_line(error))
            return Materialised(artifact, was_built, metadata, is_tracked=False)
        return Materialised(artifact, was_built, metadata, is_tracked=True, mlflow_run=mlflow_run)

    def acknowledge(self, materialised: Materialised) -> None:
        """Call once Dagster has recorded the materialisation."""
        if materialised.is_tracked:
            self.run_state.reported.add(materialised.artifact, materialised.mlflow_run)


def _check_results(results: Sequence[CheckResult]) -> list[dg.AssetCheckResult]:
    return [dg.AssetCheckResult(check_name=r.name, passed=not r.problem, description=r.problem) for r in results]
