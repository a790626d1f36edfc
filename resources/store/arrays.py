"""Zarr v3 arrays that can't lose a chunk silently.

Zarr reads a missing chunk as zeros, and by default doesn't write a chunk that is all zeros. Here every
chunk is written, and every read goes through the artifact's manifest.
"""

from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import DTypeLike
from zarr.codecs import Crc32cCodec, TransposeCodec, ZstdCodec
from zarr.core.buffer import Buffer, default_buffer_prototype
from zarr.storage import MemoryStore

from resources.store.artifact import Artifact

TRANSPOSED_ROWS = 200  # not a power of two, whose strides would all share a few cache lines


class ArrayWriter:
    """Appends rows to a new array, holding no more than a chunk beyond what it is given."""

    def __init__(
        self,
        path: Path,
        row_shape: tuple[int, ...],
        dtype: DTypeLike,
        chunk_rows: int,
        by_column: bool = False,
        level: int = 3,
    ) -> None:
        self._array = zarr.create_array(
            path,
            shape=(0, *row_shape),
            chunks=(chunk_rows, *(max(size, 1) for size in row_shape)),
            dtype=np.dtype(dtype),
            filters=[TransposeCodec(order=(1, 0))] if by_column else None,
            compressors=[ZstdCodec(level=level), Crc32cCodec()],
            config={"write_empty_chunks": True},
        )
        self._chunk_rows = chunk_rows
        self._pending = [np.empty((0, *row_shape), dtype)]
        self._pending_rows = 0

    def append(self, rows: np.ndarray) -> None:
        self._pending.append(rows)
        self._pending_rows += len(rows)
        if self._pending_rows >= self._chunk_rows:
            self._write(self._pending_rows - self._pending_rows % self._chunk_rows)

    def close(self) -> None:
        self._write(self._pending_rows)

    def _write(self, count: int) -> None:
        rows = np.concatenate(self._pending)
        self._array.append(rows[:count])
        self._pending = [rows[count:]]
        self._pending_rows = len(rows) - count


class StoredArray:
    """Read-only rows of an array in an artifact."""

    def __init__(self, artifact: Artifact, name: str) -> None:
        store = MemoryStore(_VerifiedFiles(artifact, name), read_only=True)
        self._array = zarr.open_array(store, mode="r", zarr_format=3)
        if self._array.filters:  # stored by column: Zarr's own transposing would take most of a read's time
            self._array = self._array.with_config({"order": "F"})
        self.shape: tuple[int, ...] = self._array.shape
        self.dtype: np.dtype = self._array.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return _by_row(np.asarray(self._array.oindex[rows]))

    def blocks(self) -> Iterator[np.ndarray]:
        size = self._array.chunks[0]
        return (self[start : start + size] for start in range(0, len(self), size))


def _by_row(array: np.ndarray) -> np.ndarray:
    """As `np.ascontiguousarray`, in pieces that fit the processor's cache."""
    if array.flags.c_contiguous:
        return array
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, len(array), TRANSPOSED_ROWS):
        copy[start : start + TRANSPOSED_ROWS] = array[start : start + TRANSPOSED_ROWS].copy(order="K")
    return copy


class _VerifiedFiles(MutableMapping[str, Buffer]):
    """Raises `Damage` where a plain store would raise the `KeyError` that Zarr turns into zeros."""

    def __init__(self, artifact: Artifact, folder: str) -> None:
        self._artifact, self._prefix = artifact, f"{folder}/"

    def __getitem__(self, key: str) -> Buffer:
        return default_buffer_prototype().buffer.from_bytes(self._artifact.read_bytes(self._prefix + key))

    def __iter__(self) -> Iterator[str]:
        names = self._artifact.manifest.files
        return (name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, key: str, value: Any) -> None:
        raise TypeError("Artifacts are immutable.")

    def __delitem__(self, key: str) -> None:
        raise TypeError("Artifacts are immutable.")
