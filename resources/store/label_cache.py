"""A size-limited cache, in a few hundred files, that any number of workers can share without locks.

A key belongs to one of 64 folders, each a log in numbered segments: `N.values`, and `N.index` to say where each is.
Writers only append. A value carries a checksum, so one that a crash or a race has spoilt is a miss. The oldest segment
is dropped to make room, and a value that is read from it is first appended again.
"""

import functools
import hashlib
import logging
import os
import struct
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

FOLDERS, SEGMENTS = 64, 4
MOST_FILES = FOLDERS * (1 + 2 * SEGMENTS)
_CHECKSUM_BYTES = 16
_ENTRY = struct.Struct("<8sQI")  # the start of a key, and its value's offset and length


class LabelCache:
    def __init__(self, root: Path, max_bytes: int, *, is_write_only: bool = False) -> None:
        self._root, self._segment_bytes = root, max_bytes // (FOLDERS * SEGMENTS)
        self._is_write_only, self._has_warned = is_write_only, False
        self._packed: set[str] = set()

    @property
    def is_on(self) -> bool:
        return self._segment_bytes > 0

    def get(self, key: str) -> bytes | None:
        """`key` is a SHA-256 in hexadecimal."""
        if not self.is_on or self._is_write_only:
            return None
        self._pack_loose_files(key[:2])
        numbers = _numbers_in(folder := self._folder(key))
        for number in reversed(numbers):
            record = _segment(folder / str(number)).read(key, is_open=number == numbers[-1])
            if record[:_CHECKSUM_BYTES] == _checksum(key, value := record[_CHECKSUM_BYTES:]):
                if number <= numbers[-1] - SEGMENTS + 1:
                    self._append(key, record)
                return value
        return None

    def put(self, key: str, value: bytes) -> None:
        if _CHECKSUM_BYTES + len(value) <= self._segment_bytes:
            self._pack_loose_files(key[:2])
            self._append(key, _checksum(key, value) + value)

    def _folder(self, key: str) -> Path:
        return self._root / f"pack-{int(key[:2], 16) % FOLDERS}"

    def _append(self, key: str, record: bytes) -> None:
        folder = self._folder(key)
        try:
            if not (numbers := _numbers_in(folder)):
                folder.mkdir(parents=True, exist_ok=True)
            last = max(numbers, default=0)
            if numbers and (folder / f"{last}.values").stat().st_size + len(record) > self._segment_bytes:
                last += 1
            _segment(folder / str(last)).append(key, record)
            for number in (number for number in numbers if number <= last - SEGMENTS):
                for suffix in ("index", "values"):
                    (folder / f"{number}.{suffix}").unlink(missing_ok=True)
        except FileNotFoundError:
            pass  # someone has just deleted the cache
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("The label cache in %s can't be written (%s). Going on.", self._root, error.strerror)

    def _pack_loose_files(self, prefix: str) -> None:
        """The migration from the first format, which had each record in a file named by its key."""
        if prefix not in self._packed:
            self._packed.add(prefix)
            with suppress(OSError):  # there are none, or another worker is at it
                for path in (self._root / prefix).iterdir():
                    if len(key := prefix + path.name) == 64:
                        self._append(key, path.read_bytes())
                    path.unlink()
                (self._root / prefix).rmdir()


NO_CACHE = LabelCache(Path(), 0)


class _Segment:
    """Its index is kept in memory, and only what has been added is read."""

    def __init__(self, stem: Path) -> None:
        self._values, self._index = stem.with_suffix(".values"), stem.with_suffix(".index")
        self._entries, self._is_whole = b"", False

    def read(self, key: str, *, is_open: bool) -> bytes:
        """Empty if it isn't there."""
        with suppress(OSError, struct.error):
            if is_open or not self._is_whole:
                self._catch_up()
                self._is_whole = not is_open
            if (place := self._entries.rfind(bytes.fromhex(key[:16]))) >= 0:
                _, offset, length = _ENTRY.unpack_from(self._entries, place)
                with self._values.open("rb") as values:
                    size = values.seek(0, os.SEEK_END)  # in case the entry is damaged
                    return os.pread(values.fileno(), min(length, size), min(offset, size))
        return b""

    def append(self, key: str, record: bytes) -> None:
        with self._values.open("ab", buffering=0) as values:
            values.write(record)
            offset = max(values.tell() - len(record), 0)
        with self._index.open("ab", buffering=0) as index:
            index.write(_ENTRY.pack(bytes.fromhex(key[:16]), offset, len(record)))

    def _catch_up(self) -> None:
        with self._index.open("rb") as index:
            known = self._entries[-_ENTRY.size :]
            index.seek(len(self._entries) - len(known))
            if index.read(len(known)) != known:  # the cache was deleted, and has begun again
                self._entries = b""
                index.seek(0)
            self._entries += index.read()


_segment = functools.lru_cache(2 * FOLDERS * SEGMENTS)(_Segment)


def _numbers_in(folder: Path) -> list[int]:
    with suppress(OSError):
        return sorted(int(path.stem) for path in folder.iterdir() if path.suffix == ".values" and path.stem.isdigit())
    return []


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()[:_CHECKSUM_BYTES]
