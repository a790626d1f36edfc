"""A process is named here, so that others can tell whether it has died, and is set up to hear that it must stop."""

import atexit
import functools
import gc
import os
import signal
import socket
from collections.abc import Callable

import psutil

_ALLOCATIONS_BETWEEN_COLLECTIONS = 10_000


def this_process() -> str:
    """Return this process's name, `pid@host`. Files carry it, so that `has_died` can tell if they are abandoned."""
    return f"{os.getpid()}@{socket.gethostname()}"


def has_died(process: str) -> bool:
    """Say whether the process `pid@host` is known to have died. On another host there is no way to know."""
    pid, _, host = process.partition("@")
    if host != socket.gethostname() or not pid.isdigit():
        return False
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@functools.cache
def collect_garbage_less_often() -> None:
    """Make Python collect garbage less often. It takes seconds while torch, JAX and Dagster load, and again at exit."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # so that the last collection has nothing to search


@functools.cache
def freeze_imports() -> None:
    """Spare later collections of garbage the search through all that is loaded by now. Only the first call counts.

    What is frozen is never collected, so call this before a model is loaded. A user's own process is left alone.
    """
    if gc.get_threshold()[0] == _ALLOCATIONS_BETWEEN_COLLECTIONS:
        gc.freeze()


def catch_stop_signals() -> Callable[[], bool]:
    """Keep SIGTERM and SIGUSR1 from ending this process, and return a function that says whether either has come."""
    received_signals: list[int] = []

    def note_signal(number: int, _frame: object) -> None:
        received_signals.append(number)

    def was_signalled() -> bool:
        return bool(received_signals) or signal.SIGUSR1 in signal.sigpending()  # it stays pending while blocked

    signal.signal(signal.SIGTERM, note_signal)
    signal.signal(signal.SIGUSR1, note_signal)
    # SLURM signals every process of a job, and one such as vLLM's engine would die of it. They inherit this mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    return was_signalled
