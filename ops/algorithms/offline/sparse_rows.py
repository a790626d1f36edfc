"""Observations as their few differences from one reference row, and products with them.

Of the full game's 8,268 columns a row sets about 300, and two rows mostly set the same ones: lit, no item, grass.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from resources.store.observations import ObservationCodec, Packed

VOTERS = 15  # rows that choose the reference. Any choice gives the same product


class SparseRows(NamedTuple):
    """The entries of a matrix with `size + 1` rows, in row order. An observation is its own row plus the last."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    size: int  # of the batch

    @classmethod
    def of(cls, packed: Packed, codec: ObservationCodec) -> Self:
        size = len(packed.bits)
        voters = np.unpackbits(packed.bits[:VOTERS], axis=1, bitorder="little")
        reference = 2 * voters.sum(axis=0, dtype=np.uint8) > len(voters)
        reference_bits = np.packbits(reference, bitorder="little")
        # Each value gets a bit of its own, after the others, so that one search finds all entries in order.
        flags = np.hstack([packed.bits ^ reference_bits, np.packbits(packed.values != 0, axis=1, bitorder="little")])
        changed = np.flatnonzero(flags != 0).astype(np.int32)
        bits = np.flatnonzero(np.unpackbits(flags.take(changed), bitorder="little").view(bool)).astype(np.int32)
        entries = 8 * changed.take(bits >> 3) + (bits & 7)
        rows = entries // (8 * flags.shape[1])  # with the product below, far quicker than `divmod`
        places = entries - rows * (8 * flags.shape[1])
        values = (1 - 2 * reference.astype(np.float32)).take(places, mode="clip")
        of_values = np.flatnonzero(places >= len(reference))
        columns = places[of_values] - len(reference)
        values[of_values] = packed.values.take(rows[of_values] * packed.values.shape[1] + columns)
        places[of_values] = columns + codec.binary_size
        shared = np.flatnonzero(reference)
        return cls(
            np.concatenate([rows, np.full(len(shared), size)], dtype=np.int32),
            np.concatenate([places, shared], dtype=np.int32),
            np.concatenate([values, np.ones(len(shared), np.float32)]),
            size,
        )

    def dense(self, width: int) -> np.ndarray:
        rows = np.zeros((self.size + 1, width), np.float32)
        rows[self.rows, self.columns] = self.values
        return np.add(rows[:-1], rows[-1], out=rows[:-1])


class Bags(NamedTuple):
    """A sparse matrix by rows, as `embedding_bag` takes it."""

    members: Tensor
    starts: Tensor
    values: Tensor

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, count: int, device: torch.device) -> Self:
        """`rows` are sorted."""
        starts = np.searchsorted(rows, np.arange(count, dtype=rows.dtype)).astype(np.int32)
        return cls(*(torch.as_tensor(array, device=device) for array in (columns, starts, values)))

    def times(self, matrix: Tensor) -> Tensor:
        return embedding_bag(self.members, matrix.detach(), self.starts, mode="sum", per_sample_weights=self.values)


class SparseProduct(torch.autograd.Function):
    """The gradient is the transposed product. `embedding_bag`'s own is several times slower."""

    @staticmethod
    def forward(context: Any, weight: Tensor, by_row: Bags, by_column: Bags | None) -> Tensor:
        context.by_column = by_column
        sums = by_row.times(weight)
        return sums[:-1] + sums[-1]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.by_column.times(torch.cat([gradient, gradient.sum(dim=0, keepdim=True)])), None, None
