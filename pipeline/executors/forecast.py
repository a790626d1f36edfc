"""Where the missing steps would be built, and in how many jobs."""

from collections.abc import Sequence
from typing import NamedTuple

from assets.planner.status import AssetState
from assets.registry import place_of
from ops.execution.settings import WORKER, ExecutionSettings, Place
from pipeline.executors.sbatch import sbatch_options, tasks_for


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
