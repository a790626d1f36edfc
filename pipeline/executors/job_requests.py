"""What each kind of job asks SLURM for is worked out here, both to submit it and to show it in a dry run.

A job's *kind* is an asset, `worker` or `serve`. The jobs of an asset are an array, whose *tasks* share its *steps*,
each of which builds one partition.
"""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from assets.registry import GRAPH
from ops.execution.settings import JobSettings, SlurmSettings
from resources.cluster.launcher import JobRequest
from resources.cluster.time_limits import seconds_in

_PYTHON_ARGUMENTS = ("-P", "-u", "-m", "pipeline.remote")
_GPU_RESOURCE = re.compile(r"(gres[/:])?(gpu|shard|mps)([:=].*)?")  # a shard or an mps is a share of a GPU
_ZERO_COUNT = re.compile(r"(.*[:=])?0+")


def job_request(
    settings: SlurmSettings, kind: str, folder: Path, step_count: int, tasks: int, after: Sequence[str] = ()
) -> JobRequest:
    """Return the request for a job whose spec is in `folder`. A worker or a server has one task, and no steps."""
    steps_per_task = math.ceil(step_count / tasks)
    return JobRequest(
        folder=folder,
        arguments=[*_PYTHON_ARGUMENTS, str(folder)],
        options=sbatch_options(settings, kind),
        tasks=tasks,
        most_at_once=settings.max_jobs,
        after=after,
        # Each step counts its own attempts. This bounds a job that dies before it can.
        most_requeues=(settings.resubmissions + 1) * steps_per_task,
    )


def array_size(settings: SlurmSettings, asset: str, step_count: int) -> int:
    """Return how many tasks an array of this many steps has, if the site has room for them."""
    if GRAPH[asset].is_chained:  # its steps can only be built one after another
        return 1
    steps_per_task = _job_settings(settings, asset).partitions_per_job or 1
    return math.ceil(step_count / steps_per_task)


def sbatch_options(settings: SlurmSettings, kind: str) -> list[str]:
    """Return the options of sbatch that come from the settings of a kind of job."""
    job = _job_settings(settings, kind)
    limit_seconds = _time_limit_seconds(job)
    values = {
        "partition": job.partition,
        "account": job.account,
        "qos": job.qos,
        "gres": ",".join(_generic_resources(job)),
        "cpus-per-task": job.cpus,
        "mem": job.memory.upper().removesuffix("B") if job.memory else None,
        "time": math.ceil(limit_seconds / 60) if limit_seconds else None,
        "signal": f"USR1@{warning_seconds(settings, kind)}",
    }
    options = [f"--{name}={value}" for name, value in values.items() if value]
    further_options = [option for option in job.options or () if not option.startswith("--gres=")]
    return [*options, *further_options]


def warning_seconds(settings: SlurmSettings, kind: str) -> int:
    """Return how long before its time limit a kind of job is warned, which is never more than half the limit."""
    limit_seconds = _time_limit_seconds(_job_settings(settings, kind))
    if limit_seconds:
        return min(settings.warning_seconds, limit_seconds // 2)
    return settings.warning_seconds


def asks_for_a_gpu(options: Iterable[str]) -> bool:
    """Say whether these options of sbatch ask for a GPU, or for a share of one."""
    for option in options:
        name, _, value = option.partition("=")
        resources = [resource for resource in value.split(",") if not _ZERO_COUNT.fullmatch(resource)]
        if name.startswith("--gpus") and resources:
            return True
        if name in ("--gres", "--tres-per-task") and any(map(_GPU_RESOURCE.fullmatch, resources)):
            return True
    return False


def _generic_resources(job: JobSettings) -> list[str]:
    """Return what goes in `--gres`. sbatch heeds only the last one, so one in `options` is joined with `gpus`."""
    resources = []
    for option in job.options or ():
        if option.startswith("--gres="):
            resources += option.removeprefix("--gres=").split(",")

    if any(map(_GPU_RESOURCE.fullmatch, resources)):  # as everywhere, `options` has the last word
        return resources
    if job.gpus and not _ZERO_COUNT.fullmatch(job.gpus):
        return [f"gpu:{job.gpus}", *resources]
    return resources


def _job_settings(settings: SlurmSettings, kind: str) -> JobSettings:
    runs_like = GRAPH[kind].runs_like if kind in GRAPH else None
    return settings.for_job(kind, runs_like)


def _time_limit_seconds(job: JobSettings) -> int | None:
    return seconds_in(job.time_limit) if job.time_limit else None
