"""The compact, lossless form of observations: a bit for each 0-or-1 column, a byte for a pixel, else float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from resources.errors import CraftlineError
from resources.store.chunks import FRAME_ROWS, OBSERVATION_ROWS

_ONE = np.float32(1).view(np.uint32)
LEVELS = np.arange(256, dtype=np.float32) / 255


def is_frame(shape: Sequence[int]) -> bool:
    """Whether it is that of a colour picture, large enough for three rounds of pooling."""
    return len(shape) == 3 and shape[2] == 3 and min(shape[:2]) >= 27


def as_floats(values: np.ndarray) -> np.ndarray:
    return LEVELS[values] if values.dtype == np.uint8 else values


class Packed(NamedTuple):
    bits: np.ndarray  # (N, ceil(binary_size / 8)) uint8, little-endian bit order
    values: np.ndarray  # (N, size - binary_size) float32, or uint8 positions in LEVELS

    def take(self, rows: slice | np.ndarray) -> Self:
        """`rows` is a slice, or their numbers."""
        return type(self)(*(part[rows] if isinstance(rows, slice) else part.take(rows, axis=0) for part in self))

    def without_last(self, columns: int) -> Self:
        """With zeros in so many of the last `values`."""
        return self._replace(values=np.pad(self.values[:, :-columns], ((0, 0), (0, columns)))) if columns else self

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        values = [part.values for part in parts]
        if len({part.dtype for part in values}) > 1:  # imported frames beside played ones
            values = list(map(as_floats, values))
        return cls(np.concatenate([part.bits for part in parts]), np.concatenate(values))


@dataclass(frozen=True)
class ObservationCodec:
    size: int
    binary_size: int  # how many leading columns hold only 0 or 1
    frame_shape: tuple[int, ...] | None = None  # (H, W, 3), where a row is a flattened frame
    is_bytes: bool = False

    @property
    def value_type(self) -> np.dtype:
        return np.dtype(np.uint8 if self.is_bytes else np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frame_shape or (self.size,)

    @property
    def chunk_rows(self) -> int:
        """How many observations are stored, and read, together."""
        return FRAME_ROWS if self.frame_shape else OBSERVATION_ROWS

    @property
    def bytes_of_bits(self) -> int:
        return -(-self.binary_size // 8)

    def pack(self, observations: np.ndarray) -> Packed:
        """(N, size) float32. Refuses anything that would not come back bit for bit."""
        if observations.dtype != np.float32 or observations.shape[1:] != (self.size,):
            raise CraftlineError(
                f"Observations must be float32 and {self.size} wide, "
                f"not {observations.dtype} with shape {observations.shape[1:]}."
            )
        patterns = observations[:, : self.binary_size].view(np.uint32)
        ones = patterns == _ONE
        if np.count_nonzero(ones) != np.count_nonzero(patterns):
            column = np.argwhere(~ones & (patterns != 0))[0, 1]
            raise CraftlineError(
                f"Observation column {column} is neither 0 nor 1. Lower the environment's binary_size."
            )
        return Packed(np.packbits(ones, axis=1, bitorder="little"), self._compact(observations[:, self.binary_size :]))

    def unpack(self, packed: Packed) -> np.ndarray:
        observations = np.empty((len(packed.bits), self.size), np.float32)
        observations[:, : self.binary_size] = np.unpackbits(
            packed.bits, axis=1, count=self.binary_size, bitorder="little"
        )
        observations[:, self.binary_size :] = as_floats(packed.values)
        return observations

    def _compact(self, values: np.ndarray) -> np.ndarray:
        if not self.is_bytes:
            return values.copy()
        levels = np.nan_to_num(values * 255).round().clip(0, 255).astype(np.uint8)
        if not np.array_equal(LEVELS[levels].view(np.uint32), values.view(np.uint32)):
            raise CraftlineError("An observation holds a value between two of the 256 levels. Turn off its is_bytes.")
        return levels
