"""What starts and stops jobs. A job is known by its name, which is that of its folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

LOG = "log"
ENVIRONMENT = "environment"
"""Variables for a job that has not started yet. Some are secrets."""


class JobState(NamedTuple):
    id: str
    state: str  # in SLURM's words, such as PENDING or TIMEOUT
    is_live: bool
    where: str = ""  # its node, or why it has none yet


class Launcher(Protocol):
    def submit(self, folder: Path, arguments: Sequence[str], options: Sequence[str]) -> JobState:
        """Run Python with `arguments`, which end with the folder. Its output goes to the folder's log."""

    def states(self) -> dict[str, JobState]:
        """This user's jobs by name: all that are live, and perhaps some that have ended."""

    def cancel(self, ids: Sequence[str]) -> None: ...
