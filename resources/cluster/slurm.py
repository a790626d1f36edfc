"""Jobs on SLURM, submitted without waiting for them.

dagster-slurm gives the connection and the accounting. Its own submit-and-wait call is not used: it has no arrays or
dependencies, needs a process for each live job, and can't find a job again once its Dagster run is gone.
"""

import os
import re
import shlex
import subprocess
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from resources.cluster.launcher import LOG, STOPPED, JobRequest, JobState
from resources.cluster.outage import ServiceUnavailable
from resources.errors import BadInput
from resources.files import write_atomically

# Running SLURM's commands.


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


# A login over SSH starts without these. Some are secrets, so they reach sbatch in a private file.
_FORWARDED = re.compile(
    r"CRAFTLINE_(TOKEN|REDIS_PASSWORD|\w+_KEY)|HF_\w+|JAX_COMPILATION_CACHE_DIR|XDG_CACHE_HOME|PYTHONPATH"
    r"|OPENBLAS_(CORETYPE|L2_SIZE)"  # these choose the kernels, and so how the first weights round
)

_WITH_VARIABLES = 'source "$0" && rm "$0" && exec "$@"'

_SCRIPT = """\
#!/bin/bash
{setup}
export SRUN_CPUS_PER_TASK=${{SLURM_CPUS_PER_TASK:-1}} OMP_NUM_THREADS=${{OMP_NUM_THREADS:-$SLURM_CPUS_ON_NODE}}
# SLURM warns a job's steps of pre-emption, and not its script. Without --ntasks, srun would start a copy for each CPU.
srun --ntasks=1 --export=ALL {command}
status=$?
task=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
# One that was stopped or killed goes back in the queue, unless it was cancelled.
if ((status >= {stopped} && ${{SLURM_RESTART_COUNT:-0}} < {most_requeues})); then
    [[ $(squeue --noheader --format=%T --jobs="$task") == RUNNING ]] && scontrol requeue "$task"
fi
exit $status
"""

_ENDED = re.compile("COMPLETED|FAILED|CANCELLED|TIMEOUT|PREEMPTED|NODE_FAIL|OUT_OF_MEMORY|BOOT_FAIL|DEADLINE|REVOKED")
_TOO_MANY = re.compile(r"Max\w*Submit|GrpSubmit|Invalid job array specification|temporarily unavailable")


class QueueFull(CommandFailed):
    """The site takes no more jobs from this user until some have ended."""


@dataclass(frozen=True)
class Slurm:
    shell: Shell
    python: str
    setup: str | None

    def require_shared(self, folder: Path) -> None:
        """Jobs must see `folder`, Python and the set-up file at the same paths as this process."""
        probe = folder / f".probe-{uuid.uuid4().hex}"
        write_atomically(probe, b"")
        needs = [
            ("-e", probe, "home", f"The home {folder.parent} is not on a file system that the cluster shares"),
            ("-x", self.python, "execution.slurm.python", f"The cluster has no Python at {self.python}"),
            ("-r", self.setup, "execution.slurm.setup", f"The cluster can't read {self.setup}"),
        ]
        try:
            for test, path, field, problem in needs:
                try:
                    self.shell.run(["test", test, str(path)]) if path else None
                except CommandFailed:
                    raise BadInput(f"{problem}. Change {field.replace('home', '--home')}.", field=field) from None
        finally:
            probe.unlink()

    def rejection_of(self, options: Sequence[str], tasks: int = 1) -> str | None:
        """Why sbatch would refuse such a job. Nothing is submitted."""
        array = [f"--array=0-{tasks - 1}"] * (tasks > 1)
        try:
            self.shell.run(["sbatch", "--test-only", *options, *array, "--wrap=true"])
        except CommandFailed as error:
            return error.cause
        return None

    def room(self, options: Sequence[str], wanted: int, least: int) -> int:
        """How many of `wanted` more tasks the site would take now. Only sbatch knows all its limits, so it is asked.

        The answer is within a half, and is under `least` only if that many are too many.
        """
        while wanted and _TOO_MANY.search(self.rejection_of(options, wanted) or ""):
            wanted = max(wanted // 2, least * (wanted > least))
        return wanted

    def version(self) -> str:
        return self.shell.run(["sbatch", "--version"]).strip()

    def has_accounting(self) -> bool:
        try:
            self.shell.run(["sacct", "--allocations", "--noheader", "--starttime=now"])
        except CommandFailed:
            return False
        return True

    def submit(self, request: JobRequest) -> list[JobState]:
        folder, is_array = request.folder, request.tasks > 1
        script = _SCRIPT.format(
            setup=f"source {shlex.quote(self.setup)} || exit" if self.setup else "",
            command=shlex.join([self.python, *request.arguments]),
            stopped=STOPPED,
            most_requeues=request.most_requeues,
        )
        write_atomically(folder / "job.sh", script.encode())
        own = [f"--job-name={folder.name}", f"--chdir={folder}", f"--output={_log_pattern(folder, is_array)}"]
        own += [
            "--open-mode=append",
            "--export=ALL",
            "--ntasks=1",
            "--requeue" if request.most_requeues else "--no-requeue",
        ]
        own += [f"--array=0-{request.tasks - 1}%{request.most_at_once}"] * is_array
        own += [f"--dependency=afterany:{':'.join(request.after)}"] * bool(request.after)
        job_id = self._sbatch([*own, *request.options, str(folder / "job.sh")], folder / "environment")
        ids = [f"{job_id}_{index}" for index in range(request.tasks)] if is_array else [job_id]
        return [JobState(own, "PENDING", is_live=True) for own in ids]

    def states(self) -> dict[tuple[str, int], JobState]:
        # Ended jobs are listed for a few minutes, which tells how they ended even without accounting.
        command = ["squeue", "--me", "--all", "--array", "--states=all", "--noheader", "--format=%i|%T|%R|%j"]
        rows = re.findall(r"^([0-9]+(?:_([0-9]+))?)\|(\w+)\|([^|]*)\|(.*)$", self.shell.run(command), re.MULTILINE)
        return {
            (name, int(index or 0)): JobState(id_, state, not _ENDED.fullmatch(state), where)
            for id_, index, state, where, name in rows
        }

    def cancel(self, ids: Sequence[str]) -> None:
        self.shell.run(["scancel", *ids])

    def usage(self, task_id: str, job_id: int) -> dict[str, Any]:
        """`job_id` is the number of its own that a task gets as it starts."""
        from dagster_slurm.helpers import SlurmMetricsCollector  # it imports Dagster

        rows, collector = "", SlurmMetricsCollector()
        with suppress(ServiceUnavailable):  # many clusters keep no accounts
            rows = self.shell.run(["sacct", f"--jobs={task_id}", "-nP", f"--format={collector.SACCT_FORMAT}"])
        rows = re.sub(rf"^{task_id}\b", str(job_id), rows, flags=re.MULTILINE)
        if not (steps := re.findall(rf"^{job_id}\.[0-9]+(?=\|)", rows, re.MULTILINE)):
            return {"slurm_job_id": job_id}
        no_pool: Any = None  # not used when the rows are given
        return collector.collect_job_metrics(job_id, no_pool, rows, step_id=steps[-1]).to_metadata()

    def _sbatch(self, arguments: Sequence[str], variables: Path) -> str:
        exports = [f"export {name}={shlex.quote(v)}\n" for name, v in os.environ.items() if _FORWARDED.fullmatch(name)]
        write_atomically(variables, "".join(exports).encode(), is_secret=True)
        try:
            reply = self.shell.run(["bash", "-c", _WITH_VARIABLES, str(variables), "sbatch", "--parsable", *arguments])
        except CommandFailed as error:
            raise (QueueFull if _TOO_MANY.search(error.cause) else CommandFailed)("sbatch", error.cause) from None
        finally:
            variables.unlink(missing_ok=True)
        if (job_id := re.search(r"^([0-9]+)(;|$)", reply, re.MULTILINE)) is None:
            raise ServiceUnavailable(f"sbatch gave no job id, but {reply.strip()[:200]!r}.")
        return job_id[1]


def _log_pattern(folder: Path, is_array: bool) -> str:
    """SLURM expands `%j` anywhere in the path of a log, except that a backslash turns all expanding off."""
    if "\\" in str(folder):
        raise BadInput(f"SLURM can't keep logs in {folder}, whose path has a backslash. Change --home.", field="home")
    return str(folder / LOG).replace("%", "%%") + ".%a" * is_array
