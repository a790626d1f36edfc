"""A guardian ends a child process once its parent has died.

A thread in the child can't do that, since native code that hangs may hold the GIL. So a small process watches from
outside: `python guardian.py CHILD PARENT SECONDS`. It imports nothing of Craftline, and ends when the child does.
"""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

_POLL_SECONDS = 0.25
_NO_PARENT = -1  # no process has this parent, so the guardian acts at once


def guard(child: int, parent: int, seconds_to_stop: float = 0) -> None:
    """Have the process `child` sent SIGTERM once the process `parent` has died.

    After `seconds_to_stop` more, it is killed, with what it has started.
    """
    guardian = subprocess.Popen(
        [sys.executable, "-P", __file__, str(child), str(parent), str(seconds_to_stop)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # a signal to the parent's whole group must not end it too
    )
    threading.Thread(target=guardian.wait, daemon=True).start()  # so that it leaves no zombie


def stop(process: int, seconds_to_stop: float) -> None:
    """Send a process SIGTERM, and after `seconds_to_stop` kill it and what it has started.

    A guardian does the work, so this returns at once, and the caller may exit.
    """
    guard(process, _NO_PARENT, seconds_to_stop)


def run_guarded(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Run a command that must not outlive this process, and capture its output."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            guard(process.pid, os.getpid())
            output, errors = process.communicate()
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


@contextmanager
def guarding_new_children(seconds_to_stop: float) -> Iterator[None]:
    """Guard the processes that a library starts within the block."""
    earlier_children = set(psutil.Process().children())
    yield
    for child in set(psutil.Process().children()) - earlier_children:
        guard(child.pid, os.getpid(), seconds_to_stop)


def _end_when_orphaned(child: psutil.Process, parent: int, seconds_to_stop: float) -> None:
    while _is_alive(child) and child.ppid() == parent:
        time.sleep(_POLL_SECONDS)

    # The child's own children can't be found once it has gone, so they are listed first.
    family = _family_of(child)
    child.terminate()
    deadline = time.monotonic() + seconds_to_stop
    while _is_alive(child) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)

    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        family |= _family_of(child)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _family_of(child: psutil.Process) -> set[psutil.Process]:
    """Return a process and those of its descendants that are in its session.

    Jobs, the private Redis and guardians are meant to go on, and so have sessions of their own.
    """
    session = os.getsid(child.pid)
    family = {child}
    for process in child.children(recursive=True):
        with suppress(ProcessLookupError):
            if os.getsid(process.pid) == session:
                family.add(process)
    return family


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        _end_when_orphaned(
            child=psutil.Process(int(sys.argv[1])), parent=int(sys.argv[2]), seconds_to_stop=float(sys.argv[3])
        )
