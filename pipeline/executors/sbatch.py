"""From settings to SLURM: the connection, and what each kind of job asks sbatch for."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from assets.registry import GRAPH
from ops.execution.cluster import SlurmSettings
from resources.cluster.outage import ServiceUnavailable
from resources.cluster.time_limits import seconds_in
from resources.errors import BadInput
from resources.home.layout import Home

if TYPE_CHECKING:
    from resources.cluster.slurm import Slurm


def sbatch_options(settings: SlurmSettings, kind: str) -> list[str]:
    job = settings.for_job(kind, GRAPH[kind].runs_like if kind in GRAPH else None)
    limit = seconds_in(job.time_limit) if job.time_limit else None
    values = {
        "partition": job.partition,
        "account": job.account,
        "qos": job.qos,
        "gres": f"gpu:{job.gpus}" if job.gpus and int(job.gpus.rpartition(":")[2]) else None,
        "cpus-per-task": job.cpus,
        "mem": job.memory and job.memory.upper().removesuffix("B"),
        "time": limit and -(-limit // 60),
        "signal": f"USR1@{min(settings.warning_seconds, limit // 2) if limit else settings.warning_seconds}",
    }
    return [*(f"--{name}={value}" for name, value in values.items() if value), *(job.options or ())]


def steps_per_job(settings: SlurmSettings, asset: str) -> int:
    """A chain's steps become ready one at a time, so a job that waited for several would wait for ever."""
    return 1 if GRAPH[asset].is_chained else settings.for_job(asset, GRAPH[asset].runs_like).partitions_per_job or 1


def connect_to_slurm(settings: SlurmSettings) -> "Slurm":
    from resources.cluster.shells import LocalShell, SshShell  # they import Dagster, which a dry run can do without
    from resources.cluster.slurm import Slurm

    login = (settings.user, settings.port, settings.key_file, settings.known_hosts)
    shell = SshShell(settings.host, *login) if settings.host else LocalShell()
    return Slurm(shell, settings.python or sys.executable, settings.setup)


def require_accepted(slurm: "Slurm", settings: SlurmSettings, home: Home, kinds: Iterable[str]) -> None:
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
