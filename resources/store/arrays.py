"""Zarr v3 arrays that can't lose a chunk silently.

Zarr reads a missing chunk as zeros, and by default doesn't write a chunk that is all zeros. Here every
chunk is written, and every read goes through the artifact's manifest. A large array is one Zarr shard, which is read
in parts: the manifest vouches for its size, and each chunk's own checksum for its content.
"""

import functools
import shutil
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
import numpy as np
import zarr
from numpy.typing import DTypeLike
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest
from zarr.codecs import Crc32cCodec, TransposeCodec, ZstdCodec
from zarr.storage import LocalStore, WrapperStore

from resources.errors import Damage
from resources.store.artifact import Artifact
from resources.store.chunks import MOST_CHUNK_FILES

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
        self._create = functools.partial(
            zarr.create_array,
            path,
            chunks=(chunk_rows, *(max(size, 1) for size in row_shape)),
            dtype=np.dtype(dtype),
            filters=[TransposeCodec(order=(1, 0))] if by_column else None,
            compressors=[ZstdCodec(level=level), Crc32cCodec()],
            config={"write_empty_chunks": True},
        )
        self._array, self._path, self._chunk_rows = self._create(shape=(0, *row_shape)), path, chunk_rows
        self._pending = [np.empty((0, *row_shape), dtype)]
        self._pending_rows = 0

    def append(self, rows: np.ndarray) -> None:
        self._pending.append(rows)
        self._pending_rows += len(rows)
        if self._pending_rows >= self._chunk_rows:
            self._write(self._pending_rows - self._pending_rows % self._chunk_rows)

    def close(self) -> None:
        self._write(self._pending_rows)
        if self._array.nchunks > MOST_CHUNK_FILES:
            self._join_chunks()

    def _join_chunks(self) -> None:
        """As Zarr's `sharding_indexed` lays them out. Its own writer would need the whole array in memory."""
        shape, count, zeros = self._array.shape, self._array.nchunks, ["0"] * (self._array.ndim - 1)
        loose = (self._path / "c").rename(self._path.with_name(f"{self._path.name}.loose"))
        self._create(shape=shape, shards=(count * self._chunk_rows, *self._array.chunks[1:]), overwrite=True)
        (path := self._path.joinpath("c", "0", *zeros)).parent.mkdir(parents=True)
        with path.open("wb") as shard:
            chunks = (loose.joinpath(str(number), *zeros).read_bytes() for number in range(count))
            index = np.array([(shard.tell(), shard.write(chunk)) for chunk in chunks], "<u8").tobytes()
            shard.write(index + google_crc32c.value(index).to_bytes(4, "little"))
        shutil.rmtree(loose)

    def _write(self, count: int) -> None:
        rows = np.concatenate(self._pending)
        self._array.append(rows[:count])
        self._pending = [rows[count:]]
        self._pending_rows = len(rows) - count


class StoredArray:
    """Read-only rows of an array in an artifact."""

    def __init__(self, artifact: Artifact, name: str) -> None:
        store = _VerifiedStore(artifact, name)
        self._array = zarr.open_array(store, mode="r", zarr_format=3)
        self._path = artifact.path / name
        if self._array.filters:  # stored by column: Zarr's own transposing would take most of a read's time
            self._array = self._array.with_config({"order": "F"})
        self.shape: tuple[int, ...] = self._array.shape
        self.dtype: np.dtype = self._array.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        try:
            return _by_row(np.asarray(self._array.oindex[rows]))
        except ValueError as error:
            if "checksum" not in str(error):
                raise
            raise Damage(self._path.joinpath("c", *"0" * len(self.shape)), "does not match its checksum") from error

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


class _VerifiedStore(WrapperStore[LocalStore]):
    """Raises `Damage` where a plain store would give the None that Zarr turns into zeros."""

    def __init__(self, artifact: Artifact, folder: str) -> None:
        super().__init__(LocalStore(artifact.path / folder, read_only=True))
        self._artifact, self._folder = artifact, folder

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        name = f"{self._folder}/{key}"
        if byte_range is None:
            return prototype.buffer.from_bytes(self._artifact.read_bytes(name))
        part = await self._store.get(key, prototype, byte_range)
        self._artifact.present_path(name)
        return part
