"""The home's live jobs, whoever started them.

A job's folder is written before it is submitted, and the job is named after it. So asking SLURM for names finds
every job again, at whatever moment the command that submitted it was killed.
"""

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
from ops.execution.cluster import SERVE
from pipeline.executors.job_folder import JobFolder, Task
from pipeline.executors.sbatch import sbatch_options
from resources.cluster.launcher import ENVIRONMENT, JobState, Launcher
from resources.errors import CraftlineError
from resources.home.layout import Home
from resources.runtime.processes import has_died

log = logging.getLogger(__name__)

ENTRY_POINT = ("-P", "-u", "-m", "pipeline.remote")
SECONDS_BETWEEN_LOG_READS = 60
MAX_LOG_BYTES = 20_000


@dataclass(eq=False)
class TrackedJob:
    folder: JobFolder
    task: Task
    state: JobState
    is_followed: bool = False  # this run waits for it
    _read_up_to: int = 0
    _next_read: float = 0

    def __str__(self) -> str:
        return f"job {self.state.id}"

    def new_log(self) -> str:
        """What the job has printed since it was last asked, which is not often while it runs."""
        if self.state.is_live and time.monotonic() < self._next_read:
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
        self._jobs: dict[str, TrackedJob] = {}
        self._launched: set[str] = set()

    @contextmanager
    def refreshed(self) -> Iterator[None]:
        """Until the block ends, no other run in this home submits a job."""
        self._home.jobs.mkdir(parents=True, exist_ok=True)
        with FileLock(self._home.jobs / ".lock"):
            self._refresh()
            yield

    def live(self, kind: str | None = None) -> list[TrackedJob]:
        """Of any experiment, since experiments share artifacts. With `kind`, this experiment's of that kind."""
        jobs = [job for job in self._jobs.values() if job.state.is_live]
        return [job for job in jobs if kind is None or (job.task.kind == kind and self._is_ours(job))]

    def room(self) -> int:
        counted = [job for job in self.live() if self._is_ours(job) and job.task.kind != SERVE]
        return self._experiment.execution.slurm.max_jobs - len(counted)

    def followed(self) -> list[TrackedJob]:
        return [job for job in self._jobs.values() if job.is_followed]

    def forget(self, job: TrackedJob) -> None:
        del self._jobs[job.folder.path.name]
        (job.folder.path / ENVIRONMENT).unlink(missing_ok=True)

    def launch(self, task: Task) -> TrackedJob:
        folder = JobFolder.create(self._home, task)
        self._launched.add(folder.path.name)  # first, in case Ctrl-C comes while sbatch runs
        options = sbatch_options(self._experiment.execution.slurm, task.kind)
        try:
            state = self._launcher.submit(folder.path, [*ENTRY_POINT, str(folder.path)], options)
        except CraftlineError:
            shutil.rmtree(folder.path)  # if the job got in after all, it finds nothing to do
            raise
        job = self._jobs[folder.path.name] = TrackedJob(folder, task, state, is_followed=True)
        return job

    def cancel_own(self) -> None:
        """Cancels the jobs that this run submitted, and those that it took over from a dead one."""
        if not self._launched and not self.followed():
            return
        try:
            self._refresh()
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
            self._launcher.cancel([job.state.id for job in jobs])
        for job in jobs:
            self.forget(job)

    def tally(self) -> str:
        """As in `3 running, 2 pending (Priority)`."""
        states = [job.state for job in self.followed()]
        counts = Counter(f"{s.state.lower()} {s.where * (s.state == 'PENDING')}".strip() for s in states)
        return ", ".join(f"{count} {state}" for state, count in counts.items())

    def _is_ours(self, job: TrackedJob) -> bool:
        return job.task.experiment.family == self._experiment.family

    def _refresh(self) -> None:
        states = self._launcher.states()
        for name, job in list(self._jobs.items()):
            gone = job.state._replace(state="GONE", is_live=False) if job.state.is_live else job.state
            job.state = states.get(name, gone)
            if not job.state.is_live and not job.is_followed:
                self.forget(job)
        for name, state in states.items():
            if state.is_live and name not in self._jobs and re.fullmatch(r"\w[\w-]+", name):
                folder = JobFolder(self._home.jobs / name)
                with suppress(OSError, ValidationError):  # the user's other jobs have no folder here
                    self._jobs[name] = TrackedJob(folder, folder.read_task(), state)
