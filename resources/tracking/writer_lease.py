"""A lease keeps the home's SQLite files to one machine at a time, since SQLite's locks can't be trusted across two.

The *home* is the folder that holds Craftline's results, with Dagster's and MLflow's databases. On a cluster, many
machines see it.
"""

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

# On a file system that is mounted with one of these options, one machine doesn't see another's locks.
_LOCAL_LOCK_OPTIONS = {"nolock", "localflock", "local_lock=all", "local_lock=flock", "nobrl"}


class WriterLease:
    """A `WriterLease` is a locked file with this machine's name. Taking one fails while another machine has one.

    Any number of one machine's processes may hold leases. A lease ends with `close`, with this object, or with its
    process.
    """

    def __init__(self, home: Home) -> None:
        this_host = socket.gethostname()
        folder = home.root / "writers"
        folder.mkdir(parents=True, exist_ok=True)

        with FileLock(folder / "lock"):
            path = folder / f"{uuid.uuid4().hex}@{this_host}"
            file = path.open("x")
            fcntl.flock(file, fcntl.LOCK_EX)
            self._release = weakref.finalize(self, _delete_and_unlock, path, file)

            for other_lease in list_folder(folder, "*@*"):
                if other_lease == path:
                    continue
                host = other_lease.name.partition("@")[2]
                is_remote = host != this_host
                is_held = _check_or_remove(other_lease, is_remote)
                if is_held and is_remote:
                    self.close()
                    raise BadInput(
                        f"{host} is using the databases of {home.root}, which only one machine may write at a time. "
                        f"Run this on {host}, or stop Craftline there. Jobs and workers can run anywhere. "
                        f"If nothing runs there any more, delete {other_lease}.",
                        file=other_lease,
                        field="home",
                    )

    def close(self) -> None:
        """End the lease. Closing it again does nothing."""
        self._release()


def _delete_and_unlock(path: Path, file: IO[str]) -> None:
    with suppress(OSError):
        path.unlink()
    file.close()


def _check_or_remove(lease: Path, is_remote: bool) -> bool:
    """Say whether a lease may still be held, and remove it if its process is known to be dead."""
    if is_remote and _locks_stay_local(lease):
        return True
    with suppress(FileNotFoundError), lease.open() as file:
        if is_locked(file):
            return True
        lease.unlink()
    return False


def _locks_stay_local(path: Path) -> bool:
    """Say whether a file is on a file system where one machine doesn't see another's locks."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    innermost = max(mounts, key=lambda mount: len(mount.mountpoint))
    return any(option in _LOCAL_LOCK_OPTIONS for option in innermost.opts.split(","))
