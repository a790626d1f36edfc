"""Observations as their few differences from one reference row, and products with them.

Of the full game's 8,268 columns a row sets about 300, and two rows mostly set the same ones: lit, no item, grass.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from ops.policies.torch_network import Tower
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


# First layers that train only the observation columns seen so far.
# Adam doesn't move a weight before its first gradient, so this equals training all of them. A column that the data
# never sets keeps its small starting weights, as it would in a dense layer.


MOMENTS = ("exp_avg", "exp_avg_sq")


class SparseLinear(nn.Module):
    def __init__(self, dense: nn.Linear) -> None:
        super().__init__()
        self.start = dense.weight.detach()  # (width, all columns), and `weight` is (seen columns, width)
        self.weight = nn.Parameter(self.start.new_empty(0, dense.out_features), dense.weight.requires_grad)
        self.bias = dense.bias

    def forward(self, bags: tuple[Bags, Bags | None]) -> Tensor:
        return SparseProduct.apply(self.weight, *bags) + self.bias


class SeenColumns:
    """Takes the place of the network's first layers."""

    def __init__(self, network: nn.Module) -> None:
        self.layers: dict[str, SparseLinear] = {}  # by the name of the weight
        for name, tower in [(name, part) for name, part in network.named_modules() if isinstance(part, Tower)]:
            layer = self.layers[f"{name}.observation.weight"] = SparseLinear(tower.observation)
            tower.add_module("observation", layer)
        start = layer.start
        self._device = start.device
        self._columns = np.empty(0, np.int64)
        self._places = np.full(start.shape[1], -1, np.int32)

    def admit(self, columns: np.ndarray, optimiser: torch.optim.Optimizer) -> None:
        new = np.unique(columns[self._places[columns] < 0]).astype(np.int64)
        if not len(new):
            return
        self._places[new] = len(self._columns) + np.arange(len(new))
        self._columns = np.concatenate([self._columns, new])
        for layer in self.layers.values():
            old, added = layer.weight, layer.start[:, new].T
            layer.weight = nn.Parameter(torch.cat([old.detach(), added]), old.requires_grad)
            [group] = optimiser.param_groups
            group["params"] = [layer.weight if parameter is old else parameter for parameter in group["params"]]
            if state := optimiser.state.pop(old, None):
                grown = {name: torch.cat([state[name], torch.zeros_like(added)]) for name in MOMENTS}
                optimiser.state[layer.weight] = state | grown

    def bags(self, observations: SparseRows) -> tuple[Bags, Bags | None]:
        """By row, and if gradients are wanted by column. Every column must have been admitted."""
        rows = observations.rows
        places = self._places[observations.columns]
        values = observations.values
        by_row = Bags.of(rows, places, values, observations.size + 1, self._device)
        if not torch.is_grad_enabled():
            return by_row, None
        order = np.argsort(places.astype(np.min_scalar_type(len(self._places))), kind="stable")  # 16 bits sort by radix
        return by_row, Bags.of(places[order], rows[order], values[order], len(self._columns), self._device)

    def widen(self, rows: Tensor, others: Tensor) -> Tensor:
        """From (seen columns, width) to a dense layer's (width, all columns)."""
        whole = others.clone()
        whole[:, self._columns] = rows.T
        return whole

    def narrow(self, whole: Tensor) -> Tensor:
        return whole[:, self._columns].T.contiguous()
