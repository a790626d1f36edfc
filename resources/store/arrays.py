"""An artifact's arrays are stored as Zarr v3, in such a way that no chunk can be lost silently.

An *artifact* is the folder of files that one step of the pipeline has built, and its *manifest* lists each file's size
and checksum.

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

_ROWS_TRANSPOSED_AT_ONCE = 200  # not a power of two, whose strides would all share a few cache lines


class ArrayWriter:
    """An `ArrayWriter` appends rows to a new array, and holds no more than a chunk beyond what it is given.

    `by_column` stores each chunk of a two-dimensional array transposed. `level` is zstd's level of compression.
    """

    def __init__(
        self,
        path: Path,
        row_shape: tuple[int, ...],
        dtype: DTypeLike,
        chunk_rows: int,
        by_column: bool = False,
        level: int = 3,
    ) -> None:
        self._path = path
        self._chunk_rows = chunk_rows
        self._create_array = functools.partial(
            zarr.create_array,
            path,
            chunks=(chunk_rows, *(max(size, 1) for size in row_shape)),
            dtype=np.dtype(dtype),
            filters=[TransposeCodec(order=(1, 0))] if by_column else None,
            compressors=[ZstdCodec(level=level), Crc32cCodec()],
            config={"write_empty_chunks": True},
        )
        self._array = self._create_array(shape=(0, *row_shape))
        self._pending = [np.empty((0, *row_shape), dtype)]
        self._pending_rows = 0

    def append(self, rows: np.ndarray) -> None:
        """Add rows of shape (N, *row_shape), and write the chunks that they complete."""
        self._pending.append(rows)
        self._pending_rows += len(rows)
        full_chunks = self._pending_rows // self._chunk_rows
        if full_chunks:
            self._write_pending(full_chunks * self._chunk_rows)

    def close(self) -> None:
        """Write the last rows, and put the chunks in one file if there are many."""
        self._write_pending(self._pending_rows)
        if self._array.nchunks > MOST_CHUNK_FILES:
            self._join_chunks_into_shard()

    def _write_pending(self, row_count: int) -> None:
        rows = np.concatenate(self._pending)
        self._array.append(rows[:row_count])
        self._pending = [rows[row_count:]]
        self._pending_rows = len(rows) - row_count

    def _join_chunks_into_shard(self) -> None:
        """Lay the chunks out as Zarr's `sharding_indexed` does. Its own writer would need the whole array in memory."""
        chunk_count = self._array.nchunks
        shard_shape = (chunk_count * self._chunk_rows, *self._array.chunks[1:])
        loose_chunks = self._path.with_name(f"{self._path.name}.loose")
        (self._path / "c").rename(loose_chunks)
        self._create_array(shape=self._array.shape, shards=shard_shape, overwrite=True)

        shard_path = _chunk_path(self._path / "c", 0, self._array.ndim)
        shard_path.parent.mkdir(parents=True)
        with shard_path.open("wb") as shard:
            offsets_and_lengths = []
            for number in range(chunk_count):
                chunk = _chunk_path(loose_chunks, number, self._array.ndim).read_bytes()
                offsets_and_lengths.append((shard.tell(), len(chunk)))
                shard.write(chunk)
            index = np.array(offsets_and_lengths, "<u8").tobytes()
            shard.write(index + google_crc32c.value(index).to_bytes(4, "little"))
        shutil.rmtree(loose_chunks)


class StoredArray:
    """A `StoredArray` reads the rows of an array in an artifact, and raises `Damage` if they are not as published."""

    def __init__(self, artifact: Artifact, name: str) -> None:
        self._path = artifact.path / name
        self._array = zarr.open_array(_VerifiedStore(artifact, name), mode="r", zarr_format=3)
        if self._array.filters:  # stored by column: Zarr's own transposing would take most of a read's time
            self._array = self._array.with_config({"order": "F"})
        self.shape: tuple[int, ...] = self._array.shape
        self.dtype: np.dtype = self._array.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        try:
            return _in_row_order(np.asarray(self._array.oindex[rows]))
        except ValueError as error:
            if "checksum" not in str(error):
                raise
            # Only in a shard does Zarr meet a bad chunk before the manifest does.
            shard_path = _chunk_path(self._path / "c", 0, len(self.shape))
            raise Damage(shard_path, "does not match its checksum") from error

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield all the rows in order, one chunk at a time."""
        chunk_rows = self._array.chunks[0]
        return (self[start : start + chunk_rows] for start in range(0, len(self), chunk_rows))


class _VerifiedStore(WrapperStore[LocalStore]):
    """A `_VerifiedStore` raises `Damage` where a plain store would give the None that Zarr turns into zeros."""

    def __init__(self, artifact: Artifact, folder: str) -> None:
        self._artifact = artifact
        self._folder = folder
        super().__init__(LocalStore(artifact.path / folder, read_only=True))

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        name = f"{self._folder}/{key}"
        if byte_range is None:
            return prototype.buffer.from_bytes(self._artifact.read_bytes(name))

        part_of_shard = await super().get(key, prototype, byte_range)
        self._artifact.size_checked_path(name)  # this raises if the file is missing, or has the wrong size
        return part_of_shard


def _chunk_path(chunks_folder: Path, number: int, dimensions: int) -> Path:
    """Return where Zarr keeps a chunk. Arrays are cut only by rows, so its place along each other axis is 0."""
    other_axes = ["0"] * (dimensions - 1)
    return chunks_folder.joinpath(str(number), *other_axes)


def _in_row_order(array: np.ndarray) -> np.ndarray:
    """Do what `np.ascontiguousarray` does, in pieces that fit the processor's cache."""
    if array.flags.c_contiguous:
        return array
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, len(array), _ROWS_TRANSPOSED_AT_ONCE):
        rows = slice(start, start + _ROWS_TRANSPOSED_AT_ONCE)
        copy[rows] = array[rows].copy(order="K")
    return copy
