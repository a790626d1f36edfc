"""From settings to SLURM: the connection, and what each kind of job asks sbatch for."""

import re
import sys
from collections.abc import Iterable

from assets.registry import GRAPH
from ops.execution.settings import JobSettings, SlurmSettings
from resources.cluster.outage import ServiceUnavailable
from resources.cluster.slurm import LocalShell, Shell, Slurm
from resources.cluster.time_limits import seconds_in
from resources.errors import BadInput
from resources.home.layout import Home


def job_settings(settings: SlurmSettings, kind: str) -> JobSettings:
    return settings.for_job(kind, GRAPH[kind].runs_like if kind in GRAPH else None)


def sbatch_options(settings: SlurmSettings, kind: str) -> list[str]:
    job = job_settings(settings, kind)
    limit = seconds_in(job.time_limit) if job.time_limit else None
    values = {
        "partition": job.partition,
        "account": job.account,
        "qos": job.qos,
        "gres": f"gpu:{job.gpus}" if job.gpus and int(job.gpus.rpartition(":")[2]) else None,
        "cpus-per-task": job.cpus,
        "mem": job.memory and job.memory.upper().removesuffix("B"),
        "time": limit and -(-limit // 60),
        "signal": f"USR1@{warning_seconds(settings, kind)}",
    }
    return [*(f"--{name}={value}" for name, value in values.items() if value), *(job.options or ())]


def warning_seconds(settings: SlurmSettings, kind: str) -> int:
    """How long before its time limit such a job is warned."""
    limit = seconds_in(job_settings(settings, kind).time_limit or "")
    return min(settings.warning_seconds, limit // 2) if limit else settings.warning_seconds


def asks_for_a_gpu(options: Iterable[str]) -> bool:
    return any(re.match(r"--gres=(.*,)?gpu|--gpus", option) for option in options)


def tasks_for(settings: SlurmSettings, asset: str, steps: int) -> int:
    """The size of its array, where the site has room. A chain's steps can only be built one after another."""
    return 1 if GRAPH[asset].is_chained else -(-steps // (job_settings(settings, asset).partitions_per_job or 1))


def connect_to_slurm(settings: SlurmSettings) -> Slurm:
    shell: Shell = LocalShell()
    if settings.host:
        from resources.cluster.ssh import SshShell  # it imports Dagster

        shell = SshShell(settings.host, settings.user, settings.port, settings.key_file, settings.known_hosts)
    return Slurm(shell, settings.python or sys.executable, settings.setup)


def require_accepted(slurm: Slurm, settings: SlurmSettings, home: Home, kinds: Iterable[str]) -> None:
    """Refuse now a job that sbatch would refuse in the middle of the night."""
    try:
        slurm.require_shared(home.jobs)
        for options, kind in {tuple(sbatch_options(settings, kind)): kind for kind in kinds}.items():
            if cause := slurm.rejection_of(options):
                field = f"execution.slurm.jobs.{kind}" if kind in settings.jobs else "execution.slurm"
                raise BadInput(
                    f"sbatch rejects the job for {kind} ({cause}). It asked for {' '.join(options)}. Check {field}.",
                    field=field,
                )
    except ServiceUnavailable as error:
        raise BadInput(error.message, field=error.field) from None
