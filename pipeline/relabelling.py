"""The re-labelling schedule and sensor. Each tick reads the experiment file anew, and asks the planner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import dagster as dg

from assets.session import SESSION
from ops.plan.experiment import Experiment
from ops.plan.planner import Slot, make_plan
from ops.plan.selection import Selection, partition_ranges
from ops.plan.status import AssetState, Survey
from resources.dagster_instance import RELABEL_TAG, unfinished_run
from resources.errors import CraftlineError
from resources.files import sha256_of_json
from resources.home import Home
from resources.models.revisions import ModelResolver

SECONDS_BETWEEN_LOOKS = 30
LABELS = "hidden_states"

Decision = dg.RunRequest | dg.SkipReason


@dataclass(frozen=True)
class Relabelling:
    read_experiment: Callable[[], Experiment]
    home: Home

    def schedule(self, experiment: Experiment, job: dg.JobDefinition) -> dg.ScheduleDefinition:
        return dg.ScheduleDefinition(
            name="relabel",
            description="Labels the shards whose labels are missing or stale, and goes on to `schedule.until`.",
            job=job,
            cron_schedule=experiment.schedule.cron,
            execution_timezone=experiment.schedule.timezone,
            execution_fn=lambda context: _explaining(lambda: self._on_tick(context.instance)),
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )

    def sensor(self, job: dg.JobDefinition) -> dg.SensorDefinition:
        return dg.SensorDefinition(
            name="label_new_shards",
            description="Labels shards as they arrive. Once all are there, it goes on to `schedule.until`.",
            job=job,
            evaluation_fn=lambda context: _explaining(lambda: self._on_look(context)),
            minimum_interval_seconds=SECONDS_BETWEEN_LOOKS,
            default_status=dg.DefaultSensorStatus.RUNNING,
        )

    def _on_tick(self, instance: dg.DagsterInstance) -> Decision:
        experiment = self.read_experiment()
        if not experiment.schedule.cron:
            return dg.SkipReason("schedule.cron has been taken out of the experiment.")
        if busy := _busy(instance, experiment):
            return busy
        selection = _whole(experiment)
        survey = self._survey(experiment, selection, online=True)  # the hub may have a new revision
        if to_build := _not_fresh(survey):
            return _request(experiment, selection, to_build)
        beyond = "" if experiment.schedule.until == LABELS else f", and so is all up to {experiment.schedule.until}"
        return dg.SkipReason(f"The labels of all {experiment.dataset.shards} shards are fresh{beyond}.")

    def _on_look(self, context: dg.SensorEvaluationContext) -> Decision:
        """Only new data sets it off. So an edit in progress starts nothing, and a failed run is not repeated."""
        experiment = self.read_experiment()
        if not experiment.schedule.sensor:
            return dg.SkipReason("schedule.sensor has been turned off.")
        survey = self._survey(experiment, Selection([LABELS]), online=False)
        arrived = {
            str(slot.partition): artifact.manifest.digest
            for slot, artifact in survey.present.items()
            if slot.asset == "trajectories" and artifact and survey.states[slot].state == "fresh"
        }
        if (seen := sha256_of_json(arrived)) == context.cursor:
            return dg.SkipReason("No new shard has arrived.")
        if busy := _busy(context.instance, experiment):
            return busy
        context.update_cursor(seen)
        if not (unlabelled := [s for s in arrived if survey.states[Slot(LABELS, s)].state != "fresh"]):
            return dg.SkipReason(f"The {len(arrived)} shards that have arrived are all labelled.")
        is_complete = len(arrived) == experiment.dataset.shards
        selection = _whole(experiment) if is_complete else Selection([LABELS], partition_ranges(unlabelled))
        return _request(experiment, selection, [survey.states[Slot(LABELS, shard)] for shard in unlabelled])

    def _survey(self, experiment: Experiment, selection: Selection, *, online: bool) -> Survey:
        models = ModelResolver(self.home.models, online=online)
        return Survey(make_plan(experiment, models, selection=selection), self.home)


def _whole(experiment: Experiment) -> Selection:
    return Selection([LABELS, experiment.schedule.until])


def _not_fresh(survey: Survey) -> list[AssetState]:
    return [state for state in survey.states.values() if state.state != "fresh"]


def _busy(instance: dg.DagsterInstance, experiment: Experiment) -> dg.SkipReason | None:
    run = unfinished_run(instance, experiment.name)
    return dg.SkipReason(f"Run {run.run_id[:8]} of {experiment.name} has not finished.") if run else None


def _request(experiment: Experiment, selection: Selection, to_build: Sequence[AssetState]) -> dg.RunRequest:
    labels = [state for state in to_build if state.asset == LABELS]
    first = (labels or to_build)[0]
    return dg.RunRequest(
        run_config={
            "resources": {SESSION: {"config": {"assets": [*selection.assets], "partitions": selection.partitions}}}
        },
        tags={
            RELABEL_TAG: experiment.name,
            "craftline/shards": partition_ranges([str(state.partition) for state in labels]) or "none",
            "craftline/reason": f"{first.name}: {first.reason}",
        },
    )


def _explaining(decide: Callable[[], Decision]) -> Decision:
    """A mistake in the file fails the tick, with the message that the command line would give."""
    try:
        return decide()
    except CraftlineError as error:
        raise dg.Failure(error.message) from None
