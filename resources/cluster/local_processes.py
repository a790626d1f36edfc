"""Jobs as processes on this machine. Like SLURM's, they outlive the command that started them."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from resources.cluster.launcher import LOG, JobRequest, JobState
from resources.runtime.guardian import stop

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
