"""Observations are packed without loss: a bit for each 0-or-1 column, a byte for a pixel, and float32 for the rest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from resources.errors import CraftlineError
from resources.store.chunks import FRAME_ROWS, OBSERVATION_ROWS

LEVELS = np.arange(256, dtype=np.float32) / 255  # the value, from 0 to 1, that each byte stands for

_BIT_PATTERN_OF_ONE = np.float32(1).view(np.uint32)


def is_frame(shape: Sequence[int]) -> bool:
    """Say whether an observation of this shape is a colour picture, large enough for a CNN to pool three times."""
    return len(shape) == 3 and shape[2] == 3 and min(shape[:2]) >= 27


def as_floats(values: np.ndarray) -> np.ndarray:
    """Turn bytes into float32 from 0 to 1. An array of any other type is returned as it is."""
    return LEVELS[values] if values.dtype == np.uint8 else values


class PackedObservations(NamedTuple):
    """`PackedObservations` holds N observations as an `ObservationCodec` packs them."""

    bits: np.ndarray  # (N, ceil(binary_size / 8)) uint8, little-endian bit order
    values: np.ndarray  # (N, size - binary_size) float32, or uint8 positions in LEVELS

    def take(self, rows: slice | np.ndarray) -> Self:
        """Select observations by a slice, or by an array of their row numbers."""
        if isinstance(rows, slice):
            return type(self)(self.bits[rows], self.values[rows])
        return type(self)(self.bits.take(rows, axis=0), self.values.take(rows, axis=0))

    def with_last_columns_zeroed(self, columns: int) -> Self:
        """Return these observations with zeros in their last `columns` values."""
        if not columns:
            return self
        return self._replace(values=np.pad(self.values[:, :-columns], ((0, 0), (0, columns))))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Concatenate observations. If some parts hold bytes and others floats, the result holds floats."""
        values = [part.values for part in parts]
        if len({array.dtype for array in values}) > 1:  # imported frames beside played ones
            values = [as_floats(array) for array in values]
        return cls(np.concatenate([part.bits for part in parts]), np.concatenate(values))


@dataclass(frozen=True)
class ObservationCodec:
    """An `ObservationCodec` packs and unpacks one game's observations, each of which is a row of `size` float32."""

    size: int
    binary_size: int  # how many leading columns hold only 0 or 1
    frame_shape: tuple[int, ...] | None = None  # (H, W, 3), where a row is a flattened frame
    is_bytes: bool = False  # the other columns hold only LEVELS, so each takes a byte

    @property
    def value_type(self) -> np.dtype:
        """The columns that are not binary are packed as this type."""
        return np.dtype(np.uint8 if self.is_bytes else np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        """One observation has this shape before it is flattened: (H, W, 3) or (size,)."""
        return self.frame_shape or (self.size,)

    @property
    def chunk_rows(self) -> int:
        """So many observations are stored, and read, together."""
        return FRAME_ROWS if self.frame_shape else OBSERVATION_ROWS

    @property
    def packed_bits_size(self) -> int:
        """One observation's binary columns take so many bytes once they are packed."""
        return math.ceil(self.binary_size / 8)

    def pack(self, observations: np.ndarray) -> PackedObservations:
        """Pack (N, size) float32 observations. Refuse any that would not come back bit for bit."""
        if observations.dtype != np.float32 or observations.shape[1:] != (self.size,):
            raise CraftlineError(
                f"Observations must be float32 and {self.size} wide, "
                f"not {observations.dtype} with shape {observations.shape[1:]}."
            )
        bits = _pack_binary_columns(observations[:, : self.binary_size])
        values = observations[:, self.binary_size :]
        return PackedObservations(bits, _as_bytes(values) if self.is_bytes else values.copy())

    def unpack(self, packed: PackedObservations) -> np.ndarray:
        """Return the (N, size) float32 observations that were packed."""
        observations = np.empty((len(packed.bits), self.size), np.float32)
        observations[:, : self.binary_size] = np.unpackbits(
            packed.bits, axis=1, count=self.binary_size, bitorder="little"
        )
        observations[:, self.binary_size :] = as_floats(packed.values)
        return observations


def _pack_binary_columns(columns: np.ndarray) -> np.ndarray:
    """Pack (N, binary_size) float32 zeros and ones into (N, ceil(binary_size / 8)) uint8."""
    bit_patterns = columns.view(np.uint32)  # so that -0.0, which would come back as 0.0, is refused too
    is_one = bit_patterns == _BIT_PATTERN_OF_ONE
    if np.count_nonzero(is_one) != np.count_nonzero(bit_patterns):
        column = np.argwhere(~is_one & (bit_patterns != 0))[0, 1]
        raise CraftlineError(f"Observation column {column} is neither 0 nor 1. Lower the environment's binary_size.")
    return np.packbits(is_one, axis=1, bitorder="little")


def _as_bytes(values: np.ndarray) -> np.ndarray:
    """Return each float32 value's position in `LEVELS`, as uint8."""
    positions = np.nan_to_num(values * 255).round().clip(0, 255).astype(np.uint8)
    if not np.array_equal(LEVELS[positions].view(np.uint32), values.view(np.uint32)):
        raise CraftlineError("An observation holds a value between two of the 256 levels. Turn off its is_bytes.")
    return positions
