"""What a job runs: `python -m pipeline.remote FOLDER`. It needs the store alone, and neither Dagster nor MLflow."""

import logging
import secrets
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from ops.execution.cluster import SERVE, WORKER
from pipeline.executors.failures import Failure
from pipeline.executors.job_folder import JobFolder, Outcome, Task
from pipeline.executors.pending_steps import PendingSteps
from resources.runtime.processes import listen_for_warnings, spare_the_collector
from resources.runtime.progress import say
from resources.store.checkpoints import Stopped

WARNED = 75  # EX_TEMPFAIL


def run_job(folder: JobFolder, was_warned: Callable[[], bool]) -> int:
    """Returns the exit status."""
    task, outcome = folder.read_task(), Outcome()
    try:
        for work in task.tickets or [task.kind]:
            if was_warned():
                raise Stopped
            try:
                _do(work, task, folder, was_warned)
            except Exception as error:  # noqa: BLE001 - it goes back to the run, and the next step gets its turn
                outcome.failures[work] = Failure.logged(error, folder.log)
                folder.write_outcome(outcome)
        outcome.ending = "finished"
    except Stopped:
        say("Stopped on a warning. The progress is saved.")
        outcome.ending = "warned"
    folder.write_outcome(outcome)
    return WARNED if outcome.ending == "warned" else int(bool(outcome.failures))


def _do(work: str, task: Task, folder: JobFolder, was_warned: Callable[[], bool]) -> None:
    if work == WORKER:
        from pipeline.executors.worker import Worker

        Worker(task.experiment, folder.home, was_warned, folder.log).run()
        if was_warned():
            raise Stopped
    elif work == SERVE:
        from pipeline.web.label_server.serving import serve_labeller

        host, port = task.listen_on
        serve_labeller(
            task.experiment, folder.home, host or socket.gethostname(), port, say, own_token=secrets.token_hex()
        )
    else:
        PendingSteps(folder.home).build(work, task.experiment.execution, was_warned)


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s: %(message)s")
    spare_the_collector()
    sys.exit(run_job(JobFolder(Path(sys.argv[1])), listen_for_warnings()))
