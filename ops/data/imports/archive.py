"""Reading an NPZ archive a block of rows at a time, since one array can be larger than memory."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from resources.errors import BadInput, one_line

BLOCK_BYTES = 1 << 24
MAX_UNPACKED_BYTES, MAX_ROWS = 64 << 30, 1 << 24
MAX_BYTES_AT_ONCE = 2 << 30  # a row, an array in Fortran order, or a checkpoint


class BadFile(BadInput):
    def __init__(self, path: Path, problem: str, field: str | None = None) -> None:
        super().__init__(f"{path}: {problem}.", file=path, field=field)
        self.problem = problem


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype


class Archive:
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path = path
        self._archive = archive
        self.headers: dict[str, Header] = {}
        require_unpacked_within(path, archive, MAX_UNPACKED_BYTES)
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as member:
                    self.headers[name.removesuffix(".npy")] = _read_header(member)

    def __contains__(self, key: str) -> bool:
        return key in self.headers

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self:
            raise BadFile(self.path, f"there is no array {key}, only {', '.join(self.headers) or 'other files'}")
        return self.headers[key].shape

    def numbers(self, key: str) -> Iterator[np.ndarray]:
        self.shape(key)
        if (dtype := self.headers[key].dtype).kind not in "biuf":
            raise BadFile(self.path, f"{key} holds {dtype.name}, not numbers")
        row = 0
        for block in self.blocks(key):
            if dtype.kind == "f":
                with np.errstate(over="ignore"):
                    block = block.astype(np.float32, copy=False)
                is_bad = np.isinf(block) if key == "log_prob" else ~np.isfinite(block)  # a person's is unknown
                if len(bad := np.argwhere(is_bad)):
                    raise BadFile(self.path, f"{key} holds a NaN or an infinity, in row {row + bad[0, 0]}")
            row += len(block)
            yield block

    def whole(self, key: str) -> np.ndarray:
        return np.concatenate(list(self.numbers(key)))

    def blocks(self, key: str) -> Iterator[np.ndarray]:
        """A scalar comes as one row."""
        shape, is_fortran, dtype = self.headers[key]
        count, *row_shape = shape or (1,)
        row_bytes = math.prod(row_shape) * dtype.itemsize
        if dtype.hasobject or not count * row_bytes:
            raise BadFile(self.path, f"{key} {'needs pickle' if dtype.hasobject else 'is empty'}")
        size = count if is_fortran else max(BLOCK_BYTES // row_bytes, 1)
        if count * row_bytes > self._archive.getinfo(f"{key}.npy").file_size:
            raise BadFile(self.path, f"{key} is shorter than its header says")
        if count > MAX_ROWS or size * row_bytes > MAX_BYTES_AT_ONCE:
            limits = f"{MAX_ROWS:,} rows, read {MAX_BYTES_AT_ONCE >> 30} GiB at a time"
            raise BadFile(self.path, f"{key} has shape {shape}, and the limit is {limits}. Split the file")
        with self._archive.open(f"{key}.npy") as member:
            _read_header(member)
            for start in range(0, count, size):
                rows = min(size, count - start)
                if len(data := member.read(rows * row_bytes)) < rows * row_bytes:
                    raise BadFile(self.path, f"{key} is shorter than its header says")
                yield np.frombuffer(data, dtype).reshape((rows, *row_shape), order="F" if is_fortran else "C")
            if member.read(1):  # reaching the end is also what checks the archive's checksum
                raise BadFile(self.path, f"{key} is longer than its header says")


def require_unpacked_within(path: Path, archive: zipfile.ZipFile, limit: int) -> None:
    """By its directory, which readers don't go beyond."""
    if (size := sum(member.file_size for member in archive.infolist())) > limit:
        raise BadFile(path, f"it unpacks to {size / 2**30:,.1f} GiB, and the limit is {limit >> 30}. Use smaller files")


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield Archive(path, archive)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, NotImplementedError) as error:
        raise BadFile(path, f"it is cut off, damaged or not an NPZ archive ({one_line(error)})") from error


def _read_header(member: IO[bytes]) -> Header:
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        return Header(*read(member))
    except (ValueError, SyntaxError, TokenError) as error:
        raise zipfile.BadZipFile(f"{member.name} is not an array") from error
