"""SLURM's commands can be run on a login node, through dagster-slurm's shared SSH connection."""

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
    """An `SshShell` runs commands on `host`. What is None here is left to the user's own SSH configuration."""

    host: str
    user: str | None
    port: int | None
    key_file: str | None
    known_hosts: str | None

    def run(self, command: Sequence[str]) -> str:
        """Return the command's stdout. Raise `CommandFailed` if it fails, and `ServiceUnavailable` if SSH does."""
        try:
            with self._pool as pool:
                return pool.run(shlex.join(command), timeout=SECONDS_TO_ANSWER)
        except subprocess.TimeoutExpired:
            raise CommandFailed(command[0], "it timed out") from None
        except RuntimeError as error:  # the pool gives the exit status and stderr only as text
            self.__dict__.pop("_pool")  # after a failure it would stop sharing one connection
            stderr = str(error).rpartition("\nstderr: ")[2]
            if str(error).startswith("SSH command failed (exit 255)"):  # the status of ssh's own errors
                raise self._explain_refusal(stderr) from None
            raise CommandFailed(f"{command[0]} on {self.host}", stderr) from None

    @cached_property
    def _pool(self) -> SSHConnectionPool:
        for setting, file in {"key_file": self.key_file, "known_hosts": self.known_hosts}.items():
            if file and not Path(file).is_file():
                field = f"execution.slurm.{setting}"
                raise BadInput(f"{field}: there is no file {file}. Check the path.", file=file, field=field)

        options = ["-o", f"ConnectTimeout={SECONDS_TO_CONNECT}"]
        if self.known_hosts:
            options += ["-o", f'UserKnownHostsFile="{self.known_hosts}"']

        # dagster-slurm always passes a user and a port, which would override ~/.ssh/config.
        configured = _ssh_configuration(self.host)
        pool = SSHConnectionPool(
            SSHConnectionResource(
                host=self.host,
                user=self.user or configured["user"],
                port=self.port or int(configured["port"]),
                key_path=self.key_file,
                host_key_checking="inherit",
                extra_opts=options,
            )
        )
        pool.reporter = lambda level, message: None  # the command that follows reports the cause
        pool.logger = logging.getLogger(__name__)  # or every poll would be an event in the run's log
        return pool

    def _explain_refusal(self, stderr: str) -> ServiceUnavailable:
        """Return an error that quotes why ssh could not connect, and names the setting to check."""
        lines = stderr.strip().splitlines() or ["the connection was closed"]
        denied = [line for line in lines if "Permission denied" in line]
        unverified = [line for line in lines if "Host key verification failed" in line]

        if denied:
            cause = denied[0]
            setting = "key_file"
            fix = "Check execution.slurm.user and key_file, or add the key to ssh-agent"
        elif unverified:
            cause = unverified[0]
            setting = "known_hosts"
            fix = "Connect once with ssh to check its host key, or set execution.slurm.known_hosts"
        else:
            cause = lines[0]
            setting = "host"
            fix = "Check execution.slurm.host and port"
        return ServiceUnavailable(
            f"SSH to {self.host} failed ({cause.rstrip('.')}). {fix}.", field=f"execution.slurm.{setting}"
        )


def _ssh_configuration(host: str) -> dict[str, str]:
    """Return the options that plain `ssh` would use for this host, such as `user` and `port`."""
    configuration = {}
    for line in LocalShell().run(["ssh", "-G", host]).splitlines():
        option, _, value = line.partition(" ")
        configuration[option] = value
    return configuration
