"""Jobs on SLURM, submitted without waiting for them.

dagster-slurm gives the connection and the accounting. Its own submit-and-wait call is not used: it needs a process
for each live job, doesn't quote paths, and can't find a job again once its Dagster run is gone.
"""

import os
import re
import shlex
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from dagster_slurm.helpers import TERMINAL_STATES, SlurmMetricsCollector, SSHConnectionPool

from resources.cluster.launcher import ENVIRONMENT, LOG, JobState
from resources.cluster.outage import ServiceUnavailable
from resources.cluster.shells import CommandFailed, Shell
from resources.errors import BadInput
from resources.files import write_atomically

# A login over SSH starts without these. Some are secrets, so they travel in a private file.
_FORWARDED = re.compile(
    r"CRAFTLINE_(TOKEN|REDIS_PASSWORD|\w+_KEY)|HF_\w+|JAX_COMPILATION_CACHE_DIR|XDG_CACHE_HOME|PYTHONPATH"
    r"|OPENBLAS_(CORETYPE|L2_SIZE)"  # these choose the kernels, and so how the first weights round
)

_SCRIPT = """\
#!/bin/bash
source ./{environment} && rm ./{environment}
{setup}
export SRUN_CPUS_PER_TASK=${{SLURM_CPUS_PER_TASK:-1}} OMP_NUM_THREADS=${{OMP_NUM_THREADS:-$SLURM_CPUS_ON_NODE}}
# SLURM warns a job's steps of pre-emption, and not its script.
exec srun --export=ALL {command}
"""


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

    def rejection_of(self, options: Sequence[str]) -> str | None:
        """Why sbatch would refuse such a job. Nothing is submitted."""
        try:
            self.shell.run(["sbatch", "--test-only", *options, "--wrap=true"])
        except CommandFailed as error:
            return error.cause
        return None

    def version(self) -> str:
        return self.shell.run(["sbatch", "--version"]).strip()

    def has_accounting(self) -> bool:
        try:
            self.shell.run(["sacct", "--allocations", "--noheader", "--starttime=now"])
        except CommandFailed:
            return False
        return True

    def submit(self, folder: Path, arguments: Sequence[str], options: Sequence[str]) -> JobState:
        exports = [f"export {name}={shlex.quote(v)}\n" for name, v in os.environ.items() if _FORWARDED.fullmatch(name)]
        write_atomically(folder / ENVIRONMENT, "".join(exports).encode(), is_secret=True)
        setup = f"source {shlex.quote(self.setup)} || exit" if self.setup else ""
        script = _SCRIPT.format(environment=ENVIRONMENT, setup=setup, command=shlex.join([self.python, *arguments]))
        write_atomically(folder / "job.sh", script.encode())
        own = [f"--job-name={folder.name}", f"--chdir={folder}", f"--output={_not_a_pattern(folder / LOG)}"]
        # Not requeued by SLURM, which would know no bound.
        reply = self.shell.run(["sbatch", "--parsable", "--no-requeue", *own, *options, str(folder / "job.sh")])
        if (job_id := re.search(r"^([0-9]+)(;|$)", reply, re.MULTILINE)) is None:
            raise ServiceUnavailable(f"sbatch gave no job id, but {reply.strip()[:200]!r}.")
        return JobState(job_id[1], "PENDING", is_live=True)

    def states(self) -> dict[str, JobState]:
        # Ended jobs are listed for a few minutes, which tells how they ended even without accounting.
        listing = self.shell.run(["squeue", "--me", "--all", "--states=all", "--noheader", "--format=%i|%T|%R|%j"])
        rows = [row for line in listing.splitlines() if len(row := line.split("|", 3)) == 4]
        return {name: JobState(id_, state, state not in TERMINAL_STATES, where) for id_, state, where, name in rows}

    def cancel(self, ids: Sequence[str]) -> None:
        self.shell.run(["scancel", *ids])

    def usage(self, job_id: str) -> dict[str, Any]:
        rows, collector = "", SlurmMetricsCollector()
        with suppress(ServiceUnavailable):  # many clusters keep no accounts
            rows = self.shell.run(["sacct", f"--jobs={job_id}", "-nP", f"--format={collector.SACCT_FORMAT}"])
        if not re.search(rf"^{job_id}\.0\|", rows, re.MULTILINE):
            return {"slurm_job_id": int(job_id)}
        no_pool = cast(SSHConnectionPool, None)  # not used when the rows are given
        return collector.collect_job_metrics(int(job_id), no_pool, rows, step_id=f"{job_id}.0").to_metadata()


def _not_a_pattern(path: Path) -> str:
    """SLURM expands `%j` in the name of a log, except that a backslash turns all expanding off."""
    return str(path).replace("\\", "\\\\") if "\\" in str(path) else str(path).replace("%", "%%")
