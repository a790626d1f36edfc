"""What a job runs: `python -m pipeline.remote FOLDER`. It needs the store alone, and neither Dagster nor MLflow."""

import logging
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from assets.build import InputMissing
from ops.execution.settings import SERVE, WORKER
from pipeline.executors.executor import Failure, PendingSteps, out_of_attempts
from pipeline.executors.slurm import JobFolder, Outcome, Task, warning_seconds
from resources.cluster.launcher import STOPPED
from resources.runtime.processes import listen_for_warnings, spare_the_collector
from resources.runtime.progress import say
from resources.store.checkpoints import Stopped

SHARE_FOR_SAVING = 0.75  # of the time that a warning leaves. The rest is for being requeued


def run_job(folder: JobFolder, task: Task, was_warned: Callable[[], bool]) -> int:
    """Returns the exit status. After a requeue, it goes on from its outcome so far."""
    outcome = folder.read_outcome()
    outcome.job_id, outcome.ending = int(os.environ.get("SLURM_JOB_ID", 0)), None
    try:
        for work in folder.tickets_in(task) or [task.kind]:
            if was_warned():
                raise Stopped
            if work not in (*outcome.built, *outcome.failures):
                _attempt(work, task, folder, outcome, was_warned)
        outcome.ending = "finished"
    except Stopped:
        say("Stopped on a warning. The progress is saved.")
        outcome.ending = "warned"
    folder.write_outcome(outcome)
    return STOPPED if outcome.ending == "warned" else int(bool(outcome.failures))


def _attempt(work: str, task: Task, folder: JobFolder, outcome: Outcome, was_warned: Callable[[], bool]) -> None:
    if (attempts := outcome.attempts[work]) > task.experiment.execution.slurm.resubmissions:
        outcome.failures[work] = out_of_attempts(attempts, "its job was stopped or killed each time", folder.log)
        return
    outcome.attempts[work] += 1
    folder.write_outcome(outcome)
    try:
        outcome.built += [work] * _do(work, task, folder, was_warned)
    except InputMissing as error:  # another step's fault
        say(f"skipped it. {error.message}")
        outcome.attempts[work] -= 1
    except Exception as error:  # it goes back to the run, and the next step gets its turn
        failure = Failure.logged(error, folder.log)
        if was_warned():  # the warning may have ended the model's own process
            raise Stopped from error
        outcome.failures[work] = failure


def _leave_in_time(was_warned: Callable[[], bool], seconds: float) -> None:
    """A step that can't save so soon would otherwise time out, and take the job's later steps with it."""
    while not was_warned():
        time.sleep(1)
    time.sleep(seconds)
    say("Stopped on a warning, without saving.")
    os._exit(STOPPED)


def _do(work: str, task: Task, folder: JobFolder, was_warned: Callable[[], bool]) -> bool:
    """Whether it built a step."""
    if work == WORKER:
        from pipeline.executors.queue import Worker

        Worker(task.experiment, folder.home, was_warned, folder.log).run()
        if was_warned():
            raise Stopped
    elif work == SERVE:
        from pipeline.web.label_server.server import serve_labeller

        host, port = task.listen_on
        serve_labeller(
            task.experiment, folder.home, host or socket.gethostname(), port, say, own_token=secrets.token_hex()
        )
    else:
        return PendingSteps(folder.home).build(work, task.experiment.execution, was_warned) is not None
    return False


def main(path: Path) -> int:
    was_warned, task = listen_for_warnings(), JobFolder(path).read_task()
    if task.tickets:
        seconds = SHARE_FOR_SAVING * warning_seconds(task.experiment.execution.slurm, task.kind)
        threading.Thread(target=_leave_in_time, args=(was_warned, seconds), daemon=True).start()
    return run_job(JobFolder(path).of_task(int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)), task), task, was_warned)


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s: %(message)s")
    spare_the_collector()
    sys.exit(main(Path(sys.argv[1])))
