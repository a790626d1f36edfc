"""The re-labelling schedule and sensor. Each tick reads the experiment file anew, and asks the planner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import dagster as dg

from assets.planner.plan import AssetPartition
from assets.planner.selection import Selection, partition_ranges
from assets.planner.status import AssetState, PlanStatus, status_of
from assets.registry import GRAPH
from assets.settings import Experiment
from assets.to_dagster import SESSION
from ops.policies.arms import LABEL_SOURCES, MODEL, LabelSource
from pipeline.orchestration.dagster_instance import RELABEL_TAG, unfinished_run
from pipeline.orchestration.jobs import explained
from resources.files import sha256_of_json
from resources.home.layout import Home

SECONDS_BETWEEN_LOOKS = 30

Decision = dg.RunRequest | dg.SkipReason


@dataclass(frozen=True)
class Relabelling:
    read_experiment: Callable[[], Experiment]
    home: Home
    suffix: str  # of the names, where a sweep has several

    def schedule(self, experiment: Experiment, job: dg.JobDefinition) -> dg.ScheduleDefinition:
        return dg.ScheduleDefinition(
            name=f"relabel{self.suffix}",
            description="Labels the shards whose labels are missing or stale, and goes on to `schedule.until`.",
            job=job,
            cron_schedule=experiment.schedule.cron,
            execution_timezone=experiment.schedule.timezone,
            execution_fn=lambda context: self._on_tick(context.instance),
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )

    def sensor(self, job: dg.JobDefinition) -> dg.SensorDefinition:
        return dg.SensorDefinition(
            name=f"label_new_shards{self.suffix}",
            description="Labels shards as they arrive. Once all are there, it goes on to `schedule.until`.",
            job=job,
            evaluation_fn=lambda context: self._on_look(context),
            minimum_interval_seconds=SECONDS_BETWEEN_LOOKS,
            default_status=dg.DefaultSensorStatus.RUNNING,
        )

    @explained()
    def _on_tick(self, instance: dg.DagsterInstance) -> Decision:
        experiment = self.read_experiment()
        if not experiment.schedule.cron:
            return dg.SkipReason("schedule.cron has been taken out of the experiment.")
        if busy := _busy(instance, experiment):
            return busy
        selection = _whole(experiment)
        status = status_of(experiment, self.home, selection, online=True)  # the hub may have a new revision
        if to_build := _not_fresh(status):
            return _request(experiment, selection, to_build)
        until, shards = experiment.schedule.until, len(status.plan.experiment.dataset.partitions)
        beyond = "" if until == MODEL.states else f", and so is all up to {until}"
        return dg.SkipReason(f"The labels of all {shards} shards are fresh{beyond}.")

    @explained()
    def _on_look(self, context: dg.SensorEvaluationContext) -> Decision:
        """Only new data sets it off. So an edit in progress starts nothing, and a failed run is not repeated."""
        experiment = self.read_experiment()
        if not experiment.schedule.sensor:
            return dg.SkipReason("schedule.sensor has been turned off.")
        assets = [labels.states for labels in _label_sources(experiment)]
        status = status_of(experiment, self.home, Selection(assets))
        arrived = _arrived(status)
        if (seen := sha256_of_json(arrived)) == context.cursor:
            return dg.SkipReason("No new shard has arrived.")
        if busy := _busy(context.instance, experiment):
            return busy
        context.update_cursor(seen)
        if not (unlabelled := [s for s in _not_fresh(status) if s.asset in assets and s.partition in arrived]):
            return dg.SkipReason(f"The {len(arrived)} shards that have arrived are all labelled.")
        is_complete = len(arrived) == len(status.plan.experiment.dataset.partitions)
        selection = _whole(experiment) if is_complete else Selection(assets, ",".join(_shards_of(unlabelled)))
        return _request(experiment, selection, unlabelled)


def _label_sources(experiment: Experiment) -> list[LabelSource]:
    return [labels for labels in LABEL_SOURCES if GRAPH[labels.states].is_used(experiment)]


def _whole(experiment: Experiment) -> Selection:
    """The controls' labels go as far as the model's."""
    sources, until = _label_sources(experiment), experiment.schedule.until
    ends = [labels.stats for labels in sources] if until == MODEL.stats else [until]
    return Selection([*(labels.states for labels in sources), *ends])


def _shards_of(states: Sequence[AssetState]) -> list[str]:
    return list(dict.fromkeys(str(state.partition) for state in states))


def _arrived(status: PlanStatus) -> dict[str, str]:
    """The digest of each shard that has been played or imported."""
    dataset, arrived = status.plan.experiment.dataset, {}
    for shard in dataset.partitions:
        imported = dataset.imported_shards.get(shard)
        node = AssetPartition("imported", imported.partition) if imported else AssetPartition("trajectories", shard)
        if (artifact := status.present[node]) and status.states[node].state == "fresh":
            arrived[shard] = artifact.manifest.digest
    return arrived


def _not_fresh(status: PlanStatus) -> list[AssetState]:
    return [state for state in status.states.values() if state.state != "fresh"]


def _busy(instance: dg.DagsterInstance, experiment: Experiment) -> dg.SkipReason | None:
    run = unfinished_run(instance, experiment.name)
    return dg.SkipReason(f"Run {run.run_id[:8]} of {experiment.name} has not finished.") if run else None


def _request(experiment: Experiment, selection: Selection, to_build: Sequence[AssetState]) -> dg.RunRequest:
    labels = [state for state in to_build if state.asset in (source.states for source in LABEL_SOURCES)]
    first = (labels or to_build)[0]
    return dg.RunRequest(
        run_config={
            "resources": {SESSION: {"config": {"assets": [*selection.assets], "partitions": selection.partitions}}}
        },
        tags={
            RELABEL_TAG: experiment.name,
            "craftline/shards": partition_ranges(_shards_of(labels)) or "none",
            "craftline/reason": f"{first.name}: {first.reason}",
        },
    )
