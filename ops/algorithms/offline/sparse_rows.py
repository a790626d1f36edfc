"""Craftax's observations are mostly zeros, so offline training keeps them sparse, and multiplies them as they are.

Of the full game's 8,268 columns a row sets about 300, and two rows mostly set the same ones: lit, no item, grass. So:

- `SparseRows` holds a batch as each row's few differences from one reference row.
- `SeenColumns` gives a network first layers that take such batches, and that train only the columns seen so far.

Adam doesn't move a weight before its first gradient, so this equals training all the columns. One that the data never
sets keeps its small starting weights, as it would in a dense layer.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from ops.policies.torch_network import Tower
from resources.store.observations import ObservationCodec, PackedObservations

VOTERS = 15  # rows that choose the reference. Any choice gives the same product
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")  # torch's names for the state that has its weight's shape


class SparseRows(NamedTuple):
    """`SparseRows` lists the non-zero entries of a matrix with `size + 1` rows, in row order.

    The last row is the reference. An observation is its own row plus the reference.
    """

    rows: np.ndarray  # (entries,) int32
    columns: np.ndarray  # (entries,) int32
    values: np.ndarray  # (entries,) float32
    size: int  # of the batch

    @classmethod
    def of(cls, packed: PackedObservations, codec: ObservationCodec) -> Self:
        """Convert observations from the store's form: binary columns as packed bits, and then the other values."""
        size = len(packed.bits)
        voters = np.unpackbits(packed.bits[:VOTERS], axis=1, bitorder="little")
        reference = 2 * voters.sum(axis=0, dtype=np.uint8) > len(voters)  # the bits that most of them set

        # Flag each bit that differs from the reference, and after those, each value that isn't zero. One search then
        # finds all entries in order.
        differing_bits = packed.bits ^ np.packbits(reference, bitorder="little")
        nonzero_values = np.packbits(packed.values != 0, axis=1, bitorder="little")
        rows, flags = _set_bits(np.hstack([differing_bits, nonzero_values]))

        # A differing bit is +1 where the reference lacks it, and -1 where the reference has it.
        values = (1 - 2 * reference.astype(np.float32)).take(flags, mode="clip")
        columns = flags  # which is right for the bits. The values' entries are corrected next
        value_entries = np.flatnonzero(flags >= len(reference))
        value_numbers = flags[value_entries] - len(reference)
        values[value_entries] = packed.values.take(rows[value_entries] * packed.values.shape[1] + value_numbers)
        columns[value_entries] = value_numbers + codec.binary_size

        reference_columns = np.flatnonzero(reference)
        return cls(
            rows=np.concatenate([rows, np.full(len(reference_columns), size)], dtype=np.int32),
            columns=np.concatenate([columns, reference_columns], dtype=np.int32),
            values=np.concatenate([values, np.ones(len(reference_columns), np.float32)]),
            size=size,
        )

    def dense(self, width: int) -> np.ndarray:
        """Return the observations as a (size, width) array."""
        matrix = np.zeros((self.size + 1, width), np.float32)
        matrix[self.rows, self.columns] = self.values
        observations = matrix[:-1]
        observations += matrix[-1]
        return observations

    def dense_on(self, device: torch.device, width: int) -> Tensor:
        """Return the observations as a (size, width) tensor. Only the non-zero entries are sent to the device."""
        places = self.rows.astype(np.int64) * width + self.columns
        matrix = torch.zeros(self.size + 1, width, device=device)
        matrix.view(-1).scatter_(0, send(places, device), send(self.values, device))
        return matrix[:-1] + matrix[-1]


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Return an array as a tensor on a device, without waiting for the work that the device has yet to do."""
    return torch.as_tensor(array).to(device, non_blocking=True)


def _set_bits(packed_bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the column of each set bit in (rows, bytes) little-endian bits, in row order."""
    # Most bytes are zero, so only the others are unpacked.
    nonzero_bytes = np.flatnonzero(packed_bits != 0).astype(np.int32)
    unpacked = np.unpackbits(packed_bits.take(nonzero_bytes), bitorder="little")
    places = np.flatnonzero(unpacked.view(bool)).astype(np.int32)
    flat_positions = 8 * nonzero_bytes.take(places >> 3) + (places & 7)  # its byte, and its bit in that byte

    bits_per_row = 8 * packed_bits.shape[1]
    rows = flat_positions // bits_per_row
    return rows, flat_positions - rows * bits_per_row  # far quicker than `divmod`


class _SparseMatrix(NamedTuple):
    """A `_SparseMatrix` is on the device, by rows, as `embedding_bag` takes it."""

    columns: Tensor  # (entries,)
    row_starts: Tensor  # (rows,): each row's first entry
    values: Tensor  # (entries,)

    @classmethod
    def of(
        cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, row_count: int, device: torch.device
    ) -> Self:
        """Make one from entries that are sorted by row."""
        row_starts = np.searchsorted(rows, np.arange(row_count, dtype=rows.dtype)).astype(np.int32)
        return cls(*(torch.as_tensor(array, device=device) for array in (columns, row_starts, values)))

    def times(self, dense: Tensor) -> Tensor:
        """Return the (rows, width) product with a (columns, width) matrix, without gradients."""
        return embedding_bag(self.columns, dense.detach(), self.row_starts, mode="sum", per_sample_weights=self.values)


class SparseBatch(NamedTuple):
    """A `SparseBatch` holds `SparseRows` on the device, as the sparse first layers take them."""

    matrix: _SparseMatrix  # (size + 1, seen columns)
    transposed: _SparseMatrix | None  # only where gradients are wanted


class _SparseProduct(torch.autograd.Function):
    """`_SparseProduct` multiplies sparse observations by a layer's weight.

    Its gradient is the transposed product. `embedding_bag`'s own is several times slower.
    """

    @staticmethod
    def forward(context: Any, weight: Tensor, matrix: _SparseMatrix, transposed: _SparseMatrix | None) -> Tensor:
        context.transposed = transposed
        products = matrix.times(weight)
        return products[:-1] + products[-1]  # each row's own, plus the reference's

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        reference_gradient = gradient.sum(dim=0, keepdim=True)  # it is a part of every row
        return context.transposed.times(torch.cat([gradient, reference_gradient])), None, None


class SparseLinear(nn.Module):
    """A `SparseLinear` takes the place of a linear layer, and has a trainable row for each column seen so far."""

    def __init__(self, dense: nn.Linear) -> None:
        super().__init__()
        self.dense_weight = dense.weight.detach()  # (width, all columns); it is out of date for the seen ones
        no_columns = self.dense_weight.new_empty(0, dense.out_features)
        self.weight = nn.Parameter(no_columns, dense.weight.requires_grad)  # (seen columns, width)
        self.bias = dense.bias

    def forward(self, batch: SparseBatch) -> Tensor:
        """Return the layer's (size, width) outputs."""
        return _SparseProduct.apply(self.weight, batch.matrix, batch.transposed) + self.bias


class SeenColumns:
    """`SeenColumns` replaces the first layer of each of a network's towers, and grows them as new columns appear.

    A *tower* is one stack of layers, such as the actor or the critic.
    """

    def __init__(self, network: nn.Module) -> None:
        self.layers: dict[str, SparseLinear] = {}  # by the name of the weight
        towers = {name: module for name, module in network.named_modules() if isinstance(module, Tower)}
        for name, tower in towers.items():
            layer = SparseLinear(tower.observation)
            tower.add_module("observation", layer)
            self.layers[f"{name}.observation.weight"] = layer

        dense_weight = next(iter(self.layers.values())).dense_weight  # all have the same shape and device
        self._device = dense_weight.device
        self._columns = np.empty(0, np.int64)  # those seen, in the order of the layers' rows
        self._row_of_column = np.full(dense_weight.shape[1], -1, np.int32)  # -1 until it is seen

    def admit(self, columns: np.ndarray, optimiser: torch.optim.Optimizer) -> None:
        """Give every layer, and the optimiser's state, a row for each of these columns that is new."""
        new_columns = np.unique(columns[self._row_of_column[columns] < 0]).astype(np.int64)
        if not len(new_columns):
            return

        self._row_of_column[new_columns] = len(self._columns) + np.arange(len(new_columns))
        self._columns = np.concatenate([self._columns, new_columns])
        for layer in self.layers.values():
            _add_rows(layer, new_columns, optimiser)

    def to_device(self, observations: SparseRows) -> SparseBatch:
        """Return observations as the layers take them. Every one of their columns must have been admitted."""
        rows = observations.rows
        columns = self._row_of_column[observations.columns]  # numbered among the seen ones
        values = observations.values
        matrix = _SparseMatrix.of(rows, columns, values, observations.size + 1, self._device)
        if not torch.is_grad_enabled():
            return SparseBatch(matrix, None)

        smallest_type = np.min_scalar_type(len(self._row_of_column))  # NumPy sorts 16 bits by radix
        order = np.argsort(columns.astype(smallest_type), kind="stable")
        transposed = _SparseMatrix.of(columns[order], rows[order], values[order], len(self._columns), self._device)
        return SparseBatch(matrix, transposed)

    def is_narrow(self, weight_name: str, tensor: Tensor) -> bool:
        """Say whether this weight, or this part of Adam's state for it, is held with only the seen columns."""
        return weight_name in self.layers and tensor.ndim > 0  # Adam's step count is a scalar

    def widen(self, rows: Tensor, unseen: Tensor) -> Tensor:
        """Turn (seen columns, width) into a dense layer's (width, all columns), with the rest from `unseen`."""
        dense = unseen.clone()
        dense[:, self._columns] = rows.T
        return dense

    def narrow(self, dense: Tensor) -> Tensor:
        """Turn a dense layer's (width, all columns) into (seen columns, width)."""
        return dense[:, self._columns].T.contiguous()


def _add_rows(layer: SparseLinear, new_columns: np.ndarray, optimiser: torch.optim.Optimizer) -> None:
    """Replace a layer's weight, in the optimiser too, with one that has these columns' starting weights appended."""
    old_weight = layer.weight
    new_rows = layer.dense_weight[:, new_columns].T
    layer.weight = nn.Parameter(torch.cat([old_weight.detach(), new_rows]), old_weight.requires_grad)

    [group] = optimiser.param_groups
    group["params"] = [layer.weight if parameter is old_weight else parameter for parameter in group["params"]]
    adam_state = optimiser.state.pop(old_weight, None)
    if adam_state:
        moments = {name: torch.cat([adam_state[name], torch.zeros_like(new_rows)]) for name in ADAM_MOMENTS}
        optimiser.state[layer.weight] = adam_state | moments
