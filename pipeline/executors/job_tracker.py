"""The home's live jobs, whoever started them.

A job's folder is written before it is submitted, and the job is named after it. So asking SLURM for names finds
every job again, at whatever moment the command that submitted it was killed.
"""

import functools
import logging
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from filelock import FileLock
from pydantic import ValidationError

from assets.settings import Experiment
from pipeline.executors.job_folder import JobFolder, Task
from pipeline.executors.sbatch import asks_for_a_gpu, sbatch_options
from resources.cluster.launcher import JobRequest, JobState, Launcher
from resources.errors import CraftlineError
from resources.home.layout import Home
from resources.runtime.processes import has_died

log = logging.getLogger(__name__)

ENTRY_POINT = ("-P", "-u", "-m", "pipeline.remote")
SECONDS_BETWEEN_LOG_READS = 60
MAX_LOG_BYTES = 20_000


@dataclass(eq=False)
class TrackedJob:
    """A job, or one task of an array."""

    folder: JobFolder
    task: Task
    state: JobState
    is_followed: bool = False  # this run waits for it
    _read_up_to: int = 0
    _next_read: float = 0

    def __str__(self) -> str:
        return f"job {self.state.id}"

    @property
    def key(self) -> tuple[str, int]:
        return self.folder.path.name, self.folder.index or 0

    @property
    def tickets(self) -> tuple[str, ...]:
        return self.folder.tickets_in(self.task)

    def new_log(self) -> str:
        """What the job has printed since it was last asked, which is not often while it runs."""
        if self.state.state == "PENDING" or (self.state.is_live and time.monotonic() < self._next_read):
            return ""
        text, self._read_up_to = self._log_from(self._read_up_to)
        self._next_read = time.monotonic() + SECONDS_BETWEEN_LOG_READS * bool(text)
        return text

    def ending(self) -> str:
        """Why the job stopped before its work was done."""
        if self.folder.read_outcome().ending == "warned" and self.state.state != "CANCELLED":
            return f"{self} saved its progress, on a warning of pre-emption or of its time limit"
        lines = [line for line in self._log_from(0)[0].splitlines() if not line.startswith("srun: ")]
        last_words = f", after {lines[-1].strip()[:200]!r}" if lines and self.state.state in ("FAILED", "GONE") else ""
        return f"{self} ended as {self.state.state}{last_words}"

    def _log_from(self, start: int) -> tuple[str, int]:
        try:
            with self.folder.log.open("rb") as file:
                file.seek(max(start, self.folder.log.stat().st_size - MAX_LOG_BYTES))
                return file.read().decode(errors="replace").strip(), file.tell()
        except FileNotFoundError:
            return "", start


class JobTracker:
    def __init__(self, launcher: Launcher, home: Home, experiment: Experiment) -> None:
        self._launcher, self._home, self._experiment = launcher, home, experiment
        self._jobs: dict[tuple[str, int], TrackedJob] = {}
        self._launched: set[str] = set()

    @contextmanager
    def refreshed(self) -> Iterator[None]:
        """Until the block ends, no other run in this home submits a job."""
        self._home.jobs.mkdir(parents=True, exist_ok=True)
        with FileLock(self._home.jobs / ".lock"):
            self.refresh()
            yield

    def live(self, kind: str | None = None) -> list[TrackedJob]:
        """Of any experiment, since experiments share artifacts. With `kind`, this experiment's of that kind."""
        jobs = [job for job in self._jobs.values() if job.state.is_live]
        return [job for job in jobs if kind is None or (job.task.kind == kind and self.is_ours(job))]

    def followed(self) -> list[TrackedJob]:
        return [job for job in self._jobs.values() if job.is_followed]

    def forget(self, job: TrackedJob) -> None:
        del self._jobs[job.key]

    def launch(self, task: Task, after: Sequence[str] = ()) -> list[TrackedJob]:
        """One for each of its shares. They start once the jobs `after` have ended."""
        execution = task.experiment.execution
        options = sbatch_options(execution.slurm, task.kind)
        if execution.executor == "slurm" and execution.device == "auto" and asks_for_a_gpu(options):
            on_gpu = {"execution": execution.model_copy(update={"device": "cuda"})}  # or it could fall back in silence
            task = task.model_copy(update={"experiment": task.experiment.model_copy(update=on_gpu)})
        folder = JobFolder.create(self._home, task)
        self._launched.add(folder.path.name)  # first, in case Ctrl-C comes while sbatch runs
        # Each step counts its own attempts. This bounds a job that dies before it can.
        requeues = (execution.slurm.resubmissions + 1) * -(-len(task.tickets) // task.shares)
        arguments = [*ENTRY_POINT, str(folder.path)]
        request = JobRequest(folder.path, arguments, options, task.shares, execution.slurm.max_jobs, after, requeues)
        try:
            states = self._launcher.submit(request)
        except CraftlineError:
            shutil.rmtree(folder.path)  # if the job got in after all, it finds nothing to do
            raise
        jobs = [TrackedJob(folder.of_task(n, task), task, state, is_followed=True) for n, state in enumerate(states)]
        self._jobs |= {job.key: job for job in jobs}
        return jobs

    def cancel_own(self) -> None:
        """Cancels the jobs that this run submitted, and those that it took over from a dead one."""
        if not self._launched and not self.followed():
            return
        try:
            self.refresh()
            own = [
                job
                for job in self.live()
                if job.folder.path.name in self._launched or (job.is_followed and has_died(job.task.owner or ""))
            ]
            self.cancel(own)
        except CraftlineError as error:
            log.warning("The run's jobs could not be cancelled. The next run picks them up. %s", error.message)

    def cancel(self, jobs: Sequence[TrackedJob]) -> None:
        if jobs:
            # The last first, or it could start once those that it waits for are gone.
            self._launcher.cancel(sorted({job.state.array_id for job in jobs}, key=int, reverse=True))
        for job in jobs:
            self.forget(job)

    def tally(self) -> str:
        """As in `3 running, 2 pending (Priority)`."""
        states = [job.state for job in self.followed()]
        counts = Counter(f"{s.state.lower()} {s.where * (s.state == 'PENDING')}".strip() for s in states)
        return ", ".join(f"{count} {state}" for state, count in counts.items())

    def is_ours(self, job: TrackedJob) -> bool:
        return job.task.experiment.family == self._experiment.family

    def refresh(self) -> None:
        states = self._launcher.states()
        for key, job in list(self._jobs.items()):
            gone = job.state._replace(state="GONE", is_live=False) if job.state.is_live else job.state
            job.state = states.get(key, gone)
            if not job.state.is_live and not job.is_followed:
                self.forget(job)
        read_task = functools.cache(JobFolder.read_task)
        for (name, index), state in states.items():
            if state.is_live and (name, index) not in self._jobs and re.fullmatch(r"\w[\w-]+", name):
                with suppress(OSError, ValidationError):  # the user's other jobs have no folder here
                    task = read_task(folder := JobFolder(self._home.jobs / name))
                    self._jobs[name, index] = TrackedJob(folder.of_task(index, task), task, state)
