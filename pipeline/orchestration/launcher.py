"""How `craftline ui` starts a run: forked from a process that has done the imports.

Dagster's own launcher starts Python afresh, which takes several seconds for each of a backfill's runs.
"""

import _thread
import gc
import multiprocessing
import multiprocessing.forkserver
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any

import dagster as dg
import sqlalchemy.exc
from dagster._grpc.types import ExecuteRunArgs  # as every launcher outside Dagster's core does

from pipeline.orchestration.dagster_instance import PROCESS_TAG

SECONDS_BETWEEN_LOOKS = 1
_SLOW_IMPORTS = [
    *("pipeline.definitions", "ops.checks", "ops.report.previews", "matplotlib.backends.backend_agg"),
    *("resources.tracking.mlflow_tracker", "mlflow.store.tracking.sqlalchemy_store", "dagster._cli"),
]


class ForkingRunLauncher(dg.DefaultRunLauncher):
    def launch_run(self, context: Any) -> None:
        run = context.dagster_run
        command = ExecuteRunArgs(context.job_code_origin, run.run_id, self._instance.get_ref()).get_command_args()
        arguments = command[command.index("api") :]
        process = multiprocessing.get_context("forkserver").Process(target=_execute, args=(run.run_id, arguments))
        process.start()
        self._instance.add_run_tags(run.run_id, {PROCESS_TAG: f"{process.pid}@{socket.gethostname()}"})

    def terminate(self, run_id: str) -> bool:
        """Each run looks out for this, so it reaches those of the command line too."""
        if (run := self._instance.get_run_by_id(run_id)) is None or run.is_finished:
            return False
        self._instance.report_run_canceling(run)
        return True


@contextmanager
def launching() -> Iterator[None]:
    """Runs end with the block. They are killed, not cancelled, so their SLURM jobs go on for the next run to find."""
    multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
    multiprocessing.forkserver.ensure_running()
    try:
        yield
    finally:
        for run in multiprocessing.active_children():
            run.kill()


@contextmanager
def obeying_terminate(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """The UI's Terminate is taken as Ctrl-C."""
    has_ended, marked = threading.Event(), dg.RunsFilter([run_id], statuses=[dg.DagsterRunStatus.CANCELING])

    def look() -> None:
        while not has_ended.wait(SECONDS_BETWEEN_LOOKS):
            with suppress(sqlalchemy.exc.DatabaseError):  # the run itself will say so
                if instance.get_runs_count(marked):
                    _thread.interrupt_main()
                    return

    (thread := threading.Thread(target=look, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def call_command(name: str, arguments: Sequence[str]) -> None:
    """One of Dagster's, in this process. It need not be on the PATH."""
    sys.argv[:] = [name, *arguments]
    metadata.entry_points(group="console_scripts")[name].load()()


def _execute(run_id: str, arguments: Sequence[str]) -> None:
    gc.freeze()  # or each search for garbage would copy the pages that it shares with its parent
    with dg.DagsterInstance.get() as instance, obeying_terminate(instance, run_id):
        call_command("dagster", arguments)
