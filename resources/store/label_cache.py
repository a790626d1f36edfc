"""A size-limited cache that any number of workers can share, on any file system.

There are no locks and no index. An entry is one checksummed file, put in place by a rename, and an entry that
can't be read is a miss. Each of 256 folders keeps to its share of the limit by dropping its least recently used.
"""

import hashlib
import logging
import os
import uuid
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

FOLDERS = 256
SWEEPS_PER_TURNOVER = 16
DISK_BLOCK = 4096
_CHECKSUM_BYTES = 16


class LabelCache:
    def __init__(self, root: Path, max_bytes: int, *, is_write_only: bool = False) -> None:
        self._root, self._share = root, max_bytes // FOLDERS
        self._is_write_only, self._has_warned = is_write_only, False

    @property
    def is_on(self) -> bool:
        return self._share > 0

    def get(self, key: str) -> bytes | None:
        """`key` is a SHA-256 in hexadecimal."""
        if not self.is_on or self._is_write_only:
            return None
        path = self._path(key)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        checksum, value = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if checksum != _checksum(key, value):
            return None
        with suppress(OSError):
            os.utime(path)
        return value

    def put(self, key: str, value: bytes) -> None:
        size = _on_disk(_CHECKSUM_BYTES + len(value))
        if size > self._share:
            return
        path = self._path(key)
        temporary = path.with_name(f".{uuid.uuid4().hex}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(_checksum(key, value) + value)
            temporary.replace(path)
            # The key is a fair die, so sweeps come at the right rate without workers keeping count together.
            if int(key[-8:], 16) / 16**8 < SWEEPS_PER_TURNOVER * size / self._share:
                self._sweep(path.parent, keep=max(self._share * 7 // 8, size))
        except FileNotFoundError:
            pass  # another worker swept the file away first
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("The label cache in %s can't be written (%s). Going on.", self._root, error.strerror)

    def _path(self, key: str) -> Path:
        return self._root / key[:2] / key[2:]

    def _sweep(self, folder: Path, keep: int) -> None:
        entries = []
        for path in folder.iterdir():
            with suppress(FileNotFoundError):
                entries.append((path.stat(), path))
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            keep -= _on_disk(stat.st_size)
            if keep < 0:
                path.unlink(missing_ok=True)


NO_CACHE = LabelCache(Path(), 0)


def _on_disk(size: int) -> int:
    return -(-size // DISK_BLOCK) * DISK_BLOCK


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()[:_CHECKSUM_BYTES]
