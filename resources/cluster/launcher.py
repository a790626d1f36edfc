"""What starts and stops jobs. A job is known by its name, which is that of its folder, and may be an array of tasks."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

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
