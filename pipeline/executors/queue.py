"""Labelling steps can be built through a Redis queue, by workers that each load the model once.

`QueueExecutor` is the run's side, which keeps the queue filled and its workers going. `Worker` is the other side.

A *step* builds one partition of an asset, and a labelling step runs a model, the *labeller*, on one piece of the
dataset. The queue holds only steps' ids. The steps and their outputs are files in the *home*, a folder that all the
machines share. A worker holds a *lease* on its step, and if it stops renewing that, the step goes to another. Each try
is a *delivery*, and a step that fails its last is a *dead letter*. A *job* is a step on the queue, except that a
`TrackedJob` is a worker's own SLURM job or process.
"""

import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from assets.pinning import Pinned, UnresolvedModel
from assets.planner.plan import Step
from assets.registry import GRAPH
from assets.settings import Experiment
from ops.execution.settings import WORKER
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.settings import LabellerSpec
from pipeline.executors.executor import Event, Failure, LogMessage, PendingSteps, StepResult, is_published, step_id_of
from pipeline.executors.slurm import JobSpec, JobTracker, TrackedJob, connect_to_slurm, require_accepted
from resources.cluster.launcher import LocalProcesses
from resources.cluster.outage import Outage, ServiceUnavailable
from resources.cluster.queue import ExternalRedis, Lease, NotStarted, PrivateRedis, Queue, RedisServer, Snapshot
from resources.cluster.slurm import SubmitLimitReached
from resources.errors import BadInput, CraftlineError, one_line
from resources.files import sha256_of_json
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.runtime.capacity import Machine
from resources.runtime.processes import this_process
from resources.runtime.progress import format_duration, say
from resources.store.checkpoints import Stopped

_POLL_SECONDS = 0.5
_RENEWALS_PER_LEASE = 4
_RETRY_ADVICE = "It is a dead letter: mend the cause, then run `craftline queue EXPERIMENT --retry`."


def open_queue(experiment: Experiment, home: Home, *, may_start: bool = True) -> Queue:
    """Connect to the experiment's queue, which the caller must close. Raise `BadInput` if Redis can't be reached.

    Unless the settings give a URL, Redis is the home's private one, which is started only if `may_start`.
    """
    settings = experiment.execution.queue
    server: RedisServer
    if settings.url:
        server = ExternalRedis(settings.url)
    elif may_start:
        default_host = socket.gethostname() if experiment.execution.executor == "slurm" else "127.0.0.1"
        server = PrivateRedis(home.queue, settings.listen_on or default_host)
    else:
        server = PrivateRedis(home.queue, host=None)

    # One Redis can serve many people, whose step ids mean nothing in each other's homes.
    name = f"{experiment.family}:{sha256_of_json(str(home.root))[:12]}"
    queue = Queue(server, name, settings.lease_seconds)
    try:
        queue.connect()
    except NotStarted:
        pass  # a worker may come before the run that starts the server
    except ServiceUnavailable as error:
        raise BadInput(error.message, file=error.file, field=error.field) from None
    return queue


def _local_launcher(experiment: Experiment, home: Home) -> LocalProcesses:
    """Return a launcher that deals this machine's GPUs out among the queue's workers."""
    execution = experiment.execution
    shares = Machine.here().gpu_variables(execution.queue.workers, execution.gpus_for_a_model)
    return LocalProcesses(home.jobs, shares)


class QueueExecutor:
    """A `QueueExecutor` puts a run's steps on the queue, and keeps as many workers going as the settings ask.

    Each poll queues every unfinished step again, so nothing is lost if Redis comes back empty.

    Args:
        experiment: Its `execution.queue` says where Redis is. Workers are SLURM jobs if `execution.executor` is slurm,
            and otherwise processes on this machine.
        home: The workers must see it at the same path.
        dagster_run_id: The run that the artifacts' manifests will name.
    """

    is_local = False
    can_wait_for_inputs = False

    def __init__(self, experiment: Experiment, home: Home, dagster_run_id: str) -> None:
        self._experiment = experiment
        self._home = home
        self._dagster_run_id = dagster_run_id
        self._settings = experiment.execution.queue
        self._slurm_settings = experiment.execution.slurm

        self._slurm = connect_to_slurm(self._slurm_settings) if experiment.execution.executor == "slurm" else None
        self._tracker = JobTracker(self._slurm or _local_launcher(experiment, home), home, experiment)
        self.poll_seconds = self._slurm_settings.poll_seconds if self._slurm else _POLL_SECONDS
        self._slurm_outage = Outage(self._slurm_settings.outage_seconds)
        self._redis_outage = Outage(self._settings.outage_seconds)

        self._queue: Queue | None = None
        self._snapshot: Snapshot | None = None  # from the last poll, if Redis answered it
        self._unfinished: dict[str, Step] = {}  # by step id
        self._workers_lost = 0  # since a step last ended

    def check(self, assets: Collection[str]) -> None:
        """Connect to Redis. Raise `BadInput` if that fails, or if sbatch would refuse the workers."""
        if self._slurm and self._settings.workers:
            require_accepted(self._slurm, self._slurm_settings, self._home, [WORKER])
        if self._queue is None:
            self._queue = open_queue(self._experiment, self._home)

    def add(self, step: Step) -> None:
        """Write the step to the home, where a worker will read it. The next poll puts it on the queue."""
        PendingSteps(self._home).add(step, self._dagster_run_id)
        self._unfinished[step_id_of(step)] = step

    def poll(self, upcoming_assets: Collection[str]) -> list[Event]:
        """Report the steps that are built or dead, queue the others, and replace the workers that have gone."""
        events: list[Event] = [*self._take_published()]
        self._snapshot = None
        with self._redis_outage.tolerated():
            self._snapshot = self._refill_queue()
            events.extend(self._take_dead_letters(self._snapshot))
        if events:
            self._workers_lost = 0

        if self._settings.workers:
            # At the submit limit, the run makes do with fewer workers.
            with self._slurm_outage.tolerated(), self._tracker.refreshed(), suppress(SubmitLimitReached):
                events.extend(self._follow_workers())
                while self._lacks_a_worker():
                    [job] = self._tracker.launch(
                        JobSpec(kind=WORKER, experiment=self._experiment, owner=this_process())
                    )
                    events.append(LogMessage(f"sent    a worker as {job}"))
        return events

    def summary(self) -> str:
        """Give the queue's depth, its workers and the time left."""
        snapshot = self._snapshot
        if not self._unfinished or snapshot is None:
            return ""

        summary = f"queue: {snapshot.waiting} waiting, {snapshot.running} running, {len(snapshot.workers)} workers"
        if snapshot.seconds_left:
            summary += f", {format_duration(snapshot.seconds_left)} left"
        if not snapshot.workers and not self._settings.workers:
            summary += "; start some with `craftline worker`"
        return summary

    def close(self) -> None:
        """Cancel the workers that this run started or whose run has died, and take its steps off the queue."""
        self._tracker.cancel_submitted_and_orphaned()
        if self._queue:
            with suppress(ServiceUnavailable):
                self._queue.withdraw(list(self._unfinished))
            self._queue.close()
            self._queue = None

    def _take_published(self) -> Iterator[StepResult]:
        for step_id, step in list(self._unfinished.items()):
            if is_published(step, self._home.store):
                del self._unfinished[step_id]
                yield StepResult(step, built_by={"queue_ticket": step_id})

    def _refill_queue(self) -> Snapshot:
        assert self._queue
        self._queue.add(list(self._unfinished))
        return self._queue.snapshot()

    def _take_dead_letters(self, snapshot: Snapshot) -> Iterator[StepResult]:
        for step_id in self._unfinished.keys() & snapshot.dead:
            error = Failure.from_json(snapshot.dead[step_id]).as_error(_RETRY_ADVICE)
            yield StepResult(self._unfinished.pop(step_id), error=error)

    def _follow_workers(self) -> list[Event]:
        """Pass on the output of the experiment's workers, whoever started them, and count those that were lost."""
        for job in self._tracker.live_of_experiment(WORKER):
            job.is_followed = True

        events: list[Event] = []
        for job in self._tracker.followed():
            output = job.read_new_output()
            if output:
                events.append(LogMessage(f"worker, {job}:\n{output}", is_job_output=True))
            if not job.state.is_live:
                self._tracker.forget(job)
                events.extend(self._count_loss(job))
        return events

    def _count_loss(self, job: TrackedJob) -> list[Event]:
        """Count an ended worker as lost, unless it finished its work. Raise once too many are lost in a row.

        Each worker may be replaced as often as a job may be resubmitted. One that reports an error uses up all of that.
        """
        outcome = job.folder.read_outcome()
        attempts_per_worker = self._slurm_settings.resubmissions + 1
        if WORKER in outcome.failures:
            failure = outcome.failures[WORKER]
            self._workers_lost += attempts_per_worker
        elif outcome.ending == "finished":
            return []
        else:
            failure = Failure(message=f"{job.describe_ending()}.", log=str(job.folder.log))
            self._workers_lost += 1

        if self._workers_lost >= self._settings.workers * attempts_per_worker:
            raise failure.model_copy(update={"message": f"No worker gets anything done: {failure.message}"}).as_error()
        return [LogMessage(f"lost    a worker: {failure.message}")]

    def _lacks_a_worker(self) -> bool:
        snapshot = self._snapshot
        if snapshot is None or not snapshot.waiting or not self._unfinished:
            return False

        wanted = min(self._settings.workers, snapshot.waiting + snapshot.running)
        if self._slurm:
            wanted = min(wanted, self._slurm_settings.max_jobs)
        return len(self._tracker.live_of_experiment(WORKER)) < wanted


@dataclass
class Worker:
    """A `Worker` loads the experiment's model, and then builds steps from the queue until there are none."""

    experiment: Experiment
    home: Home
    was_warned: Callable[[], bool]  # of pre-emption, a time limit or a request to stop
    log: Path | None = None  # where its output is kept, to name in dead letters
    built: int = 0
    failed: int = 0

    def run(self) -> None:
        """Work until the queue has been empty for `idle_seconds`, or a warning comes."""
        self.home.require_writable()
        with closing(open_queue(self.experiment, self.home, may_start=False)) as queue:
            self._try_model()
            say(f"Worker {this_process()} is ready.")
            try:
                self._work_until_idle(queue)
            finally:
                with suppress(ServiceUnavailable):
                    queue.unregister(this_process())

    def _work_until_idle(self, queue: Queue) -> None:
        settings = self.experiment.execution.queue
        outage = Outage(settings.outage_seconds)
        last_busy = time.monotonic()
        while not self.was_warned():
            with outage.tolerated():
                lease = _take_job(queue)
                if lease:
                    self._work_on(lease, queue)
                    last_busy = time.monotonic()
                    continue
                if time.monotonic() - last_busy >= settings.idle_seconds:
                    return
            time.sleep(_POLL_SECONDS)

    def _work_on(self, lease: Lease, queue: Queue) -> None:
        """Build a leased step. If that fails, give it back or, on its last delivery, make it a dead letter."""
        most_deliveries = self.experiment.execution.queue.deliveries
        if lease.deliveries > most_deliveries:  # so the worker that had its last delivery never answered
            message = f"Its worker died or fell silent, on try {lease.deliveries - 1}. Check their memory."
            queue.dead_letter(lease, lease.last_error or {"message": message})
            return

        try:
            failure = self._build_while_renewing(lease, queue)
        except BaseException as error:  # the job is not at fault
            with suppress(ServiceUnavailable):
                queue.release(lease)
            if not isinstance(error, Stopped):
                raise
            say("Saved its progress, and left the job to another worker.")
            return

        if failure is None:
            return
        self.failed += 1
        if lease.deliveries == most_deliveries:
            queue.dead_letter(lease, failure.model_dump())
        else:
            queue.fail(lease, failure.model_dump())

    def _build_while_renewing(self, lease: Lease, queue: Queue) -> Failure | None:
        """Build a leased step, and return its failure if it is to blame. Raise if this worker is."""
        with _renewing(lease, queue, self.experiment.execution.queue.lease_seconds) as is_lease_lost:
            failure = self._build(lease, queue, should_stop=lambda: self.was_warned() or is_lease_lost())
            if failure:
                if self.was_warned():  # the warning may have ended the model's own process
                    raise Stopped
                self._try_model()  # a worker whose GPU has failed must not turn every job into a dead letter
        return failure

    def _build(self, lease: Lease, queue: Queue, should_stop: Callable[[], bool]) -> Failure | None:
        """Build a leased step and take its job off the queue, or return how it failed."""
        asset = lease.step_id.partition("/")[0]
        try:
            if asset not in GRAPH or not GRAPH[asset].is_queued:
                raise CraftlineError(f"{lease.step_id[:80]!r} is not a labelling job.")
            seconds = PendingSteps(self.home).build(lease.step_id, self.experiment.execution, should_stop)
        except Exception as error:  # noqa: BLE001 - whatever a job raises goes into its dead letter
            return Failure.logged(error, self.log)

        if seconds is not None:
            self.built += 1
        queue.finish(lease, seconds)
        return None

    def _try_model(self) -> None:
        """Load the model if it is not loaded, and raise if it can't label a prompt."""
        spec, pinned = self._labeller
        labelling = load_labelling(spec, pinned.locations, self.experiment.execution)
        try:
            labelling.try_out(only_generating=spec.generates_separately)
        except CraftlineError:
            raise
        except Exception as error:
            raise CraftlineError(f"This worker's model fails on any prompt ({one_line(error)}).") from error

    @cached_property
    def _labeller(self) -> tuple[LabellerSpec, Pinned]:
        """The labeller is pinned as the first jobs will load it, so that they find it in memory."""
        # The hub is asked last, since compute nodes often can't reach it.
        pinned = Pinned(self.experiment, ModelResolver(self.home.models, online=False))
        try:
            spec = pinned.labeller
        except UnresolvedModel:
            pinned = Pinned(self.experiment, ModelResolver(self.home.models, online=True))
            spec = pinned.labeller

        first_jobs_spec = spec.for_generating() if spec.generates_separately else spec.for_saving()
        return first_jobs_spec, pinned


def _take_job(queue: Queue) -> Lease | None:
    try:
        return queue.take(this_process())
    except NotStarted:
        return None


@contextmanager
def _renewing(lease: Lease, queue: Queue, lease_seconds: float) -> Iterator[Callable[[], bool]]:
    """Renew a lease from a thread during the block. Yield a way to ask whether the job has gone to another worker."""
    is_done = threading.Event()
    is_lost = threading.Event()

    def keep_renewing() -> None:
        while not is_lost.is_set() and not is_done.wait(lease_seconds / _RENEWALS_PER_LEASE):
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
