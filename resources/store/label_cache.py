"""The label cache has a size limit, takes a few hundred files, and is shared by workers without locks.

A *label* is the vector that a model gives for a prompt. The cache spares running the model on a prompt again. Its
callers make the keys and encode the values, so here both are opaque.

A key belongs to one of 64 folders, each a log in numbered segments: `N.values`, and `N.index` to say where each is.
Writers only append. A value is stored as a *record*, which is a checksum and then the value, so one that a crash or a
race has spoilt is a miss. The oldest segment is dropped to make room, and a value that is read from it is first
appended again.
"""

import functools
import hashlib
import logging
import os
import struct
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

FOLDERS = 64
SEGMENTS = 4  # in each folder
MOST_FILES = FOLDERS * (1 + 2 * SEGMENTS)

_KEY_CHARACTERS = 64
_CHECKSUM_BYTES = 16
_INDEX_ENTRY = struct.Struct("<8sQI")  # the start of a key, and its record's offset and length


class LabelCache:
    """A `LabelCache` keeps bytes under keys that are SHA-256 digests in hexadecimal.

    With `is_write_only`, nothing is found in it, so every value is computed again and replaced.
    """

    def __init__(self, root: Path, max_bytes: int, *, is_write_only: bool = False) -> None:
        self._root = root
        self._segment_bytes = max_bytes // (FOLDERS * SEGMENTS)
        self._is_write_only = is_write_only
        self._has_warned = False
        self._migrated_prefixes: set[str] = set()

    @property
    def is_on(self) -> bool:
        """The cache is on unless its size limit leaves it no room."""
        return self._segment_bytes > 0

    def get(self, key: str) -> bytes | None:
        """Return the newest intact value that is kept under a key, or None."""
        if not self.is_on or self._is_write_only:
            return None
        self._migrate_loose_files(key[:2])

        folder = self._folder_of(key)
        numbers = _segment_numbers(folder)
        for number in reversed(numbers):
            record = _cached_segment(folder / str(number)).read(key, is_newest=number == numbers[-1])
            value = record[_CHECKSUM_BYTES:]
            if record[:_CHECKSUM_BYTES] != _checksum(key, value):
                continue
            is_next_to_be_dropped = number <= numbers[-1] - SEGMENTS + 1
            if is_next_to_be_dropped:
                self._append(key, record)
            return value
        return None

    def put(self, key: str, value: bytes) -> None:
        """Keep a value under a key, unless it is larger than a segment. A failure to write costs only a warning."""
        if _CHECKSUM_BYTES + len(value) <= self._segment_bytes:
            self._migrate_loose_files(key[:2])
            self._append(key, _checksum(key, value) + value)

    def put_or_raise(self, key: str, value: bytes) -> None:
        """Keep a value that would be costly to make again. A failure to write raises `OSError`."""
        self._append_and_drop_old_segments(key, _checksum(key, value) + value)

    def _folder_of(self, key: str) -> Path:
        return self._root / f"pack-{int(key[:2], 16) % FOLDERS}"

    def _append(self, key: str, record: bytes) -> None:
        try:
            self._append_and_drop_old_segments(key, record)
        except FileNotFoundError:
            pass  # someone has just deleted the cache
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("The label cache in %s can't be written (%s). Going on.", self._root, error.strerror)

    def _append_and_drop_old_segments(self, key: str, record: bytes) -> None:
        folder = self._folder_of(key)
        numbers = _segment_numbers(folder)
        if numbers:
            newest = numbers[-1]
            if (folder / f"{newest}.values").stat().st_size + len(record) > self._segment_bytes:
                newest += 1
        else:
            folder.mkdir(parents=True, exist_ok=True)
            newest = 0
        _cached_segment(folder / str(newest)).append(key, record)

        for number in numbers:
            if number <= newest - SEGMENTS:
                (folder / f"{number}.index").unlink(missing_ok=True)
                (folder / f"{number}.values").unlink(missing_ok=True)

    def _migrate_loose_files(self, prefix: str) -> None:
        """Move into segments the records of the first format, which had each in a file, `prefix/rest-of-key`."""
        if prefix in self._migrated_prefixes:
            return
        self._migrated_prefixes.add(prefix)

        old_folder = self._root / prefix
        with suppress(OSError):  # there are none, or another worker is at it
            for path in old_folder.iterdir():
                key = prefix + path.name
                if len(key) == _KEY_CHARACTERS:
                    self._append(key, path.read_bytes())
                path.unlink()
            old_folder.rmdir()


NO_CACHE = LabelCache(Path(), 0)


class _Segment:
    """A `_Segment` is one pair of files, `N.values` and `N.index`.

    Its index is kept in memory, and only what has been added to that is read.
    """

    def __init__(self, stem: Path) -> None:
        self._values_path = stem.with_suffix(".values")
        self._index_path = stem.with_suffix(".index")
        self._index = b""
        self._has_final_index = False  # it was read after a newer segment began, so nothing more will be added

    def read(self, key: str, *, is_newest: bool) -> bytes:
        """Return the last record that was appended under a key, or no bytes if there is none."""
        with suppress(OSError, struct.error):
            if is_newest or not self._has_final_index:
                self._read_new_entries()
                self._has_final_index = not is_newest

            position = self._index.rfind(_start_of(key))
            if position >= 0:
                _, offset, length = _INDEX_ENTRY.unpack_from(self._index, position)
                with self._values_path.open("rb") as values:
                    size = values.seek(0, os.SEEK_END)  # it bounds the read, in case the entry is damaged
                    return os.pread(values.fileno(), min(length, size), min(offset, size))
        return b""

    def append(self, key: str, record: bytes) -> None:
        """Append a record and then its entry in the index, each with a single write."""
        with self._values_path.open("ab", buffering=0) as values:
            values.write(record)
            offset = max(values.tell() - len(record), 0)
        with self._index_path.open("ab", buffering=0) as index:
            index.write(_INDEX_ENTRY.pack(_start_of(key), offset, len(record)))

    def _read_new_entries(self) -> None:
        with self._index_path.open("rb") as index:
            last_entry = self._index[-_INDEX_ENTRY.size :]
            index.seek(len(self._index) - len(last_entry))
            if index.read(len(last_entry)) != last_entry:  # the cache was deleted, and has begun again
                self._index = b""
                index.seek(0)
            self._index += index.read()


_cached_segment = functools.lru_cache(maxsize=2 * FOLDERS * SEGMENTS)(_Segment)


def _segment_numbers(folder: Path) -> list[int]:
    """List the numbers of a folder's segments, oldest first."""
    try:
        return sorted(int(path.stem) for path in folder.iterdir() if path.suffix == ".values" and path.stem.isdigit())
    except OSError:
        return []


def _start_of(key: str) -> bytes:
    """Return the eight bytes by which an index knows a key. The record's checksum covers the rest."""
    return bytes.fromhex(key[:16])


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()[:_CHECKSUM_BYTES]
