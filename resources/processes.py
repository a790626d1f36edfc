"""Names for processes, so that what a dead one left behind can be told from work in progress."""

import os
import socket

import psutil


def this_process() -> str:
    return f"{os.getpid()}@{socket.gethostname()}"


def has_died(process: str) -> bool:
    """False for a process on another host, since there is no way to know."""
    pid, _, host = process.partition("@")
    return host == socket.gethostname() and pid.isdigit() and not psutil.pid_exists(int(pid))
