"""An NPZ archive is read a block of rows at a time, since one of its arrays can be larger than memory."""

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
MAX_BYTES_AT_ONCE = 2 << 30  # for what can't be read in parts: a row, an array in Fortran order, or a checkpoint
_MAX_UNPACKED_BYTES = 64 << 30
_MAX_ROWS = 1 << 24


class BadFile(BadInput):
    """A file that the user gave can't be imported. `problem` says why, without the path."""

    def __init__(self, path: Path, problem: str, field: str | None = None) -> None:
        super().__init__(f"{path}: {problem}.", file=path, field=field)
        self.problem = problem


class ArrayHeader(NamedTuple):
    """The header of a `.npy` file describes the array that follows it."""

    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype


class Archive:
    """An archive is an open NPZ file. Any fault that is found in it raises `BadFile`."""

    def __init__(self, path: Path, zip_file: zipfile.ZipFile) -> None:
        self.path = path
        self._zip_file = zip_file
        require_unpacked_size_within(path, zip_file, _MAX_UNPACKED_BYTES)

        self.headers: dict[str, ArrayHeader] = {}
        for name in zip_file.namelist():
            if name.endswith(".npy"):
                with zip_file.open(name) as member:
                    self.headers[name.removesuffix(".npy")] = _read_header(member)

    def __contains__(self, key: str) -> bool:
        return key in self.headers

    def shape(self, key: str) -> tuple[int, ...]:
        """Return the shape of an array that the archive must have."""
        return self._header(key).shape

    def read_all(self, key: str) -> np.ndarray:
        """Read all of a numeric array into memory, checked as `number_blocks` does."""
        return np.concatenate(list(self.number_blocks(key)))

    def number_blocks(self, key: str) -> Iterator[np.ndarray]:
        """Yield a numeric array in blocks of rows. Floats come as float32, and must be finite."""
        dtype = self._header(key).dtype
        if dtype.kind not in "biuf":
            raise BadFile(self.path, f"{key} holds {dtype.name}, not numbers")

        first_row = 0
        for block in self.blocks(key):
            if dtype.kind == "f":
                with np.errstate(over="ignore"):
                    block = block.astype(np.float32, copy=False)
                self._require_finite(key, block, first_row)
            first_row += len(block)
            yield block

    def blocks(self, key: str) -> Iterator[np.ndarray]:
        """Yield an array of any type in blocks of rows, as it is stored. A scalar comes as one row."""
        shape, is_fortran, dtype = self.headers[key]
        row_count, *row_shape = shape or (1,)
        row_bytes = math.prod(row_shape) * dtype.itemsize
        if dtype.hasobject:
            raise BadFile(self.path, f"{key} needs pickle")
        if row_count * row_bytes == 0:
            raise BadFile(self.path, f"{key} is empty")
        if row_count * row_bytes > self._zip_file.getinfo(f"{key}.npy").file_size:
            raise BadFile(self.path, f"{key} is shorter than its header says")

        # In Fortran order a row's values lie all over the file, so the array is read as one block.
        rows_per_block = row_count if is_fortran else max(BLOCK_BYTES // row_bytes, 1)
        if row_count > _MAX_ROWS or rows_per_block * row_bytes > MAX_BYTES_AT_ONCE:
            limits = f"{_MAX_ROWS:,} rows, read {MAX_BYTES_AT_ONCE >> 30} GiB at a time"
            raise BadFile(self.path, f"{key} has shape {shape}, and the limit is {limits}. Split the file")

        with self._zip_file.open(f"{key}.npy") as member:
            _read_header(member)
            for first_row in range(0, row_count, rows_per_block):
                rows = min(rows_per_block, row_count - first_row)
                data = member.read(rows * row_bytes)
                if len(data) < rows * row_bytes:
                    raise BadFile(self.path, f"{key} is shorter than its header says")
                yield np.frombuffer(data, dtype).reshape((rows, *row_shape), order="F" if is_fortran else "C")
            if member.read(1):  # reaching the end is also what checks the archive's checksum
                raise BadFile(self.path, f"{key} is longer than its header says")

    def _header(self, key: str) -> ArrayHeader:
        if key not in self:
            raise BadFile(self.path, f"there is no array {key}, only {', '.join(self.headers) or 'other files'}")
        return self.headers[key]

    def _require_finite(self, key: str, block: np.ndarray, first_row: int) -> None:
        # A log-probability may be NaN, since that of a person's action is unknown.
        is_bad = np.isinf(block) if key == "log_prob" else ~np.isfinite(block)
        bad_positions = np.argwhere(is_bad)
        if len(bad_positions):
            raise BadFile(self.path, f"{key} holds a NaN or an infinity, in row {first_row + bad_positions[0, 0]}")


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Open an NPZ file. Damage that shows at any time while it is open raises `BadFile`."""
    try:
        with zipfile.ZipFile(path) as zip_file:
            yield Archive(path, zip_file)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, NotImplementedError) as error:
        raise BadFile(path, f"it is cut off, damaged or not an NPZ archive ({one_line(error)})") from error


def require_unpacked_size_within(path: Path, zip_file: zipfile.ZipFile, max_bytes: int) -> None:
    """Refuse a zip file that would unpack to more than `max_bytes`.

    The sizes in its directory can be trusted for this, since readers don't go beyond them.
    """
    size = sum(member.file_size for member in zip_file.infolist())
    if size > max_bytes:
        problem = f"it unpacks to {size / 2**30:,.1f} GiB, and the limit is {max_bytes >> 30}. Use smaller files"
        raise BadFile(path, problem)


def _read_header(member: IO[bytes]) -> ArrayHeader:
    """Read a `.npy` header, which leaves `member` at the array's first byte."""
    try:
        if npy.read_magic(member) == (1, 0):
            return ArrayHeader(*npy.read_array_header_1_0(member))
        return ArrayHeader(*npy.read_array_header_2_0(member))
    except (ValueError, SyntaxError, TokenError) as error:
        raise zipfile.BadZipFile(f"{member.name} is not an array") from error
