"""One long-lived process of the pool. It keeps its compiled code and its model from one task to the next."""

import functools
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import loky

from resources.runtime.guardian import guard
from resources.runtime.processes import listen_for_warnings, spare_the_collector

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
