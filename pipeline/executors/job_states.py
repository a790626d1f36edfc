"""What SLURM is doing about the steps that the store lacks, or why their last job did not build them."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pydantic import ValidationError

from assets.planner.status import AssetState, State
from assets.settings import Experiment
from pipeline.executors.job_folder import JobFolder
from pipeline.executors.job_tracker import JobTracker, TrackedJob
from pipeline.executors.sbatch import connect_to_slurm
from resources.errors import CraftlineError
from resources.files import list_folder
from resources.home.layout import Home

log = logging.getLogger(__name__)

News = tuple[str, tuple[State, str]]
"""A ticket, with its state and the reason."""


class JobStates:
    def __init__(self, experiment: Experiment, home: Home) -> None:
        tracker = JobTracker(connect_to_slurm(experiment.execution.slurm), home, experiment)
        try:
            tracker.refresh()
        except CraftlineError as error:
            log.warning("Queued and running steps are not shown. %s", error.message)
        self._news: dict[str, tuple[State, str] | None] = {}
        for task in sorted(list_folder(home.jobs, "*/task.json"), key=lambda path: path.stat().st_mtime_ns):
            with suppress(OSError, ValidationError):
                self._add_failures(JobFolder(task.parent))
        for job in tracker.live():
            self._news.update(_of_live(job))

    def applied_to(self, state: AssetState) -> AssetState:
        news = state.state != "fresh" and self._news.get(f"{state.asset}/{state.fingerprint}")
        return replace(state, state=news[0], reason=news[1]) if news else state

    def _add_failures(self, folder: JobFolder) -> None:
        self._news |= dict.fromkeys((task := folder.read_task()).tickets)  # only a step's last job counts
        for index in range(task.shares):
            failures = folder.of_task(index, task).read_outcome().failures
            self._news |= {ticket: ("failed", failure.as_error().message) for ticket, failure in failures.items()}


def _of_live(job: TrackedJob) -> Iterator[News]:
    name, is_running = f"job {job.state.array_id}", job.state.state != "PENDING"
    outcome = job.folder.read_outcome() if is_running else None
    left = [ticket for ticket in job.tickets if not outcome or ticket not in (*outcome.built, *outcome.failures)]
    begun = [ticket for ticket in left if outcome and outcome.attempts[ticket]][-1:] or left[:1]
    for ticket in left:
        if outcome and ticket in begun:
            yield ticket, ("running", f"{name}, on {job.state.where}")
        else:
            yield ticket, ("queued", f"{name}, after its earlier steps" if outcome else f"{name} {job.state.where}")
