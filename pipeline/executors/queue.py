"""Labelling steps as jobs on the queue. The queue is refilled from the store, and its workers are kept going."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from assets.planner.plan import Step
from assets.settings import Experiment
from ops.execution.settings import WORKER
from pipeline.executors.executor import Event, LogMessage, StepResult, is_published
from pipeline.executors.failures import Failure
from pipeline.executors.job_folder import Task
from pipeline.executors.job_tracker import JobTracker, TrackedJob
from pipeline.executors.pending_steps import ticket_of
from pipeline.executors.queueing import open_queue
from pipeline.executors.sbatch import connect_to_slurm, require_accepted
from resources.cluster.launcher import LocalProcesses
from resources.cluster.outage import Outage, ServiceUnavailable
from resources.cluster.queue import Queue, Snapshot
from resources.cluster.slurm import QueueFull
from resources.home.layout import Home
from resources.runtime.processes import this_process
from resources.runtime.progress import duration

RETRY_ADVICE = "It is a dead letter: mend the cause, then run `craftline queue EXPERIMENT --retry`."


class QueueExecutor:
    def __init__(self, experiment: Experiment, home: Home) -> None:
        execution = experiment.execution
        self._experiment, self._home, self._settings = experiment, home, execution.queue
        self._slurm = connect_to_slurm(execution.slurm) if execution.executor == "slurm" else None
        self._tracker = JobTracker(self._slurm or LocalProcesses(home.jobs), home, experiment)
        self.poll_seconds = execution.slurm.poll_seconds if self._slurm else 0.5
        self._redis_outage = Outage(self._settings.outage_seconds)
        self._slurm_outage = Outage(execution.slurm.outage_seconds)
        self._queue: Queue | None = None
        self._steps: dict[str, Step] = {}  # by ticket
        self._snapshot: Snapshot | None = None
        self._workers_lost = 0  # since a step last settled

    def check(self, assets: Collection[str]) -> None:
        if self._slurm and self._settings.workers:
            require_accepted(self._slurm, self._experiment.execution.slurm, self._home, [WORKER])
        self._queue = self._queue or open_queue(self._experiment, self._home)

    def add(self, step: Step) -> None:
        self._steps[ticket_of(step)] = step

    def poll(self, upcoming: Collection[str]) -> list[Event]:
        assert self._queue
        events: list[Event] = [*self._take_published()]
        self._snapshot = None
        with self._redis_outage.tolerated():
            self._queue.add(list(self._steps))
            self._snapshot = self._queue.snapshot()
            for ticket in self._steps.keys() & self._snapshot.dead:
                error = Failure.read(self._snapshot.dead[ticket]).as_error(RETRY_ADVICE)
                events.append(StepResult(self._steps.pop(ticket), error=error))
        self._workers_lost *= not events
        if self._settings.workers:
            with self._slurm_outage.tolerated(), self._tracker.refreshed(), suppress(QueueFull):  # fewer will do
                events += self._follow_workers()
                while self._lacks_a_worker():
                    task = Task(kind=WORKER, experiment=self._experiment, owner=this_process())
                    events.append(LogMessage(f"sent    a worker as {self._tracker.launch(task)[0]}"))
        return events

    def summary(self) -> str:
        if not self._steps or (now := self._snapshot) is None:
            return ""
        left = f", {duration(now.seconds_left)} left" if now.seconds_left else ""
        hint = "" if now.workers or self._settings.workers else "; start some with `craftline worker`"
        return f"queue: {now.waiting} waiting, {now.running} running, {len(now.workers)} workers{left}{hint}"

    def close(self) -> None:
        self._tracker.cancel_own()
        if self._queue:
            with suppress(ServiceUnavailable):
                self._queue.withdraw(list(self._steps))
            self._queue.close()
            self._queue = None

    def _take_published(self) -> Iterator[StepResult]:
        for ticket, step in list(self._steps.items()):
            if is_published(step, self._home.store):
                yield StepResult(self._steps.pop(ticket), built_by={"queue_ticket": ticket})

    def _follow_workers(self) -> list[Event]:
        events: list[Event] = []
        for job in self._tracker.live(WORKER):
            job.is_followed = True
        for job in self._tracker.followed():
            events += [LogMessage(f"worker, {job}:\n{text}", is_log=True)] if (text := job.new_log()) else []
            if not job.state.is_live:
                self._tracker.forget(job)
                events += self._count_loss(job)
        return events

    def _count_loss(self, job: TrackedJob) -> list[Event]:
        """Each worker may be replaced as often as a job may. One that reports an error uses up its share."""
        outcome = job.folder.read_outcome()
        attempts = self._experiment.execution.slurm.resubmissions + 1
        if (failure := outcome.failures.get(WORKER)) is None and outcome.ending == "finished":
            return []
        self._workers_lost += attempts if failure else 1
        failure = failure or Failure(message=f"{job.ending()}.", log=str(job.folder.log))
        if self._workers_lost < self._settings.workers * attempts:
            return [LogMessage(f"lost    a worker: {failure.message}")]
        raise failure.model_copy(update={"message": f"No worker gets anything done: {failure.message}"}).as_error()

    def _lacks_a_worker(self) -> bool:
        if (now := self._snapshot) is None or not now.waiting or not self._steps:
            return False
        wanted = min(self._settings.workers, now.waiting + now.running)
        most = self._experiment.execution.slurm.max_jobs if self._slurm else wanted
        return len(self._tracker.live(WORKER)) < min(wanted, most)
