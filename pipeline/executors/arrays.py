"""Steps as job arrays: one for each asset, which SLURM starts once the arrays of its inputs have ended."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from assets.planner.plan import Step
from assets.settings import Experiment
from pipeline.executors.job_folder import Task
from pipeline.executors.job_tracker import JobTracker, TrackedJob
from pipeline.executors.pending_steps import input_tickets, ticket_of
from pipeline.executors.sbatch import sbatch_options, tasks_for
from resources.cluster.slurm import Slurm


class Array(NamedTuple):
    experiment: Experiment  # for its `execution` settings
    steps: Sequence[Step]  # of one asset, inputs first

    @property
    def asset(self) -> str:
        return self.steps[0].asset


def fit(arrays: Sequence[Array], slurm: Slurm) -> list[int]:
    """How many tasks each gets. Where the site has no room for all, a task takes more steps, and the last get none."""
    wanted = [tasks_for(own.experiment.execution.slurm, own.asset, len(own.steps)) for own in arrays]
    widest = arrays[wanted.index(max(wanted))]
    room = slurm.room(sbatch_options(widest.experiment.execution.slurm, widest.asset), sum(wanted), len(arrays))
    if room < len(arrays):
        return [int(number < room) for number in range(len(arrays))]
    width = next(most for most in range(max(wanted), 0, -1) if sum(min(own, most) for own in wanted) <= room)
    return [min(own, width) for own in wanted]


def submit(
    arrays: Sequence[Array], sizes: Sequence[int], tracker: JobTracker, owner: str | None
) -> Iterator[tuple[Array, list[TrackedJob]]]:
    """In order, as far as they have tasks. Each also waits for any live job that builds one of its inputs."""
    builders = {ticket: job.state.array_id for job in tracker.live() for ticket in job.tickets}
    for array, size in zip(arrays, sizes, strict=True):
        if size:
            tickets = tuple(map(ticket_of, array.steps))
            after = {builders[own] for step in array.steps for own in input_tickets(step) if own in builders}
            task = Task(kind=array.asset, experiment=array.experiment, owner=owner, tickets=tickets, shares=size)
            jobs = tracker.launch(task, sorted(after))
            builders |= dict.fromkeys(tickets, jobs[0].state.array_id)
            yield array, jobs
