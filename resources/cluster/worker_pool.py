"""A pool of long-lived worker processes does tasks on this machine, the most urgent first.

Several runs can share one pool, even from other processes. A worker keeps its compiled code and its model from one
task to the next. To *warn* a worker is to send it SIGTERM, which asks its task to save its progress and stop.
"""

import functools
import itertools
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any, NamedTuple

import loky

from resources.errors import one_line
from resources.runtime.addresses import short_temporary_folder
from resources.runtime.capacity import WorkerVariables
from resources.runtime.guardian import guard
from resources.runtime.processes import catch_stop_signals, collect_garbage_less_often, has_died
from resources.runtime.progress import say

POOL_VARIABLE = "CRAFTLINE_POOL"
"""The environment variable with the socket of `craftline ui`'s pool, which all its runs share."""
ATTEMPTS = 3
"""A task fails once this many workers have died of it."""
SECONDS_TO_SAVE = 5
"""A worker that is told to stop has this long to save its progress, before it is killed."""

_IDLE_SECONDS = 300  # after which workers end, and give back their memory and GPUs
_NO_LIMIT = sys.maxsize
_AUTHKEY = b"craftline"  # no secret: the socket's folder is what keeps others out
_NO_LEAK_LIMIT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}  # loky would take a loaded model for a leak, and end the worker

Work = Callable[[Callable[[], bool]], Any]
"""What a worker calls to do a task. Its argument says, when called, whether to save its progress and stop."""


class Requester(NamedTuple):
    """A `Requester` submits tasks to the pool and collects their results. If its process dies, they are withdrawn."""

    name: str
    process: str  # as `pid@host`


class TaskResult(NamedTuple):
    """A `TaskResult` is what a task returned, or why it returned nothing."""

    key: str
    is_first_requester: bool  # false if the task was submitted by another requester before this one
    value: Any = None
    problem: str | None = None


@dataclass(eq=False)
class _PoolTask:
    key: str
    name: str  # for messages
    work: Work
    priority: tuple[float, ...]
    environments: Sequence[WorkerVariables]
    requesters: list[Requester]
    workers_lost: int = 0


class WorkerProcess:
    """A `WorkerProcess` is one process of the pool, with its own environment variables.

    It is loky's. Unlike the standard library's, those don't run the user's script again, so that needs no main guard.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self._executor = loky.ProcessPoolExecutor(
            max_workers=1,
            initializer=_set_up_worker,
            initargs=(os.getpid(), SECONDS_TO_SAVE),
            env={**environment, **_NO_LEAK_LIMIT},
        )
        self._pid: Future[int] = self._executor.submit(os.getpid)
        self.future: Future[Any] = self._pid  # of its latest task

    def start(self, work: Work) -> None:
        """Have the process call `work`. Its result, or the process's death, comes in `future`."""
        try:
            self.future = self._executor.submit(_do_work, work)
        except loky.BrokenProcessPool as death:  # it died while it was idle
            self.future = Future()
            self.future.set_exception(death)

    def warn(self) -> None:
        """Ask the process's task to save its progress and stop. The process can take no other task afterwards."""
        if self._pid.done() and not self.future.done():
            with suppress(ProcessLookupError, loky.BrokenProcessPool):
                os.kill(self._pid.result(), signal.SIGTERM)

    def kill(self) -> None:
        """End the process at once."""
        self._executor.shutdown(kill_workers=True)


_listen_for_warnings_once = functools.cache(catch_stop_signals)


def _set_up_worker(parent_pid: int, seconds_to_save: float) -> None:
    """Prepare a worker's process, from inside it, before its first task."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then warns
    _listen_for_warnings_once()
    collect_garbage_less_often()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the command's stdout is for its result alone
    multiprocessing.set_start_method("spawn", force=True)  # for a model's own processes, which don't know loky
    with suppress(OSError):  # when memory is full, Linux should end a worker, whose task can be run again
        Path("/proc/self/oom_score_adj").write_text("500")
    guard(os.getpid(), parent_pid, seconds_to_save)  # which ends this worker if its parent dies


def _do_work(work: Work) -> Any:
    should_stop = _listen_for_warnings_once()
    return work(should_stop)


class WorkerPool:
    """A `WorkerPool` hands waiting tasks to idle workers from a thread of its own, and starts workers as needed.

    Each task comes with the environment variables of the workers that its run should have, and a worker's number is
    its place in that list. So a run that shares a pool still gets its own threads, GPUs and number of workers.
    """

    def __init__(self) -> None:
        self._most_workers = _NO_LIMIT  # until memory runs out
        self._workers: dict[int, WorkerProcess] = {}  # by number
        self._kill_deadlines: dict[WorkerProcess, float] = {}  # of dismissed workers, which are saving their progress
        self._last_busy = time.monotonic()

        self._waiting: dict[str, _PoolTask] = {}  # by key
        self._running: dict[int, _PoolTask] = {}  # by the number of its worker
        self._results: dict[Requester, list[TaskResult]] = defaultdict(list)

        self._lock = threading.RLock()
        self._changed = threading.Event()  # wakes the thread
        self._is_closed = False
        self._thread = threading.Thread(target=self._supervise, name="worker pool", daemon=True)
        self._thread.start()

    def submit(
        self,
        requester: Requester,
        key: str,
        name: str,
        work: Work,
        priority: tuple[float, ...],
        environments: Sequence[WorkerVariables],
    ) -> None:
        """Add a task. The lowest priority goes first, and tasks with one key are done once for all who asked."""
        with self._lock:
            task = self._unfinished_task(key)
            if task:
                task.requesters.append(requester)
            else:
                self._waiting[key] = _PoolTask(key, name, work, priority, environments, [requester])
        self._changed.set()

    def collect(self, requester: Requester) -> list[TaskResult]:
        """Return the results of the requester's tasks that have ended since it last asked."""
        with self._lock:
            return self._results.pop(requester, [])

    def withdraw(self, requester: Requester) -> None:
        """Forget a requester. Its tasks that nobody else wants are dropped, or stopped with their progress saved."""
        with self._lock:
            self._results.pop(requester, None)
            for task in (*self._waiting.values(), *self._running.values()):
                task.requesters = [other for other in task.requesters if other != requester]

            self._waiting = {key: task for key, task in self._waiting.items() if task.requesters}
            for number, task in list(self._running.items()):
                if not task.requesters:
                    self._dismiss(number)
            if not self._running and not self._waiting:  # the next run may need less memory
                self._most_workers = _NO_LIMIT

    def close(self) -> None:
        """Give every worker `SECONDS_TO_SAVE` to save its progress, and then kill it."""
        with self._lock:
            self._is_closed = True
            for number in list(self._workers):
                self._dismiss(number)
        self._changed.set()
        self._thread.join()

        try:
            futures.wait([worker.future for worker in self._kill_deadlines], SECONDS_TO_SAVE)
        finally:
            for worker in self._kill_deadlines:
                worker.kill()

    def _unfinished_task(self, key: str) -> _PoolTask | None:
        for task in self._running.values():
            if task.key == key:
                return task
        return self._waiting.get(key)

    def _supervise(self) -> None:
        """Keep the pool going until it is closed. This is what its thread runs."""
        while True:
            self._changed.wait(0.5)
            self._changed.clear()
            with self._lock:
                if self._is_closed:
                    return
                for number in list(self._running):
                    if self._workers[number].future.done():
                        self._finish_task(number)
                self._withdraw_dead_requesters()
                self._dismiss_unneeded_workers()
                self._kill_dismissed_workers()
                self._start_waiting_tasks()

    def _finish_task(self, number: int) -> None:
        """Deliver the result of a worker's task, or queue the task again if the worker was killed."""
        task = self._running.pop(number)
        future = self._workers[number].future
        error = future.exception()
        if error is None:
            self._deliver(task, value=future.result())
            return

        self._dismiss(number)
        task.workers_lost += 1
        if isinstance(error, Exception) and not isinstance(error, loky.BrokenProcessPool):
            self._deliver(task, problem=f"{one_line(error)}.")
        elif task.workers_lost == ATTEMPTS:
            advice = "Its progress is kept. Check the machine's memory, or lower execution.workers."
            self._deliver(task, problem=f"Its worker was killed {ATTEMPTS} times. {advice}")
        else:
            self._most_workers = math.ceil(self._workers_for(task) / 2)  # the usual cause is a lack of memory
            self._waiting.setdefault(task.key, task)
            say(f"again   {task.name}: its worker was killed. Going on with {self._most_workers} at a time.")

    def _deliver(self, task: _PoolTask, value: Any = None, problem: str | None = None) -> None:
        for requester in task.requesters:
            is_first = requester == task.requesters[0]
            self._results[requester].append(TaskResult(task.key, is_first, value, problem))

    def _withdraw_dead_requesters(self) -> None:
        requesters = {requester for task in self._running.values() for requester in task.requesters}
        for requester in requesters:
            if has_died(requester.process):
                self.withdraw(requester)

    def _dismiss_unneeded_workers(self) -> None:
        """Dismiss idle workers that no longer fit the pool, and all of them once it has long had nothing to do."""
        if self._running:
            self._last_busy = time.monotonic()
        is_pool_idle = time.monotonic() - self._last_busy > _IDLE_SECONDS

        tasks = [*self._running.values(), *self._waiting.values()]
        workers_wanted = max(map(self._workers_for, tasks), default=self._most_workers)
        for number in self._workers.keys() - self._running.keys():
            if is_pool_idle or number >= workers_wanted:
                self._dismiss(number)

    def _kill_dismissed_workers(self) -> None:
        """Kill the dismissed workers that have saved their progress, or have run out of time for it."""
        for worker, deadline in list(self._kill_deadlines.items()):
            if worker.future.done() or time.monotonic() > deadline:
                del self._kill_deadlines[worker]
                worker.kill()

    def _start_waiting_tasks(self) -> None:
        for number in itertools.count():
            candidates = [task for task in self._waiting.values() if number < self._workers_for(task)]
            if not candidates or len(self._running) >= self._most_workers:
                return
            if number in self._running:
                continue

            task = min(candidates, key=lambda task: task.priority)
            del self._waiting[task.key]
            try:
                self._start_task(task, number)
            except Exception as error:  # noqa: BLE001 - or this thread would end, and every run wait for ever
                self._deliver(task, problem=f"No worker could be started ({one_line(error)}). Try --workers 1.")
                self._changed.set()

    def _workers_for(self, task: _PoolTask) -> int:
        """Return how many of the workers may take this task, counting from the first."""
        return min(len(task.environments), self._most_workers)

    def _start_task(self, task: _PoolTask, number: int) -> None:
        environment = task.environments[number]
        if number in self._workers and self._workers[number].environment != environment:
            self._dismiss(number)
        if number not in self._workers:
            self._workers[number] = WorkerProcess(environment)
        worker = self._workers[number]
        worker.start(task.work)
        worker.future.add_done_callback(lambda _: self._changed.set())
        self._running[number] = task

    def _dismiss(self, number: int) -> None:
        """Take a worker out of the pool, and warn it. It is killed later."""
        self._running.pop(number, None)
        worker = self._workers.pop(number)
        self._kill_deadlines[worker] = time.monotonic() + SECONDS_TO_SAVE
        worker.warn()


def serve_pool(pool: WorkerPool) -> str:
    """Let other processes use the pool for as long as this one lives.

    Return the socket's path, which is in a folder that only the user can enter.
    """

    class Server(BaseManager):
        pass

    Server.register("pool", lambda: pool, exposed=("submit", "collect", "withdraw"))
    usual_folder = tempfile.tempdir
    tempfile.tempdir = short_temporary_folder()  # multiprocessing makes the folder there, and removes it at exit
    try:
        server = Server(authkey=_AUTHKEY).get_server()
    finally:
        tempfile.tempdir = usual_folder

    threading.Thread(target=server.serve_forever, daemon=True).start()
    return str(server.address)


def connect_to_pool(socket: str) -> WorkerPool:
    """Return a proxy for the pool that another process serves at `socket`. It has every method but `close`."""

    class Client(BaseManager):
        pool: Any

    Client.register("pool")
    client = Client(socket, _AUTHKEY)
    client.connect()
    return client.pool()
