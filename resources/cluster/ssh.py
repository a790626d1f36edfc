"""Running SLURM's commands on a login node, through dagster-slurm's shared SSH connection."""

import logging
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dagster_slurm import SSHConnectionResource
from dagster_slurm.helpers import SSHConnectionPool

from resources.cluster.outage import ServiceUnavailable
from resources.cluster.slurm import SECONDS_TO_ANSWER, CommandFailed, LocalShell
from resources.errors import BadInput

SECONDS_TO_CONNECT = 8


@dataclass(frozen=True)
class SshShell:
    host: str
    user: str | None
    port: int | None
    key_file: str | None
    known_hosts: str | None

    def run(self, command: Sequence[str]) -> str:
        try:
            with self._pool as pool:
                return pool.run(shlex.join(command), timeout=SECONDS_TO_ANSWER)
        except subprocess.TimeoutExpired:
            raise CommandFailed(command[0], "it timed out") from None
        except RuntimeError as error:  # the pool gives the exit status and stderr only as text
            self.__dict__.pop("_pool")  # after a failure it would stop sharing one connection
            stderr = str(error).rpartition("\nstderr: ")[2]
            if str(error).startswith("SSH command failed (exit 255)"):
                raise self._refusal(stderr.strip().splitlines() or ["the connection was closed"]) from None
            raise CommandFailed(f"{command[0]} on {self.host}", stderr) from None

    @cached_property
    def _pool(self) -> SSHConnectionPool:
        for key, file in {"key_file": self.key_file, "known_hosts": self.known_hosts}.items():
            if file and not Path(file).is_file():
                field = f"execution.slurm.{key}"
                raise BadInput(f"{field}: there is no file {file}. Check the path.", file=file, field=field)
        # dagster-slurm always passes a user and a port, which would override ~/.ssh/config.
        usual = dict(line.partition(" ")[::2] for line in LocalShell().run(["ssh", "-G", self.host]).splitlines())
        options = ["-o", f"ConnectTimeout={SECONDS_TO_CONNECT}"]
        options += ["-o", f'UserKnownHostsFile="{self.known_hosts}"'] if self.known_hosts else []
        pool = SSHConnectionPool(
            SSHConnectionResource(
                host=self.host,
                user=self.user or usual["user"],
                port=self.port or int(usual["port"]),
                key_path=self.key_file,
                host_key_checking="inherit",
                extra_opts=options,
            )
        )
        pool.reporter = lambda level, message: None  # the command that follows reports the cause
        pool.logger = logging.getLogger(__name__)  # or every poll would be an event in the run's log
        return pool

    def _refusal(self, lines: list[str]) -> ServiceUnavailable:
        if cause := next((line for line in lines if "Permission denied" in line), None):
            key = "key_file"
            fix = "Check execution.slurm.user and key_file, or add the key to ssh-agent"
        elif cause := next((line for line in lines if "Host key verification failed" in line), None):
            key = "known_hosts"
            fix = "Connect once with ssh to check its host key, or set execution.slurm.known_hosts"
        else:
            cause, key, fix = lines[0], "host", "Check execution.slurm.host and port"
        return ServiceUnavailable(
            f"SSH to {self.host} failed ({cause.rstrip('.')}). {fix}.", field=f"execution.slurm.{key}"
        )
