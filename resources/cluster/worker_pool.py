"""Worker processes, and the tasks that wait for them. Several runs can share them, from other processes too."""

import functools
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
from resources.runtime.capacity import Environment
from resources.runtime.guardian import guard
from resources.runtime.processes import has_died, listen_for_warnings, spare_the_collector
from resources.runtime.progress import say

# One long-lived process of the pool. It keeps its compiled code and its model from one task to the next.


Work = Callable[[Callable[[], bool]], Any]
"""It is given a way to ask whether it should save its progress and stop."""

SECONDS_TO_SAVE = 5
# loky would take a loaded model for a leak, and replace the process.
_NO_LEAK_LIMIT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}

_should_stop = functools.cache(listen_for_warnings)


class WorkerProcess:
    """Unlike the standard library's, loky's processes don't run the user's script again, so that needs no guard."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self._executor = loky.ProcessPoolExecutor(
            1, initializer=_settle_in, initargs=(os.getpid(), SECONDS_TO_SAVE), env={**environment, **_NO_LEAK_LIMIT}
        )
        self._pid: Future[int] = self._executor.submit(os.getpid)
        self.future: Future[Any] = self._pid

    def start(self, work: Work) -> None:
        try:
            self.future = self._executor.submit(_call, work)
        except loky.BrokenProcessPool as death:  # while it was idle
            self.future = Future()
            self.future.set_exception(death)

    def warn(self) -> None:
        """Asks its task to save its progress and stop. It is of no more use afterwards."""
        if self._pid.done() and not self.future.done():
            with suppress(ProcessLookupError, loky.BrokenProcessPool):
                os.kill(self._pid.result(), signal.SIGTERM)

    def kill(self) -> None:
        self._executor.shutdown(kill_workers=True)


def _call(work: Work) -> Any:
    return work(_should_stop())


def _settle_in(parent: int, seconds_to_save: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then warns
    _should_stop()
    spare_the_collector()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the command's stdout is for its result alone
    multiprocessing.set_start_method("spawn", force=True)  # for a model's own processes, which don't know loky
    with suppress(OSError):  # when memory is full, Linux should end a worker, whose task can be run again
        Path("/proc/self/oom_score_adj").write_text("500")
    guard(os.getpid(), parent, seconds_to_save)


POOL_VARIABLE = "CRAFTLINE_POOL"
"""The socket of `craftline ui`'s workers, which all its runs share."""
ATTEMPTS = 3
IDLE_SECONDS = 300  # after which workers end, and give back their memory and GPUs
_KEY = b"craftline"  # the socket's folder is what keeps others out


class Owner(NamedTuple):
    """Who wants a task done."""

    name: str
    process: str


class Finished(NamedTuple):
    key: str
    is_own: bool  # false for all but the first who asked
    value: Any = None
    problem: str | None = None  # why there is no value


@dataclass(eq=False)
class _Task:
    key: str
    name: str
    work: Work
    priority: tuple[float, ...]
    owners: list[Owner]
    deaths: int = 0


class WorkerPool:
    def __init__(self) -> None:
        self._lock, self._changed, self._is_closed = threading.RLock(), threading.Event(), False
        self._environments: Sequence[Environment] = ()
        self._size = 0  # fewer than there are environments, once memory has run out
        self._workers: dict[int, WorkerProcess] = {}
        self._waiting: dict[str, _Task] = {}
        self._running: dict[int, _Task] = {}
        self._leaving: dict[WorkerProcess, float] = {}  # with when each must have saved its progress
        self._finished: dict[Owner, list[Finished]] = defaultdict(list)
        self._last_busy = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="worker pool", daemon=True)
        self._thread.start()

    def resize(self, environments: Sequence[Environment]) -> None:
        """From now on there is a worker for each, unless work is under way: that keeps the workers that it has."""
        with self._lock:
            if not self._running and not self._waiting:
                self._environments, self._size = environments, len(environments)

    def submit(self, owner: Owner, key: str, name: str, work: Work, priority: tuple[float, ...]) -> None:
        """The lowest priority goes first. Work whose key is here already is done once, for all who asked."""
        with self._lock:
            if task := self._waiting.get(key) or next((t for t in self._running.values() if t.key == key), None):
                task.owners.append(owner)
            else:
                self._waiting[key] = _Task(key, name, work, priority, [owner])
        self._changed.set()

    def collect(self, owner: Owner) -> list[Finished]:
        with self._lock:
            return self._finished.pop(owner, [])

    def withdraw(self, owner: Owner) -> None:
        """Tasks that nobody else wants are dropped, or stopped with their progress saved."""
        with self._lock:
            self._finished.pop(owner, None)
            for task in (*self._waiting.values(), *self._running.values()):
                task.owners = [other for other in task.owners if other != owner]
            self._waiting = {key: task for key, task in self._waiting.items() if task.owners}
            for slot in [slot for slot, task in self._running.items() if not task.owners]:
                self._dismiss(slot)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for slot in list(self._workers):
                self._dismiss(slot)
        self._changed.set()
        self._thread.join()
        try:
            futures.wait([worker.future for worker in self._leaving], SECONDS_TO_SAVE)
        finally:
            for worker in self._leaving:
                worker.kill()

    def _run(self) -> None:
        while True:
            self._changed.wait(0.5)
            self._changed.clear()
            with self._lock:
                if self._is_closed:
                    return
                for slot in [slot for slot in self._running if self._workers[slot].future.done()]:
                    self._finish(slot)
                self._tidy()
                self._assign()

    def _finish(self, slot: int) -> None:
        task, future = self._running.pop(slot), self._workers[slot].future
        if (error := future.exception()) is None:
            self._tell(task, value=future.result())
            return
        self._dismiss(slot)
        task.deaths += 1
        if isinstance(error, Exception) and not isinstance(error, loky.BrokenProcessPool):
            self._tell(task, problem=f"{one_line(error)}.")
        elif task.deaths == ATTEMPTS:
            advice = "Its progress is kept. Check the machine's memory, or lower execution.workers."
            self._tell(task, problem=f"Its worker was killed {ATTEMPTS} times. {advice}")
        else:
            self._size = -(-self._size // 2)  # the usual cause is a lack of memory
            self._waiting.setdefault(task.key, task)
            say(f"again   {task.name}: its worker was killed. Going on with {self._size} at a time.")

    def _tell(self, task: _Task, **outcome: Any) -> None:
        for owner in task.owners:
            self._finished[owner].append(Finished(task.key, owner == task.owners[0], **outcome))

    def _tidy(self) -> None:
        for owner in {owner for task in self._running.values() for owner in task.owners}:
            if has_died(owner.process):
                self.withdraw(owner)
        now = time.monotonic()
        self._last_busy = now if self._running else self._last_busy
        for slot in self._workers.keys() - self._running.keys():
            is_wanted = slot < self._size and self._workers[slot].environment == self._environments[slot]
            if not is_wanted or now - self._last_busy > IDLE_SECONDS:
                self._dismiss(slot)
        for worker in [worker for worker, by in self._leaving.items() if worker.future.done() or now > by]:
            del self._leaving[worker]
            worker.kill()

    def _assign(self) -> None:
        for slot in range(self._size):
            if self._waiting and slot not in self._running and len(self._running) < self._size:
                task = self._waiting.pop(min(self._waiting.values(), key=lambda task: task.priority).key)
                try:
                    self._start(slot, task)
                except Exception as error:  # noqa: BLE001 - or this thread would end, and every run wait for ever
                    self._tell(task, problem=f"No worker could be started ({one_line(error)}). Try --workers 1.")
                    self._changed.set()

    def _start(self, slot: int, task: _Task) -> None:
        if slot not in self._workers:
            self._workers[slot] = WorkerProcess(self._environments[slot])
        self._workers[slot].start(task.work)
        self._workers[slot].future.add_done_callback(lambda _: self._changed.set())
        self._running[slot] = task

    def _dismiss(self, slot: int) -> None:
        self._running.pop(slot, None)
        self._leaving[worker := self._workers.pop(slot)] = time.monotonic() + SECONDS_TO_SAVE
        worker.warn()


def share(pool: WorkerPool) -> str:
    """For as long as this process lives. Returns the socket, in a folder that only the user can enter."""

    class Server(BaseManager):
        pass

    Server.register("pool", lambda: pool, exposed=("resize", "submit", "collect", "withdraw"))
    usual = tempfile.tempdir
    tempfile.tempdir = short_temporary_folder()  # multiprocessing makes the folder there, and removes it at exit
    try:
        server = Server(authkey=_KEY).get_server()
    finally:
        tempfile.tempdir = usual
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return str(server.address)


def shared_pool(socket: str) -> WorkerPool:
    """A stand-in for another process's pool, with all its methods but `close`."""

    class Client(BaseManager):
        pool: Any

    Client.register("pool")
    (client := Client(socket, _KEY)).connect()
    return client.pool()
