"""Every SLURM job and queue worker runs this, as `python -m pipeline.remote FOLDER`.

The folder says what to do: build some steps, work on the queue, or serve labels. A job needs the store alone, and
neither Dagster nor MLflow.

A *step* builds one partition of an asset, and *labels* are a model's hidden states. The folder's *spec* is the job's
instructions, and its *outcome* is the job's record of its attempts, which the run reads. A *warning* is the signal that
comes before pre-emption or the time limit, on which a step saves its progress and raises `Stopped`.
"""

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
from pipeline.executors.executor import Failure, PendingSteps
from pipeline.executors.job_requests import warning_seconds
from pipeline.executors.slurm import JobFolder, JobOutcome, JobSpec, out_of_attempts
from resources.cluster.launcher import STOPPED
from resources.runtime.processes import catch_stop_signals, collect_garbage_less_often
from resources.runtime.progress import say
from resources.store.checkpoints import Stopped

SHARE_FOR_SAVING = 0.75
"""A step may take this share of the time that a warning leaves to save its progress. The rest is for the requeue."""


def main(path: Path) -> int:
    """Do this task's part of the job whose folder is at `path`, and return the exit status."""
    was_warned = catch_stop_signals()
    folder = JobFolder(path)
    spec = folder.read_spec()

    if spec.step_ids:
        seconds_to_save = SHARE_FOR_SAVING * warning_seconds(spec.experiment.execution.slurm, spec.kind)
        threading.Thread(target=_exit_soon_after_a_warning, args=(was_warned, seconds_to_save), daemon=True).start()

    index = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
    return run_job(folder.for_task(index, spec), spec, was_warned)


def run_job(folder: JobFolder, spec: JobSpec, was_warned: Callable[[], bool]) -> int:
    """Do the job's work, write its outcome, and return the exit status. After a requeue, it skips what has ended."""
    outcome = folder.read_outcome()
    outcome.job_id = int(os.environ.get("SLURM_JOB_ID", 0))
    outcome.ending = None

    # A piece of work is named by a step's id or, for a worker or a server, by the job's kind.
    pieces_of_work = folder.share_of(spec) or (spec.kind,)
    try:
        for work in pieces_of_work:
            if was_warned():
                raise Stopped
            if work not in outcome.built and work not in outcome.failures:
                _attempt(work, spec, folder, outcome, was_warned)
        outcome.ending = "finished"
    except Stopped:
        say("Stopped on a warning. The progress is saved.")
        outcome.ending = "warned"
    folder.write_outcome(outcome)

    if outcome.ending == "warned":
        return STOPPED
    return 1 if outcome.failures else 0


def _attempt(work: str, spec: JobSpec, folder: JobFolder, outcome: JobOutcome, was_warned: Callable[[], bool]) -> None:
    """Try one piece of work, unless it has had all its attempts, and record in `outcome` how that went."""
    attempts = outcome.attempts[work]
    if attempts > spec.experiment.execution.slurm.resubmissions:
        outcome.failures[work] = out_of_attempts(attempts, "its job was stopped or killed each time", folder.log)
        return
    outcome.attempts[work] += 1
    folder.write_outcome(outcome)  # now, so that the attempt counts even if the job is killed

    try:
        if work == WORKER:
            _work_on_the_queue(spec, folder, was_warned)
        elif work == SERVE:
            _serve_labels(spec, folder)
        else:
            build_seconds = PendingSteps(folder.home).build(work, spec.experiment.execution, was_warned)
            if build_seconds is not None:
                outcome.built.append(work)
    except InputMissing as error:  # that is another step's fault
        say(f"skipped it. {error.message}")
        outcome.attempts[work] -= 1
    except Exception as error:  # it goes back to the run, and the next step gets its turn
        failure = Failure.logged(error, folder.log)
        if was_warned():  # the warning may have ended the model's own process
            raise Stopped from error
        outcome.failures[work] = failure


def _work_on_the_queue(spec: JobSpec, folder: JobFolder, was_warned: Callable[[], bool]) -> None:
    from pipeline.executors.queue import Worker  # other jobs need no Redis

    Worker(spec.experiment, folder.home, was_warned, folder.log).run()
    if was_warned():
        raise Stopped


def _serve_labels(spec: JobSpec, folder: JobFolder) -> None:
    from pipeline.web.label_server.server import serve_labeller  # other jobs need no web server

    host, port = spec.listen_on
    serve_labeller(spec.experiment, folder.home, host or socket.gethostname(), port, say, own_token=secrets.token_hex())


def _exit_soon_after_a_warning(was_warned: Callable[[], bool], seconds: float) -> None:
    """End the process `seconds` after a warning, so that it is requeued.

    A step that can't save so soon would otherwise reach the time limit, and take the job's later steps with it.
    """
    while not was_warned():
        time.sleep(1)
    time.sleep(seconds)
    say("Stopped on a warning, without saving.")
    os._exit(STOPPED)


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s: %(message)s")
    collect_garbage_less_often()
    sys.exit(main(Path(sys.argv[1])))
