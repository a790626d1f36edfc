"""A launcher starts, lists and cancels jobs. SLURM is one, and `LocalProcesses` stands in for it on one machine.

A job is known by its name, which is that of its folder. It may be an array of tasks.
"""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from resources.runtime.capacity import WorkerVariables
from resources.runtime.guardian import stop

LOG = "log"
"""The name of the file in a job's folder that takes its output."""
STOPPED = 75
"""The exit status of a task that has saved its progress, and wants to be started again. It is EX_TEMPFAIL."""
SECONDS_TO_STOP = 30
"""The time that a cancelled local job gets to save its progress, which is what SLURM gives."""
_SECONDS_TO_APPEAR = 10

TaskKey = tuple[str, int]
"""A job's name, and the index of one of its tasks. A job that is no array has the one index 0."""


class JobRequest(NamedTuple):
    """A `JobRequest` says what a job is to run, and what it asks of the launcher."""

    folder: Path  # its tasks' logs go here
    arguments: Sequence[str]  # for Python. They end with the folder
    options: Sequence[str] = ()  # for sbatch
    tasks: int = 1
    most_at_once: int = 1
    after: Sequence[str] = ()  # the ids of jobs that must have ended first, in whatever way
    most_requeues: int = 0


class JobState(NamedTuple):
    """A `JobState` is what the launcher last said of a job, or of one task of an array."""

    id: str  # as in 12, or 12_3 for a task of an array
    state: str  # in SLURM's words, such as PENDING or TIMEOUT
    is_live: bool
    where: str = ""  # its node, or why it has none yet

    @property
    def array_id(self) -> str:
        """The array's id is what its tasks' ids share, as 12 is for 12_3."""
        return self.id.partition("_")[0]


class Launcher(Protocol):
    """A `Launcher` runs jobs that outlive the command that submitted them."""

    def submit(self, request: JobRequest) -> list[JobState]:
        """Start or queue a job, and return the state of each of its tasks."""

    def states(self) -> dict[TaskKey, JobState]:
        """Return the states of all this user's live tasks, and perhaps of some that have ended."""

    def cancel(self, ids: Sequence[str]) -> None:
        """End the jobs with these ids."""


class LocalProcesses:
    """`LocalProcesses` runs each job as one process on this machine. The jobs' folders lie in `jobs_folder`.

    Each of `shares` is the variables that keep a job to some of the GPUs. A new job gets the one that fewest have.
    """

    def __init__(self, jobs_folder: Path, shares: Sequence[WorkerVariables] = ()) -> None:
        self._jobs_folder = jobs_folder
        self._shares = shares
        self._children: list[subprocess.Popen[bytes]] = []

    def submit(self, request: JobRequest) -> list[JobState]:
        """Start the job's process in a session of its own, so that it outlives this command."""
        command = [sys.executable, *request.arguments]
        share = min(self._shares, key=self._count_jobs_with, default={})
        environment = os.environ | share
        with (request.folder / LOG).open("ab") as log:
            child = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self._children.append(child)
        _wait_until_it_can_be_found(child, share)
        return [JobState(str(child.pid), "RUNNING", is_live=True)]

    def states(self) -> dict[TaskKey, JobState]:
        """Return the state of each running job that has a folder in `jobs_folder`, whichever command started it."""
        self._children = [child for child in self._children if child.poll() is None]  # which reaps the others

        # Jobs are found by their command lines, since a recorded process id could by now be someone else's.
        states: dict[TaskKey, JobState] = {}
        for process in psutil.process_iter(["cmdline"]):
            command = process.info["cmdline"] or []
            if "-m" not in command:
                continue
            folder = Path(command[-1])
            if folder.parent == self._jobs_folder:
                states.setdefault((folder.name, 0), JobState(str(process.pid), "RUNNING", is_live=True))
        return states

    def cancel(self, ids: Sequence[str]) -> None:
        """Ask each of these processes to stop, and kill it if it has not after `SECONDS_TO_STOP`."""
        for pid in ids:
            stop(int(pid), SECONDS_TO_STOP)

    def _count_jobs_with(self, share: WorkerVariables) -> int:
        """Count the running jobs that were started with these variables, by whichever command."""
        return sum(_is_running_with(int(state.id), share) for state in self.states().values())


def _wait_until_it_can_be_found(child: subprocess.Popen[bytes], variables: WorkerVariables) -> None:
    """Wait until a new process shows its command line and its variables, or has ended.

    Jobs are known by those two, and for a moment Linux shows a new process without them.
    """
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while time.monotonic() < deadline:
        has_ended = child.poll() is not None
        if has_ended or _is_running_with(child.pid, variables):
            return
        time.sleep(0.001)


def _is_running_with(pid: int, variables: WorkerVariables) -> bool:
    """Say whether a process shows a command line, and these variables."""
    try:
        process = psutil.Process(pid)
        return bool(process.cmdline()) and variables.items() <= process.environ().items()
    except psutil.Error:  # it has just ended, or is another user's
        return False
