"""A stored torch policy, which is an offline one or an imported one, acts through a `TorchActor`.

An *offline* policy was trained here on a stored dataset, and an *imported* one elsewhere. The checkpoint's *card*
describes its network, and for an imported one names its architecture as `layout`. A *label* is a second input, such as
a language model's hidden state. A *snapshot* is the weights at one point of training.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ops.policies.arms import SecondInput
from ops.policies.card import PolicyCard, snapshot_file
from ops.policies.encoders import Encoder
from ops.policies.imported_networks import ImportedActor
from ops.policies.torch_network import OfflineNetwork
from resources.runtime.devices import torch_device
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors

SMALL_BATCH = 64  # up to this many vectors are run on one thread


@dataclass(frozen=True)
class TorchActor:
    """A `TorchActor` runs a torch network for a `Policy`, with NumPy in and out."""

    network: OfflineNetwork | ImportedActor
    observation_shape: tuple[int, ...]  # as the network takes one
    device: torch.device
    reads_frames: bool

    @torch.no_grad()
    def run(
        self, head: str, observations: np.ndarray, labels: np.ndarray | None, memory: Any
    ) -> tuple[np.ndarray, Any]:
        """Return the `logits` or the `values` of (N, size) observations, and the memory after them, if it has any."""
        label_tensor = None if labels is None else torch.as_tensor(labels, device=self.device)
        inputs = torch.as_tensor(observations.reshape(-1, *self.observation_shape), device=self.device)

        is_little_work = len(inputs) <= SMALL_BATCH and not self.reads_frames
        with _one_thread() if is_little_work else nullcontext():
            if isinstance(self.network, ImportedActor) and self.network.layout == "recurrent":
                memory_tensor = None if memory is None else inputs.new_tensor(memory)
                logits, next_memory = self.network.step(inputs, memory_tensor)
                return logits.cpu().numpy(), next_memory.cpu().numpy()

            outputs = getattr(self.network, head)(inputs, label_tensor)
            return outputs.cpu().numpy(), None


@dataclass(frozen=True)
class EncodedActor:
    """An `EncodedActor` takes raw observations for a network that was trained on an encoder's features."""

    actor: TorchActor
    encoder: Encoder
    has_labels_by_action: bool  # as a teacher's probabilities are, which the network then reads in its own order

    def run(
        self, head: str, observations: np.ndarray, labels: np.ndarray | None, memory: Any
    ) -> tuple[np.ndarray, Any]:
        """Return the `logits`, in the game's order of actions, or the `values` of (N, size) observations."""
        if self.has_labels_by_action:
            labels = self.encoder.in_own_order(labels, observations)
        outputs, memory = self.actor.run(head, self.encoder.features(observations), labels, memory)
        if head == "logits":
            outputs = self.encoder.in_game_order(outputs, observations)
        return outputs, memory


def load_torch_actor(
    checkpoint: Artifact, card: PolicyCard, device_name: str, snapshot: int, encoder: Encoder | None
) -> TorchActor | EncodedActor:
    """Load one snapshot of an offline or imported checkpoint onto a device. Snapshot -1 is the final weights."""
    device = torch_device(device_name)
    arrays = read_tensors(checkpoint, snapshot_file(card, snapshot))
    weights = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    reads_frames = card.frame_shape is not None
    if card.layout:
        observation_shape = card.frame_shape or (card.observation_size,)
        return TorchActor(ImportedActor(card.layout, weights), observation_shape, device, reads_frames)

    network = OfflineNetwork(card.behind(encoder)).to(device)
    network.load_state_dict(weights)
    if device.type == "cpu" and not card.frame_shape:
        network.actor.add_module("observation", _ZeroSkippingLinear(network.actor.observation))
    actor = TorchActor(network, (network.observation_size,), device, reads_frames)
    if encoder:
        return EncodedActor(actor, encoder, has_labels_by_action=card.second_input is SecondInput.TEACHER)
    return actor


@contextmanager
def _one_thread() -> Iterator[None]:
    """Keep torch to one thread. After their work, its others spin, on the cores that the game's next step needs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _ZeroSkippingLinear(nn.Module):
    """A `_ZeroSkippingLinear` is a linear layer that reads only the columns that some row sets, if they are few."""

    def __init__(self, dense: nn.Linear) -> None:
        super().__init__()
        self._weight_by_column = dense.weight.detach().T.contiguous()  # (columns, width)
        self._bias = dense.bias.detach()

    def forward(self, observations: Tensor) -> Tensor:
        is_set = (observations.numpy() != 0).any(axis=0)
        columns = torch.from_numpy(np.flatnonzero(is_set))
        if len(columns) > len(self._weight_by_column) / 2:
            return torch.addmm(self._bias, observations, self._weight_by_column)
        weight = self._weight_by_column.index_select(0, columns)
        return torch.addmm(self._bias, observations.index_select(1, columns), weight)
