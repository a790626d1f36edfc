"""Whether a process has died, so that its leavings can be told from work in progress, or is about to."""

import atexit
import functools
import gc
import os
import signal
import socket
from collections.abc import Callable

import psutil


def this_process() -> str:
    return f"{os.getpid()}@{socket.gethostname()}"


def has_died(process: str) -> bool:
    """False for a process on another host, since there is no way to know."""
    pid, _, host = process.partition("@")
    if host != socket.gethostname() or not pid.isdigit():
        return False
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@functools.cache
def spare_the_collector() -> None:
    """Searches for garbage take seconds while torch, JAX and Dagster load, and again at exit. So make fewer."""
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)


def listen_for_warnings() -> Callable[[], bool]:
    """From now on, SIGTERM and SIGUSR1 don't end this process. Returns a way to ask whether either has come."""
    received: list[int] = []
    for warning in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(warning, lambda number, _: received.append(number))
    # SLURM signals every process of a job, and one such as vLLM's engine would die of it. They inherit this mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    return lambda: bool(received) or signal.SIGUSR1 in signal.sigpending()
