"""First layers that train only the observation columns seen so far.

Adam doesn't move a weight before its first gradient, so this equals training all of them. A column that the
data never sets keeps its small starting weights, as it would in a dense layer.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ops.algorithms.offline.sparse_rows import Bags, SparseProduct, SparseRows
from ops.policies.torch_network import Tower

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
