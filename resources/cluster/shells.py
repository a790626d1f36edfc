"""Running SLURM's commands."""

import os
import subprocess
from collections.abc import Sequence
from typing import Protocol

from resources.cluster.outage import ServiceUnavailable
from resources.errors import BadInput

SECONDS_TO_ANSWER = 120
_NAMES_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class CommandFailed(ServiceUnavailable):
    def __init__(self, program: str, stderr: str) -> None:
        self.cause = "; ".join(dict.fromkeys(stderr.strip().splitlines()))[:400].rstrip(".") or "no reason given"
        super().__init__(f"{program} failed ({self.cause}).")


class Shell(Protocol):
    def run(self, command: Sequence[str]) -> str:
        """Its output. Every argument stays one word."""


class LocalShell:
    def run(self, command: Sequence[str]) -> str:
        # When Craftline itself runs in a job, that job's variables would be taken for requests and filters.
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _NAMES_THE_CLUSTER or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_"))
        }
        try:
            done = subprocess.run(
                command, env=environment, capture_output=True, text=True, errors="replace", timeout=SECONDS_TO_ANSWER
            )
        except FileNotFoundError:
            raise BadInput(
                f"There is no {command[0]} on this machine. Run this on the cluster, or name its login node in "
                "execution.slurm.host.",
                field="execution.slurm.host",
            ) from None
        except subprocess.TimeoutExpired:
            raise CommandFailed(command[0], "it timed out") from None
        if done.returncode:
            raise CommandFailed(command[0], done.stderr)
        return done.stdout
