"""Keeping the home's SQLite files to one machine at a time. Between machines, SQLite's own locks can't be trusted."""

import fcntl
import socket
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil
from filelock import FileLock

from resources.errors import BadInput
from resources.files import is_locked, list_folder
from resources.home.layout import Home

_LOCKS_STAY_LOCAL = {"nolock", "localflock", "local_lock=all", "local_lock=flock", "nobrl"}  # mount options


class WriterLease:
    """A locked file with this machine's name. It ends with `close`, with this object, or with its process."""

    def __init__(self, home: Home) -> None:
        folder, here = home.root / "writers", socket.gethostname()
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            path = folder / f"{uuid.uuid4().hex}@{here}"
            fcntl.flock(file := path.open("x"), fcntl.LOCK_EX)
            self.close = weakref.finalize(self, _release, path, file)
            for other in list_folder(folder, "*@*"):
                host = other.name.partition("@")[2]
                if other != path and _is_held(other, is_remote=host != here) and host != here:
                    self.close()
                    raise BadInput(
                        f"{host} is using the databases of {home.root}, which only one machine may write at a time. "
                        f"Run this on {host}, or stop Craftline there. Jobs and workers can run anywhere. "
                        f"If nothing runs there any more, delete {other}.",
                        file=other,
                        field="home",
                    )


def _release(path: Path, file: IO[str]) -> None:
    with suppress(OSError):
        path.unlink()
    file.close()


def _is_held(path: Path, is_remote: bool) -> bool:
    """One that a dead process left is removed."""
    if is_remote and _locks_stay_local(path):
        return True
    with suppress(FileNotFoundError), path.open() as file:
        if is_locked(file):
            return True
        path.unlink()
    return False


def _locks_stay_local(path: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    options = max(mounts, key=lambda mount: len(mount.mountpoint)).opts if mounts else ""
    return not _LOCKS_STAY_LOCAL.isdisjoint(options.split(","))
