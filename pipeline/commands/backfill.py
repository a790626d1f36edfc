"""Runs that SLURM carries on alone: submitting the whole graph, and cancelling it."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from assets.experiment.sweeps import variants_of
from assets.games import GameCheck
from assets.planner.plan import Step
from assets.planner.run_state import RunState
from assets.planner.selection import Selection
from assets.planner.status import AssetState
from assets.registry import GRAPH, place_of
from assets.settings import Experiment
from ops.execution.settings import SERVE, WORKER, ExecutionSettings, JobSettings, Place
from pipeline.executors.executor import PendingSteps, ticket_of
from pipeline.executors.slurm import (
    Array,
    JobTracker,
    connect_to_slurm,
    fit,
    require_accepted,
    sbatch_options,
    submit,
    tasks_for,
)
from resources.errors import BadInput
from resources.home.layout import Home

# Where the missing steps would be built, and in how many jobs.


class Work(NamedTuple):
    asset: str
    partitions: list[str]
    place: Place
    jobs: int  # for the queue, its workers
    sbatch: list[str]


def forecast(states: Sequence[AssetState], execution: ExecutionSettings) -> list[Work]:
    missing: dict[str, list[str | None]] = {}
    for state in states:
        if state.state != "fresh":
            missing.setdefault(state.asset, []).append(state.partition)
    work = []
    for asset, partitions in missing.items():
        place = place_of(asset, execution)
        jobs = {
            "here": 0,
            "queue": min(execution.queue.workers, len(partitions)),
            "slurm": tasks_for(execution.slurm, asset, len(partitions)),
        }[place]
        is_submitted = jobs and execution.executor == "slurm"
        options = sbatch_options(execution.slurm, WORKER if place == "queue" else asset) if is_submitted else []
        work.append(Work(asset, list(dict.fromkeys(filter(None, partitions))), place, jobs, options))
    return work


LIGHT_STEPS_PER_JOB = 256


class Submitted(NamedTuple):
    asset: str
    partitions: list[str]
    job: str
    tasks: int


def detach(experiment: Experiment, home: Home, selection: Selection) -> list[Submitted]:
    """All or nothing. A step that a live job has already is left to it."""
    _require_slurm(experiment)
    slurm = connect_to_slurm(experiment.execution.slurm)
    tracker = JobTracker(slurm, home, experiment)
    with ExitStack() as stack:
        runs = [stack.enter_context(closing(RunState(own, home, None, selection))) for own in variants_of(experiment)]
        GameCheck.of_plans([run.status for run in runs])()
        stack.enter_context(tracker.refreshed())
        if not (arrays := _arrays(runs, taken={ticket for job in tracker.live() for ticket in job.tickets})):
            return []
        for execution in {
            own.experiment.execution.model_dump_json(): own.experiment.execution for own in arrays
        }.values():
            assets = [own.asset for own in arrays if own.experiment.execution == execution]
            require_accepted(slurm, execution.slurm, home, assets)
        if 0 in (sizes := fit(arrays, slurm)):
            raise BadInput(
                f"--detach needs {len(arrays)} jobs in the queue at once, and SLURM has no room for so many of yours. "
                "Wait for others to end, choose fewer --assets, or leave out --detach.",
                field="detach",
            )
        for step in (step for array in arrays for step in array.steps):
            PendingSteps(home).add(step, None)
        try:
            return [
                Submitted(
                    own.asset,
                    [s.node.partition for s in own.steps if s.node.partition],
                    jobs[0].state.array_id,
                    len(jobs),
                )
                for own, jobs in submit(arrays, sizes, tracker, owner=None)
            ]
        except BaseException:
            tracker.cancel_own()
            raise


def without_a_command(execution: ExecutionSettings) -> ExecutionSettings:
    """With nothing left running to build light assets or to keep a queue, those steps become jobs too."""
    slurm, jobs = execution.slurm, {}
    for asset in GRAPH:
        if (place := place_of(asset, execution)) == "here":
            jobs[asset] = JobSettings(gpus="0", partitions_per_job=LIGHT_STEPS_PER_JOB)
        elif place == "queue" and WORKER in slurm.jobs:
            jobs[asset] = slurm.jobs[WORKER]
    slurm = slurm.model_copy(update={"jobs": jobs | slurm.jobs, "local_assets": ()})
    return execution.model_copy(update={"slurm": slurm, "queue": execution.queue.model_copy(update={"enabled": False})})


def _arrays(runs: Sequence[RunState], taken: set[str]) -> list[Array]:
    """A sweep's variants share an asset's array, if they run alike."""
    arrays: dict[tuple[str, str], tuple[Experiment, list[Step]]] = {}
    for run in runs:
        experiment = run.plan.experiment
        alike = (execution := without_a_command(experiment.execution)).model_dump_json()
        experiment = experiment.model_copy(update={"execution": execution})
        for step in (step for step in run.in_doubt if ticket_of(step) not in taken):
            taken.add(ticket_of(step))
            arrays.setdefault((step.asset, alike), (experiment, []))[1].append(step)
    return [Array(*arrays[key]) for key in sorted(arrays, key=lambda key: list(GRAPH).index(key[0]))]


def cancel(experiment: Experiment, home: Home) -> list[str]:
    """Its jobs and workers, but not its server. Returns their ids."""
    _require_slurm(experiment)
    home.require_present()
    tracker = JobTracker(connect_to_slurm(experiment.execution.slurm), home, experiment)
    with tracker.refreshed():
        tracker.cancel(jobs := [job for job in tracker.live() if tracker.is_ours(job) and job.task.kind != SERVE])
    return list(dict.fromkeys(job.state.array_id for job in jobs))


def _require_slurm(experiment: Experiment) -> None:
    if experiment.execution.executor != "slurm":
        raise BadInput(
            "execution.executor is local, so there are no jobs. Set it to slurm.", field="execution.executor"
        )
