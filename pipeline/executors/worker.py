"""A labelling worker: load the model, then take jobs from the queue until there are none."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from assets.pinning import Pinned, Unresolved
from assets.registry import GRAPH
from assets.settings import Experiment
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.settings import LabellerSpec
from pipeline.executors.failures import Failure
from pipeline.executors.pending_steps import PendingSteps
from pipeline.executors.queueing import open_queue
from resources.cluster.outage import Outage, ServiceUnavailable
from resources.cluster.queue import Lease, NotStarted, Queue
from resources.errors import CraftlineError, one_line
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.runtime.processes import this_process
from resources.runtime.progress import say
from resources.store.checkpoints import Stopped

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
