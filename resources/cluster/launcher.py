"""What starts and stops jobs. A job is known by its name, which is that of its folder, and may be an array of tasks."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from resources.runtime.guardian import stop

LOG = "log"
STOPPED = 75
"""The exit status of a task that has saved its progress, and wants to be started again. It is EX_TEMPFAIL."""


class JobRequest(NamedTuple):
    folder: Path  # its tasks' logs go here
    arguments: Sequence[str]  # for Python. They end with the folder
    options: Sequence[str] = ()  # for sbatch
    tasks: int = 1
    most_at_once: int = 1
    after: Sequence[str] = ()  # the ids of jobs that must have ended first, in whatever way
    most_requeues: int = 0


class JobState(NamedTuple):
    id: str  # as in 12, or 12_3 for a task of an array
    state: str  # in SLURM's words, such as PENDING or TIMEOUT
    is_live: bool
    where: str = ""  # its node, or why it has none yet

    @property
    def array_id(self) -> str:
        return self.id.partition("_")[0]


class Launcher(Protocol):
    def submit(self, request: JobRequest) -> list[JobState]:
        """One for each task."""

    def states(self) -> dict[tuple[str, int], JobState]:
        """This user's tasks by job name and index: all that are live, and perhaps some that have ended."""

    def cancel(self, ids: Sequence[str]) -> None: ...


# Jobs as processes on this machine. Like SLURM's, they outlive the command that started them.


SECONDS_TO_STOP = 30  # as SLURM gives a cancelled job


class LocalProcesses:
    def __init__(self, jobs: Path) -> None:
        self._jobs = jobs
        self._children: list[subprocess.Popen[bytes]] = []

    def submit(self, request: JobRequest) -> list[JobState]:
        command = [sys.executable, *request.arguments]
        with (request.folder / LOG).open("ab") as log:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        self._children.append(child)
        return [JobState(str(child.pid), "RUNNING", is_live=True)]

    def states(self) -> dict[tuple[str, int], JobState]:
        self._children = [child for child in self._children if child.poll() is None]
        # Found by command line, since a recorded process id could by now be someone else's.
        states: dict[tuple[str, int], JobState] = {}
        for process in psutil.process_iter(["cmdline"]):
            command = process.info["cmdline"] or []
            if "-m" in command and (folder := Path(command[-1])).parent == self._jobs:
                states.setdefault((folder.name, 0), JobState(str(process.pid), "RUNNING", is_live=True))
        return states

    def cancel(self, ids: Sequence[str]) -> None:
        for pid in ids:
            stop(int(pid), SECONDS_TO_STOP)
