"""Labelling steps as jobs on the queue. The queue is refilled from the store, and its workers are kept going."""

import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from assets.pinning import Pinned, Unresolved
from assets.planner.plan import Step
from assets.registry import GRAPH
from assets.settings import Experiment
from ops.execution.settings import WORKER
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.settings import LabellerSpec
from pipeline.executors.executor import Event, Failure, LogMessage, PendingSteps, StepResult, is_published, ticket_of
from pipeline.executors.slurm import JobTracker, Task, TrackedJob, connect_to_slurm, require_accepted
from resources.cluster.launcher import LocalProcesses
from resources.cluster.outage import Outage, ServiceUnavailable
from resources.cluster.queue import ExternalRedis, Lease, NotStarted, PrivateRedis, Queue, RedisServer, Snapshot
from resources.cluster.slurm import QueueFull
from resources.errors import BadInput, CraftlineError, one_line
from resources.files import sha256_of_json
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.runtime.processes import this_process
from resources.runtime.progress import duration, say
from resources.store.checkpoints import Stopped

# From settings to an experiment's queue.


def open_queue(experiment: Experiment, home: Home, *, may_start: bool = True) -> Queue:
    """Connects at once, so that a wrong address is refused as bad input. The caller closes it."""
    execution, settings = experiment.execution, experiment.execution.queue
    host = settings.listen_on or (socket.gethostname() if execution.executor == "slurm" else "127.0.0.1")
    server: RedisServer = (
        ExternalRedis(settings.url) if settings.url else PrivateRedis(home.queue, host if may_start else None)
    )
    # One Redis can serve many people, whose tickets mean nothing in each other's homes.
    queue = Queue(server, f"{experiment.family}:{sha256_of_json(str(home.root))[:12]}", settings.lease_seconds)
    try:
        queue.connect()
    except NotStarted:
        pass
    except ServiceUnavailable as error:
        raise BadInput(error.message, file=error.file, field=error.field) from None
    return queue


# A labelling worker: load the model, then take jobs from the queue until there are none.


POLL_SECONDS = 0.5
RENEWALS_PER_LEASE = 4


@dataclass
class Worker:
    experiment: Experiment
    home: Home
    was_warned: Callable[[], bool]
    log: Path | None = None  # where its output is kept, to name in dead letters
    built: int = 0
    failed: int = 0

    def run(self) -> None:
        """Returns when it has been idle for long enough, or has been warned."""
        self.home.require_writable()
        settings = self.experiment.execution.queue
        with closing(open_queue(self.experiment, self.home, may_start=False)) as queue:
            self._try_model()
            say(f"Worker {this_process()} is ready.")
            outage = Outage(settings.outage_seconds)
            last_busy = time.monotonic()
            try:
                while not self.was_warned():
                    with outage.tolerated():
                        if lease := _take(queue):
                            self._work_on(lease, queue)
                            last_busy = time.monotonic()
                            continue
                        if time.monotonic() - last_busy >= settings.idle_seconds:
                            return
                    time.sleep(POLL_SECONDS)
            finally:
                with suppress(ServiceUnavailable):
                    queue.unregister(this_process())

    def _work_on(self, lease: Lease, queue: Queue) -> None:
        execution = self.experiment.execution
        if lease.deliveries > execution.queue.deliveries:
            died = {"message": f"Its worker died or fell silent, on try {lease.deliveries - 1}. Check their memory."}
            queue.dead_letter(lease, lease.last_error or died)
            return
        try:
            with _renewed(lease, queue, execution.queue.lease_seconds) as is_lost:
                failure = self._build(lease, queue, should_stop=lambda: self.was_warned() or is_lost())
                if failure and self.was_warned():  # the warning may have ended the model's own process
                    raise Stopped
                if failure:
                    self._try_model()  # a worker whose GPU has failed must not turn every job into a dead letter
        except BaseException as error:
            with suppress(ServiceUnavailable):
                queue.release(lease)
            if not isinstance(error, Stopped):
                raise
            say("Saved its progress, and left the job to another worker.")
            return
        if failure:
            self.failed += 1
            (queue.dead_letter if lease.deliveries == execution.queue.deliveries else queue.fail)(
                lease, failure.model_dump()
            )

    def _build(self, lease: Lease, queue: Queue, should_stop: Callable[[], bool]) -> Failure | None:
        try:
            if lease.ticket.partition("/")[0] not in (name for name, kind in GRAPH.items() if kind.is_queued):
                raise CraftlineError(f"{lease.ticket[:80]!r} is not a labelling job.")
            seconds = PendingSteps(self.home).build(lease.ticket, self.experiment.execution, should_stop)
        except Exception as error:  # noqa: BLE001 - whatever a job raises goes into its dead letter
            return Failure.logged(error, self.log)
        self.built += seconds is not None
        queue.finish(lease, seconds)
        return None

    def _try_model(self) -> None:
        spec, pinned = self._labeller
        labelling = load_labelling(spec, pinned.locations, self.experiment.execution)
        try:
            labelling.try_out(only_generating=spec.generates_apart)
        except CraftlineError:
            raise
        except Exception as error:
            raise CraftlineError(f"This worker's model fails on any prompt ({one_line(error)}).") from error

    @cached_property
    def _labeller(self) -> tuple[LabellerSpec, Pinned]:
        """As the first jobs will load it. The hub is asked last, since compute nodes often can't reach it."""
        pinned = Pinned(self.experiment, ModelResolver(self.home.models, online=False))
        try:
            spec = pinned.labeller
        except Unresolved:
            pinned = Pinned(self.experiment, ModelResolver(self.home.models, online=True))
            spec = pinned.labeller
        return spec.for_generating() if spec.generates_apart else spec.for_saving(), pinned


def _take(queue: Queue) -> Lease | None:
    try:
        return queue.take(this_process())
    except NotStarted:
        return None


@contextmanager
def _renewed(lease: Lease, queue: Queue, lease_seconds: float) -> Iterator[Callable[[], bool]]:
    """Yields a way to ask whether the job has gone to another worker."""
    is_done, is_lost = threading.Event(), threading.Event()

    def keep_renewing() -> None:
        while not is_lost.is_set() and not is_done.wait(lease_seconds / RENEWALS_PER_LEASE):
            with suppress(ServiceUnavailable):  # the work is still worth doing while Redis is away
                if not queue.renew(lease):
                    is_lost.set()

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield is_lost.is_set
    finally:
        is_done.set()
        renewer.join()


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
