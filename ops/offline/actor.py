"""Acting with a stored torch policy: an offline one, or an imported one."""

from collections.abc import Callable

import numpy as np
import torch

from ops.imports.layouts import OldActor
from ops.offline.network import OfflineNetwork
from ops.policies.card import PolicyCard, snapshot_file
from resources.devices import torch_device
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors


def load_offline_actor(
    checkpoint: Artifact, card: PolicyCard, device: str, snapshot: int
) -> Callable[[np.ndarray, np.ndarray | None], np.ndarray]:
    target, arrays = torch_device(device), read_tensors(checkpoint, snapshot_file(card, snapshot))
    weights = {name: torch.tensor(array, device=target) for name, array in arrays.items()}
    network: OfflineNetwork | OldActor
    if card.layout:
        network, shape = OldActor(card.layout, weights), card.frame_shape or (card.observation_size,)
    else:
        network, shape = OfflineNetwork(card).to(target), (card.observation_size,)
        network.load_state_dict(weights)

    @torch.no_grad()
    def act(observations: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
        on_device = None if labels is None else torch.as_tensor(labels, device=target)
        return network.logits(torch.as_tensor(observations.reshape(-1, *shape), device=target), on_device).cpu().numpy()

    return act
