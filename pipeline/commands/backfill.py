"""These functions do the work of `craftline backfill --dry-run`, `backfill --detach` and `craftline cancel`.

A backfill builds a chosen part of an experiment. A *detached* one submits all its SLURM jobs at once and returns. A
*step* builds one partition of an asset. Its *place* is where that happens: here, in a SLURM job, or on a Redis queue. A
`RunState` is the planned run of one *variant*, which is one combination of a sweep's values. The *home* is the folder
that holds the store of built artifacts, with Dagster's and MLflow's records.
"""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from assets.experiment.sweeps import variants_of
from assets.games import GameCheck
from assets.planner.keeping import keep_run
from assets.planner.plan import Step
from assets.planner.run_state import RunState
from assets.planner.selection import Selection
from assets.registry import GRAPH, place_of
from assets.settings import Experiment
from ops.execution.settings import SERVE, WORKER, ExecutionSettings, JobSettings, Place
from pipeline.commands.run import Result
from pipeline.executors.executor import PendingSteps, step_id_of
from pipeline.executors.job_requests import array_size, job_request
from pipeline.executors.slurm import (
    JobArray,
    JobTracker,
    connect_to_slurm,
    fit_array_sizes,
    require_accepted,
    submit_arrays,
)
from resources.cluster.slurm import Slurm, planned_options
from resources.errors import BadInput
from resources.home.layout import Home

_LIGHT_STEPS_PER_JOB = 256


class AssetForecast(NamedTuple):
    """An `AssetForecast` says where an asset's missing steps would be built. Its fields are keys of `--json`."""

    asset: str
    partitions: list[str]
    place: Place
    jobs: int  # for the queue, its workers
    sbatch: list[str]  # the options of the array or of each worker, but for those that name folders and other jobs


class SubmittedArray(NamedTuple):
    """A `SubmittedArray` is a detached backfill's job for one asset. Its fields are keys of `--json`."""

    asset: str
    partitions: list[str]
    job: str
    tasks: int


def forecast(experiment: Experiment, planned: Result, is_detached: bool) -> list[AssetForecast]:
    """Say, for each asset with steps that are not fresh, where they would be built and in how many jobs.

    A sweep's variants run one after another, so each has arrays of its own, unless the backfill is detached.
    """
    seen_steps = set()
    execution_by_row: dict[tuple[str, str], ExecutionSettings] = {}
    partitions_by_row: dict[tuple[str, str], list[str | None]] = defaultdict(list)
    for variant in variants_of(experiment):
        execution = detached_execution(variant.execution) if is_detached else variant.execution
        execution_json = execution.model_dump_json()
        states = planned.variants[variant.name].assets if experiment.sweep else planned.assets
        for state in states:
            if state.state == "fresh" or (state.name, state.fingerprint) in seen_steps:
                continue
            seen_steps.add((state.name, state.fingerprint))
            has_own_array = not is_detached and place_of(state.asset, execution) == "slurm"
            row = (state.asset, variant.name if has_own_array else execution_json)
            execution_by_row[row] = execution
            partitions_by_row[row].append(state.partition)
    return [_forecast_asset(row[0], partitions, execution_by_row[row]) for row, partitions in partitions_by_row.items()]


def _forecast_asset(asset: str, partitions: Sequence[str | None], execution: ExecutionSettings) -> AssetForecast:
    """Forecast one asset. `partitions` has an entry for each step, so a sweep's variants may repeat one."""
    place = place_of(asset, execution)
    no_folder = Path()  # a job gets one when it is submitted
    jobs = 0
    options = []
    if place == "slurm":
        jobs = array_size(execution.slurm, asset, len(partitions))
        options = planned_options(job_request(execution.slurm, asset, no_folder, len(partitions), tasks=jobs))
    elif place == "queue":
        jobs = min(execution.queue.workers, len(partitions))
        if jobs and execution.executor == "slurm":
            jobs = min(jobs, execution.slurm.max_jobs)
            options = planned_options(job_request(execution.slurm, WORKER, no_folder, step_count=0, tasks=1))

    distinct_partitions = list(dict.fromkeys(partition for partition in partitions if partition))
    return AssetForecast(asset, distinct_partitions, place, jobs, options)


def detach(experiment: Experiment, home: Home, selection: Selection) -> list[SubmittedArray]:
    """Submit jobs for all that the selection lacks, or else none. A step that has a live job is left to that job."""
    _require_slurm(experiment)
    slurm = connect_to_slurm(experiment.execution.slurm)
    tracker = JobTracker(slurm, home, experiment)

    with ExitStack() as stack:
        run_states = [
            stack.enter_context(closing(RunState(variant, home, selection=selection)))
            for variant in variants_of(experiment)
        ]
        check_games = GameCheck.of_plans([run_state.status for run_state in run_states])
        check_games()
        keep_run(experiment, home, [run_state.plan for run_state in run_states])

        with tracker.refreshed():
            ids_with_jobs = {step_id for job in tracker.live() for step_id in job.step_ids}
            arrays = _group_into_arrays(run_states, ids_with_jobs)
            if not arrays:
                return []
            _require_all_accepted(arrays, slurm, home)
            return _submit_all_or_none(arrays, slurm, tracker, home)


def detached_execution(execution: ExecutionSettings) -> ExecutionSettings:
    """Return the settings of a detached backfill, in which every step is a job.

    That is because no command is left running, to build the light assets or to keep a queue.
    """
    jobs = {}
    for asset in GRAPH:
        place = place_of(asset, execution)
        if place == "here":
            jobs[asset] = JobSettings(gpus="0", partitions_per_job=_LIGHT_STEPS_PER_JOB)
        elif place == "queue" and WORKER in execution.slurm.jobs:
            jobs[asset] = execution.slurm.jobs[WORKER]
    jobs.update(execution.slurm.jobs)  # what the user set for an asset wins

    slurm = execution.slurm.model_copy(update={"jobs": jobs, "local_assets": ()})
    queue = execution.queue.model_copy(update={"enabled": False})
    return execution.model_copy(update={"slurm": slurm, "queue": queue})


def _group_into_arrays(run_states: Sequence[RunState], ids_with_jobs: set[str]) -> list[JobArray]:
    """Return arrays for the steps that may need building and have no job, inputs first.

    A sweep's variants share an asset's array if their execution settings are the same.
    """
    taken_ids = set(ids_with_jobs)
    experiment_by_settings: dict[tuple[str, str], Experiment] = {}
    steps_by_settings: dict[tuple[str, str], list[Step]] = defaultdict(list)
    for run_state in run_states:
        execution = detached_execution(run_state.plan.experiment.execution)
        experiment = run_state.plan.experiment.model_copy(update={"execution": execution})
        execution_json = execution.model_dump_json()
        for step in run_state.in_doubt:
            if step_id_of(step) not in taken_ids:
                taken_ids.add(step_id_of(step))
                experiment_by_settings.setdefault((step.asset, execution_json), experiment)
                steps_by_settings[step.asset, execution_json].append(step)

    arrays = [JobArray(experiment_by_settings[key], steps) for key, steps in steps_by_settings.items()]
    asset_order = list(GRAPH)
    return sorted(arrays, key=lambda array: asset_order.index(array.asset))


def _require_all_accepted(arrays: Sequence[JobArray], slurm: Slurm, home: Home) -> None:
    """Ask sbatch about the arrays, once for each distinct set of execution settings."""
    arrays_by_settings: dict[str, list[JobArray]] = defaultdict(list)
    for array in arrays:
        arrays_by_settings[array.experiment.execution.model_dump_json()].append(array)
    for alike in arrays_by_settings.values():
        require_accepted(slurm, alike[0].settings, home, [array.asset for array in alike])


def _submit_all_or_none(
    arrays: Sequence[JobArray], slurm: Slurm, tracker: JobTracker, home: Home
) -> list[SubmittedArray]:
    sizes = fit_array_sizes(arrays, slurm)
    if 0 in sizes:
        raise BadInput(
            f"--detach needs {len(arrays)} jobs in the queue at once, and SLURM has no room for so many of yours. "
            "Wait for others to end, choose fewer --assets, or leave out --detach.",
            field="detach",
        )

    pending_steps = PendingSteps(home)
    backfill_id = uuid.uuid4().hex
    for array in arrays:
        for step in array.steps:
            pending_steps.add(step, dagster_run_id=None, backfill_id=backfill_id)

    submitted = []
    try:
        for array, tasks in submit_arrays(arrays, sizes, tracker, owner=None):
            partitions = [step.node.partition for step in array.steps if step.node.partition]
            submitted.append(SubmittedArray(array.asset, partitions, tasks[0].state.array_id, len(tasks)))
    except BaseException:
        tracker.cancel_submitted_and_orphaned()
        raise
    return submitted


def cancel_jobs(experiment: Experiment, home: Home) -> list[str]:
    """Cancel the experiment's jobs and workers, but not its label server, and return their ids."""
    _require_slurm(experiment)
    home.require_present()
    tracker = JobTracker(connect_to_slurm(experiment.execution.slurm), home, experiment)
    with tracker.refreshed():
        jobs = [job for job in tracker.live_of_experiment() if job.spec.kind != SERVE]
        tracker.cancel(jobs)
    return list(dict.fromkeys(job.state.array_id for job in jobs))


def _require_slurm(experiment: Experiment) -> None:
    if experiment.execution.executor != "slurm":
        raise BadInput(
            "execution.executor is local, so there are no jobs. Set it to slurm.", field="execution.executor"
        )
