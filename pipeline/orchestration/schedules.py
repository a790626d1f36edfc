"""A schedule and a sensor keep labels up to date. Each tick reads the experiment's file anew, and asks the planner.

A *label* is the vector, such as a hidden state, that a model gives for one moment of a game. A *shard* is one piece of
the dataset, with a number of episodes. A `LabelSource` names the assets that hold one sort of label (`states`) and its
statistics (`stats`): the model's own, or a *control's*, such as those of an untrained model. The *planner* compares the
experiment with the store, and calls each partition *fresh* (up to date), *stale* or *missing*. `pipeline.definitions`
makes a `Relabelling` for each experiment.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import dagster as dg

from assets.planner.plan import AssetPartition
from assets.planner.selection import Selection, partition_ranges
from assets.planner.status import AssetState, PlanStatus, status_of
from assets.registry import GRAPH
from assets.settings import Experiment
from assets.to_dagster import RESOURCE_KEY
from ops.policies.arms import LABEL_SOURCES, MODEL, LabelSource
from pipeline.orchestration.dagster_instance import RELABEL_TAG, unfinished_run
from pipeline.orchestration.session import errors_as_dagster_failures
from resources.files import sha256_of_json
from resources.home.layout import Home

_SECONDS_BETWEEN_SENSOR_TICKS = 30

TickResult = dg.RunRequest | dg.SkipReason


@dataclass(frozen=True)
class Relabelling:
    """A `Relabelling` makes the schedule and the sensor of one experiment, or of one variant of a sweep."""

    read_experiment: Callable[[], Experiment]
    home: Home
    name_suffix: str  # which tells the variants' schedules and sensors apart

    def schedule(self, experiment: Experiment, job: dg.JobDefinition) -> dg.ScheduleDefinition:
        """Return a schedule that runs `job` at the times in `schedule.cron`, if any labels are missing or stale."""
        return dg.ScheduleDefinition(
            name=f"relabel{self.name_suffix}",
            description="Labels the shards whose labels are missing or stale, and goes on to `schedule.until`.",
            job=job,
            cron_schedule=experiment.schedule.cron,
            execution_timezone=experiment.schedule.timezone,
            execution_fn=lambda context: self._on_schedule_tick(context.instance),
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )

    def sensor(self, job: dg.JobDefinition) -> dg.SensorDefinition:
        """Return a sensor that runs `job` when new shards have arrived without labels."""
        return dg.SensorDefinition(
            name=f"label_new_shards{self.name_suffix}",
            description="Labels shards as they arrive. Once all are there, it goes on to `schedule.until`.",
            job=job,
            evaluation_fn=lambda context: self._on_sensor_tick(context),
            minimum_interval_seconds=_SECONDS_BETWEEN_SENSOR_TICKS,
            default_status=dg.DefaultSensorStatus.RUNNING,
        )

    @errors_as_dagster_failures()
    def _on_schedule_tick(self, instance: dg.DagsterInstance) -> TickResult:
        experiment = self.read_experiment()
        if not experiment.schedule.cron:
            return dg.SkipReason("schedule.cron has been taken out of the experiment.")
        busy = _skip_if_busy(instance, experiment)
        if busy:
            return busy

        selection = _everything_scheduled(experiment)
        status = status_of(experiment, self.home, selection, online=True)  # the hub may have a new revision
        to_build = _not_fresh(status)
        if to_build:
            return _request_run(experiment, selection, to_build)

        message = f"The labels of all {len(status.plan.experiment.dataset.partitions)} shards are fresh"
        if experiment.schedule.until != MODEL.states:
            message += f", and so is all up to {experiment.schedule.until}"
        return dg.SkipReason(f"{message}.")

    @errors_as_dagster_failures()
    def _on_sensor_tick(self, context: dg.SensorEvaluationContext) -> TickResult:
        """Ask for a run only for new data. So an edit in progress starts nothing, and a failed run is not repeated."""
        experiment = self.read_experiment()
        if not experiment.schedule.sensor:
            return dg.SkipReason("schedule.sensor has been turned off.")

        label_assets = [source.states for source in _label_sources(experiment)]
        status = status_of(experiment, self.home, Selection(label_assets))
        arrived = _digests_of_arrived_shards(status)
        cursor = sha256_of_json(arrived)
        if cursor == context.cursor:
            return dg.SkipReason("No new shard has arrived.")
        busy = _skip_if_busy(context.instance, experiment)
        if busy:
            return busy
        context.update_cursor(cursor)

        unlabelled = [
            state for state in _not_fresh(status) if state.asset in label_assets and state.partition in arrived
        ]
        if not unlabelled:
            return dg.SkipReason(f"The {len(arrived)} shards that have arrived are all labelled.")

        if len(arrived) == len(status.plan.experiment.dataset.partitions):
            selection = _everything_scheduled(experiment)
        else:
            selection = Selection(label_assets, ",".join(_shards_of(unlabelled)))
        return _request_run(experiment, selection, unlabelled)


def _label_sources(experiment: Experiment) -> list[LabelSource]:
    """Return the sorts of label that the experiment uses: the model's, and those of its controls."""
    return [source for source in LABEL_SOURCES if GRAPH[source.states].is_used(experiment)]


def _everything_scheduled(experiment: Experiment) -> Selection:
    """Select every shard's labels and all up to `schedule.until`. The controls' labels go as far as the model's."""
    sources = _label_sources(experiment)
    assets = [source.states for source in sources]
    if experiment.schedule.until == MODEL.stats:
        assets += [source.stats for source in sources]
    else:
        assets.append(experiment.schedule.until)
    return Selection(assets)


def _digests_of_arrived_shards(status: PlanStatus) -> dict[str, str]:
    """Return the digest of each shard that has been played or imported, by partition."""
    dataset = status.plan.experiment.dataset
    digests = {}
    for shard in dataset.partitions:
        imported = dataset.imported_shards.get(shard)
        node = AssetPartition("imported", imported.partition) if imported else AssetPartition("trajectories", shard)
        artifact = status.artifacts[node]
        if artifact and status.states[node].state == "fresh":
            digests[shard] = artifact.manifest.digest
    return digests


def _not_fresh(status: PlanStatus) -> list[AssetState]:
    return [state for state in status.states.values() if state.state != "fresh"]


def _shards_of(states: Sequence[AssetState]) -> list[str]:
    return list(dict.fromkeys(str(state.partition) for state in states))


def _skip_if_busy(instance: dg.DagsterInstance, experiment: Experiment) -> dg.SkipReason | None:
    run = unfinished_run(instance, experiment.name)
    if run is None:
        return None
    return dg.SkipReason(f"Run {run.run_id[:8]} of {experiment.name} has not finished.")


def _request_run(experiment: Experiment, selection: Selection, to_build: Sequence[AssetState]) -> dg.RunRequest:
    """Ask for a run of the selection, with tags that say which shards it labels and why."""
    label_assets = {source.states for source in LABEL_SOURCES}
    labels_to_build = [state for state in to_build if state.asset in label_assets]
    example = labels_to_build[0] if labels_to_build else to_build[0]

    config = {"assets": list(selection.assets), "partitions": selection.partitions}
    return dg.RunRequest(
        run_config={"resources": {RESOURCE_KEY: {"config": config}}},
        tags={
            RELABEL_TAG: experiment.name,
            "craftline/shards": partition_ranges(_shards_of(labels_to_build)) or "none",
            "craftline/reason": f"{example.name}: {example.reason}",
        },
    )
