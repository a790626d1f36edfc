"""Acting with a stored torch policy: an offline one, or an imported one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ops.policies.card import PolicyCard, snapshot_file
from ops.policies.imported_networks import ImportedActor
from ops.policies.torch_network import OfflineNetwork
from resources.runtime.devices import torch_device
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors

SMALL_BATCH = 64


@dataclass(frozen=True)
class TorchActor:
    network: OfflineNetwork | ImportedActor
    shape: tuple[int, ...]
    device: torch.device
    reads_frames: bool

    @torch.no_grad()
    def run(
        self, head: str, observations: np.ndarray, labels: np.ndarray | None, memory: Any
    ) -> tuple[np.ndarray, Any]:
        on_device = None if labels is None else torch.as_tensor(labels, device=self.device)
        inputs = torch.as_tensor(observations.reshape(-1, *self.shape), device=self.device)
        with _one_thread() if len(inputs) <= SMALL_BATCH and not self.reads_frames else nullcontext():
            if isinstance(self.network, ImportedActor) and self.network.layout == "recurrent":
                logits, after = self.network.step(inputs, None if memory is None else inputs.new_tensor(memory))
                return logits.cpu().numpy(), after.cpu().numpy()
            return getattr(self.network, head)(inputs, on_device).cpu().numpy(), None


def load_offline_actor(checkpoint: Artifact, card: PolicyCard, device: str, snapshot: int) -> TorchActor:
    target = torch_device(device)
    arrays = read_tensors(checkpoint, snapshot_file(card, snapshot))
    weights = {name: torch.tensor(array, device=target) for name, array in arrays.items()}
    network: OfflineNetwork | ImportedActor
    if card.layout:
        network = ImportedActor(card.layout, weights)
        shape = card.frame_shape or (card.observation_size,)
    else:
        network = OfflineNetwork(card).to(target)
        shape = (card.observation_size,)
        network.load_state_dict(weights)
        if target.type == "cpu" and not card.frame_shape:
            network.actor.add_module("observation", _SkipsZeros(network.actor.observation))
    return TorchActor(network, shape, target, reads_frames=card.frame_shape is not None)


@contextmanager
def _one_thread() -> Iterator[None]:
    """After their work, torch's other threads spin, on the cores that the game's next step needs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _SkipsZeros(nn.Module):
    """A linear layer that reads only the columns that some row sets, if they are few."""

    def __init__(self, dense: nn.Linear) -> None:
        super().__init__()
        self._rows = dense.weight.detach().T.contiguous()
        self._bias = dense.bias.detach()

    def forward(self, observations: Tensor) -> Tensor:
        columns = torch.from_numpy(np.flatnonzero((observations.numpy() != 0).any(axis=0)))
        if len(columns) > len(self._rows) / 2:
            return torch.addmm(self._bias, observations, self._rows)
        return torch.addmm(self._bias, observations.index_select(1, columns), self._rows.index_select(0, columns))
