"""`craftline ui` starts each run by forking a process that has done the imports, and stops one as Ctrl-C would.

Dagster's own launcher starts Python afresh, which takes several seconds for each of a backfill's runs.
"""

import _thread
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import dagster as dg

from pipeline.orchestration import backfills, dagster_internals
from pipeline.orchestration.dagster_instance import PROCESS_TAG, latest_run
from resources.tracking import mlflow_internals

_SECONDS_BETWEEN_CHECKS = 1
_SLOW_IMPORTS = [
    "pipeline.definitions",
    "pipeline.orchestration.ui_servers",  # each child imports its parent's main module again
    "ops.checks",
    "ops.report.previews",
    "matplotlib.backends.backend_agg",
    "resources.tracking.mlflow_tracker",
    *mlflow_internals.MODULES_TO_PRELOAD,
    *dagster_internals.MODULES_TO_PRELOAD,
]


class ForkingRunLauncher(dg.DefaultRunLauncher):
    """A `ForkingRunLauncher` executes each run in a child of the fork server."""

    def launch_run(self, context: Any) -> None:
        """Start the run's process, and tag the run with it so that its death can be noticed."""
        instance = dagster_internals.instance_of(self)
        run_id = context.dagster_run.run_id
        arguments = dagster_internals.arguments_to_execute(context, instance)

        process = multiprocessing.get_context("forkserver").Process(target=_execute_run, args=(run_id, arguments))
        process.start()
        dagster_internals.tag_run(instance, run_id, {PROCESS_TAG: f"{process.pid}@{socket.gethostname()}"})

    def terminate(self, run_id: str) -> bool:
        """Mark a run as cancelling, or return false if it has finished.

        Each run looks out for that mark, so this reaches those of the command line too.
        """
        instance = dagster_internals.instance_of(self)
        run = instance.get_run_by_id(run_id)
        if run is None or run.is_finished:
            return False
        dagster_internals.mark_run_cancelling(instance, run)
        return True


def _execute_run(run_id: str, arguments: Sequence[str]) -> None:
    gc.freeze()  # or each search for garbage would copy the pages that this process shares with its parent
    with dg.DagsterInstance.get() as instance, interrupted_by_terminate(instance, run_id):
        run = instance.get_run_by_id(run_id)
        backfill_id = backfills.continued_by(run) if run else None
        if backfill_id:  # Dagster loads the definitions before it tells them of the run
            os.environ[backfills.BACKFILL_VARIABLE] = backfill_id
        dagster_internals.call_command("dagster", arguments)


@contextmanager
def fork_server() -> Iterator[None]:
    """Start the process that runs are forked from, and end the runs that are left after the block.

    They are killed, not cancelled, so their SLURM jobs go on for the next run to find.
    """
    multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
    multiprocessing.forkserver.ensure_running()
    try:
        yield
    finally:
        for run_process in multiprocessing.active_children():
            run_process.kill()


@contextmanager
def interrupted_by_terminate(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """Interrupt the main thread, as Ctrl-C does, if the UI's Terminate is pressed for this run during the block."""
    from sqlalchemy.exc import DatabaseError  # the UI's code server loads this module, and is quicker without it

    has_block_ended = threading.Event()
    if_cancelling = dg.RunsFilter([run_id], statuses=[dg.DagsterRunStatus.CANCELING])

    def watch_for_terminate() -> None:
        while not has_block_ended.wait(_SECONDS_BETWEEN_CHECKS):
            with suppress(DatabaseError):  # the run itself will report a broken database
                if latest_run(instance, if_cancelling):
                    _thread.interrupt_main()
                    return

    thread = threading.Thread(target=watch_for_terminate, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_block_ended.set()
        thread.join()
