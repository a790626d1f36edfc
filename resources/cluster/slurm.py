"""SLURM's commands (sbatch, squeue, scancel and sacct) are run here, without waiting for any job.

A job may be an array of *tasks*, which run one script. The *home* is the folder of Craftline's results and records,
which the cluster's nodes must see too.

dagster-slurm gives the SSH connection and the accounting. Its own submit-and-wait call is not used: it has no arrays or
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

from resources.cluster.launcher import LOG, STOPPED, JobRequest, JobState, TaskKey
from resources.cluster.outage import ServiceUnavailable
from resources.errors import BadInput
from resources.files import write_atomically

SECONDS_TO_ANSWER = 120

# When Craftline itself runs in a job, that job's variables would be taken for requests and filters. So they are
# withheld from SLURM's commands, except for those that say which cluster to talk to.
_JOB_VARIABLE_PREFIXES = ("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_")
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")

# A login over SSH starts without these. Some are secrets, so they reach sbatch in a private file.
_FORWARDED_VARIABLES = re.compile(
    r"CRAFTLINE_(TOKEN|REDIS_PASSWORD|\w+_KEY)|HF_\w+|JAX_COMPILATION_CACHE_DIR|XDG_CACHE_HOME|PYTHONPATH"
    r"|OPENBLAS_(CORETYPE|L2_SIZE)"  # these choose the kernels, and so how the first weights round
)
_SOURCE_FILE_THEN_RUN = 'source "$0" && rm "$0" && exec "$@"'  # for `bash -c`, where $0 is that file

_JOB_SCRIPT = """\
#!/bin/bash
# Many sites let a job reach the GPUs of others. The set-up file can show some again, where SLURM doesn't manage them.
[[ ${{SLURM_JOB_GPUS-}} ]] || export CUDA_VISIBLE_DEVICES=
{setup}
# SLURM unsets that variable in a step without GPUs, which shows them all.
in_step=()
[[ ${{SLURM_JOB_GPUS-}} ]] || in_step=(env "CUDA_VISIBLE_DEVICES=${{CUDA_VISIBLE_DEVICES-}}")
export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-${{SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}}}}
# SLURM warns a job's steps of pre-emption, and not its script. Without --ntasks, srun would start a copy for each CPU.
# The step gets all the job's CPUs. A site's default binding would keep it to one of them.
srun --ntasks=1 --cpu-bind=none --export=ALL "${{in_step[@]}}" {command}
status=$?
task=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
# One that was stopped or killed goes back in the queue, unless it was cancelled.
if ((status >= {stopped} && ${{SLURM_RESTART_COUNT:-0}} < {most_requeues})); then
    [[ $(squeue --noheader --format=%T --jobs="$task") == RUNNING ]] && scontrol requeue "$task"
fi
exit $status
"""

_SQUEUE_FORMAT = "%i|%T|%R|%j"  # id, state, node or reason for waiting, and name
_SQUEUE_ROW = re.compile(
    r"^(?P<id>[0-9]+(?:_(?P<index>[0-9]+))?)\|(?P<state>\w+)\|(?P<where>[^|]*)\|(?P<name>.*)$", re.MULTILINE
)
_ENDED_STATE = re.compile(
    "COMPLETED|FAILED|CANCELLED|TIMEOUT|PREEMPTED|NODE_FAIL|OUT_OF_MEMORY|BOOT_FAIL|DEADLINE|REVOKED"
)

# A limit of the user, the account or the QOS, such as QOSMaxSubmitJobPerUserLimit.
_SUBMIT_LIMIT = re.compile(r"Max\w*Submit|GrpSubmit")
_TOO_MANY_JOBS = re.compile(
    _SUBMIT_LIMIT.pattern
    + "|Invalid job array specification"  # MaxArraySize
    + "|MaxJobCount limit reached"  # the whole cluster's queue is full
    + "|temporarily unavailable|Unable to create job record"  # the same, before SLURM 26.05.2
)
# Unless a site sets EnforcePartLimits, it queues a job that its partition can never run, with one of these reasons.
_NEVER_STARTS = re.compile("PartitionConfig|PartitionNodeLimit|PartitionTimeLimit|BadConstraints")

_OPTIONS_OF_EVERY_JOB = ("--ntasks=1", "--export=ALL", "--open-mode=append")


class CommandFailed(ServiceUnavailable):
    """A program ended with an error, or timed out. `cause` is its stderr on one line."""

    def __init__(self, program: str, stderr: str) -> None:
        distinct_lines = dict.fromkeys(stderr.strip().splitlines())
        self.cause = "; ".join(distinct_lines)[:400].rstrip(".") or "no reason given"
        super().__init__(f"{program} failed ({self.cause}).")


class SubmitLimitReached(CommandFailed):
    """The site takes no more jobs from this user until some have ended."""


class Shell(Protocol):
    """A `Shell` runs commands on a machine that has SLURM's programs."""

    def run(self, command: Sequence[str]) -> str:
        """Return the command's stdout, or raise `CommandFailed`. Every argument stays one word."""


class LocalShell:
    """A `LocalShell` runs commands on this machine."""

    def run(self, command: Sequence[str]) -> str:
        """Return the command's stdout, or raise `CommandFailed`."""
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _CLUSTER_VARIABLES or not name.startswith(_JOB_VARIABLE_PREFIXES)
        }
        try:
            process = subprocess.run(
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

        if process.returncode:
            raise CommandFailed(command[0], process.stderr)
        return process.stdout


@dataclass(frozen=True)
class Slurm:
    """`Slurm` is the `Launcher` of a cluster, and can also ask what the cluster would accept and what a job used."""

    shell: Shell
    python: str  # the interpreter that jobs run
    setup: str | None  # a file that each job's script sources first

    def submit(self, request: JobRequest) -> list[JobState]:
        """Write the job's script to its folder, submit it, and return the state of each of its tasks."""
        script = _JOB_SCRIPT.format(
            setup=f"source {shlex.quote(self.setup)} || exit" if self.setup else "",
            command=shlex.join([self.python, *request.arguments]),
            stopped=STOPPED,
            most_requeues=request.most_requeues,
        )
        script_file = request.folder / "job.sh"
        write_atomically(script_file, script.encode())

        arguments = [*_naming_options(request), *planned_options(request), str(script_file)]
        job_id = self._sbatch(arguments, variables_file=request.folder / "environment")
        if request.tasks > 1:
            return [JobState(f"{job_id}_{index}", "PENDING", is_live=True) for index in range(request.tasks)]
        return [JobState(job_id, "PENDING", is_live=True)]

    def _sbatch(self, arguments: Sequence[str], variables_file: Path) -> str:
        """Run sbatch with the variables that jobs need from this process, and return the job's id."""
        exports = [
            f"export {name}={shlex.quote(value)}\n"
            for name, value in os.environ.items()
            if _FORWARDED_VARIABLES.fullmatch(name)
        ]
        write_atomically(variables_file, "".join(exports).encode(), is_secret=True)

        command = ["bash", "-c", _SOURCE_FILE_THEN_RUN, str(variables_file), "sbatch", "--parsable", *arguments]
        try:
            reply = self.shell.run(command)
        except CommandFailed as error:
            if _TOO_MANY_JOBS.search(error.cause):
                raise SubmitLimitReached("sbatch", error.cause) from None
            raise CommandFailed("sbatch", error.cause) from None
        finally:
            variables_file.unlink(missing_ok=True)
        return _job_id_in(reply)

    def states(self) -> dict[TaskKey, JobState]:
        """Return the state of each of this user's tasks that squeue lists.

        It lists ended jobs for a few minutes, which tells how they ended even on a cluster without accounting.
        """
        command = ["squeue", "--me", "--all", "--array", "--states=all", "--noheader", f"--format={_SQUEUE_FORMAT}"]
        states = {}
        for row in _SQUEUE_ROW.finditer(self.shell.run(command)):
            is_live = not _ENDED_STATE.fullmatch(row["state"])
            states[row["name"], int(row["index"] or 0)] = JobState(row["id"], row["state"], is_live, row["where"])
        return states

    def cancel(self, ids: Sequence[str]) -> None:
        """Cancel the jobs with these ids, in this order."""
        self.shell.run(["scancel", *ids])

    def require_shared(self, folder: Path) -> None:
        """Raise `BadInput` unless the cluster sees `folder`, Python and the set-up file at this process's paths."""
        probe = folder / f".probe-{uuid.uuid4().hex}"
        write_atomically(probe, b"")
        try:
            if not self._succeeds(["test", "-e", str(probe)]):
                raise BadInput(
                    f"The home {folder.parent} is not on a file system that the cluster shares. Change --home.",
                    field="home",
                )
        finally:
            probe.unlink()

        if not self._succeeds(["test", "-x", self.python]):
            field = "execution.slurm.python"
            raise BadInput(f"The cluster has no Python at {self.python}. Change {field}.", field=field)
        if self.setup and not self._succeeds(["test", "-r", self.setup]):
            field = "execution.slurm.setup"
            raise BadInput(f"The cluster can't read {self.setup}. Change {field}.", field=field)

    def rejection_of(self, options: Sequence[str]) -> str | None:
        """Return why a job with these options can't run, or None if it can, now or after a wait."""
        cause = self._test_only(options)
        if cause and _SUBMIT_LIMIT.search(cause):
            if any(state.is_live for state in self.states().values()):
                return None  # the limit lifts as they end
            cause = self._test_only(options)  # the last may just have ended. If not, waiting won't help
            if cause and _SUBMIT_LIMIT.search(cause):
                return cause

        if cause is None or _TOO_MANY_JOBS.search(cause):
            return None
        return self._rejection_of_a_real_job(options)

    def _test_only(self, options: Sequence[str], tasks: int = 1) -> str | None:
        """Return why `sbatch --test-only` fails for these options, or None if it passes. Nothing is submitted."""
        array_option = [f"--array=0-{tasks - 1}"] if tasks > 1 else []
        try:
            self.shell.run(["sbatch", "--test-only", *_OPTIONS_OF_EVERY_JOB, *array_option, *options, "--wrap=true"])
        except CommandFailed as error:
            return error.cause
        return None

    def _rejection_of_a_real_job(self, options: Sequence[str]) -> str | None:
        """Submit a job that does nothing, and cancel it. Return why it was refused or could never start, if so.

        `--test-only` fails in the same words whether no node could run a job, or those that could are drained or down.
        """
        names = ["--job-name=craftline-check", "--output=/dev/null"]
        try:
            reply = self.shell.run(["sbatch", "--parsable", *names, *_OPTIONS_OF_EVERY_JOB, *options, "--wrap=true"])
        except CommandFailed as error:
            return error.cause

        job_id = _job_id_in(reply)
        try:
            reason = self.shell.run(["squeue", f"--jobs={job_id}", "--noheader", "--format=%r"]).strip()
        finally:
            self.cancel([job_id])
        if _NEVER_STARTS.search(reason):
            return f"it is more than its partition has or allows, so it would wait for ever as {reason}"
        return None

    def require_room(self, options: Sequence[str]) -> None:
        """Raise `SubmitLimitReached` unless the site would take one more job now.

        When the cluster's queue is full, sbatch itself would take two minutes to say so.
        """
        cause = self._test_only(options)
        if cause and _TOO_MANY_JOBS.search(cause):
            raise SubmitLimitReached("sbatch", cause)

    def room_for_tasks(self, options: Sequence[str], wanted: int, least: int) -> int:
        """Return how many of `wanted` more tasks the site would take now.

        Only sbatch knows all the site's limits, so it is asked, with half as many tasks each time. The answer is
        under `least` only if that many are too many.
        """
        tasks = wanted
        while tasks and _TOO_MANY_JOBS.search(self._test_only(options, tasks) or ""):
            tasks = max(tasks // 2, least) if tasks > least else tasks // 2
        return tasks

    def version(self) -> str:
        """Return SLURM's name and version, as in `slurm 23.11.4`."""
        return self.shell.run(["sbatch", "--version"]).strip()

    def has_accounting(self) -> bool:
        """Say whether sacct works on this cluster."""
        return self._succeeds(["sacct", "--allocations", "--noheader", "--starttime=now"])

    def usage(self, task_id: str, job_id: int) -> dict[str, Any]:
        """Return the time and memory that an ended task used, as metadata for Dagster.

        `task_id` is as squeue shows it, such as 12_3. `job_id` is the number of its own that a task gets as it starts.
        """
        from dagster_slurm.helpers import SlurmMetricsCollector  # it imports Dagster

        collector = SlurmMetricsCollector()
        rows = ""
        with suppress(ServiceUnavailable):  # many clusters keep no accounts
            rows = self.shell.run(["sacct", f"--jobs={task_id}", "-nP", f"--format={collector.SACCT_FORMAT}"])

        rows = re.sub(rf"^{task_id}\b", str(job_id), rows, flags=re.MULTILINE)  # the collector takes a plain number
        srun_step_ids = re.findall(rf"^{job_id}\.[0-9]+(?=\|)", rows, re.MULTILINE)
        if not srun_step_ids:
            return {"slurm_job_id": job_id}

        no_connection: Any = None  # it is not used when the rows are given
        return collector.collect_job_metrics(job_id, no_connection, rows, step_id=srun_step_ids[-1]).to_metadata()

    def _succeeds(self, command: Sequence[str]) -> bool:
        try:
            self.shell.run(command)
        except CommandFailed:
            return False
        return True


def planned_options(request: JobRequest) -> list[str]:
    """Return a job's options for sbatch, except those that name its folder and the jobs that it waits for."""
    options = [*_OPTIONS_OF_EVERY_JOB, "--requeue" if request.most_requeues else "--no-requeue"]
    if request.tasks > 1:
        options.append(f"--array=0-{request.tasks - 1}%{request.most_at_once}")
    return [*options, *request.options]


def _naming_options(request: JobRequest) -> list[str]:
    """Return the rest of a job's options, which are not known until it is submitted."""
    options = [
        f"--job-name={request.folder.name}",
        f"--chdir={request.folder}",
        f"--output={_log_pattern(request.folder, is_array=request.tasks > 1)}",
    ]
    if request.after:
        options.append(f"--dependency=afterany:{':'.join(request.after)}")
    return options


def _job_id_in(reply: str) -> str:
    """Return the id that `sbatch --parsable` printed."""
    job_id = re.search(r"^([0-9]+)(;|$)", reply, re.MULTILINE)
    if job_id is None:
        raise ServiceUnavailable(f"sbatch gave no job id, but {reply.strip()[:200]!r}.")
    return job_id[1]


def _log_pattern(folder: Path, is_array: bool) -> str:
    """Return the path of a job's log as sbatch's `--output` takes it, with a file for each task of an array.

    SLURM expands `%j` anywhere in the path, except that a backslash turns all expanding off.
    """
    if "\\" in str(folder):
        raise BadInput(f"SLURM can't keep logs in {folder}, whose path has a backslash. Change --home.", field="home")
    pattern = str(folder / LOG).replace("%", "%%")
    return f"{pattern}.%a" if is_array else pattern
