"""Acting with a stored offline policy."""

from collections.abc import Callable

import numpy as np
import torch

from ops.offline.network import OfflineNetwork
from ops.policies.card import WEIGHTS, PolicyCard
from resources.devices import torch_device
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors


def load_offline_actor(
    checkpoint: Artifact, card: PolicyCard, device: str
) -> Callable[[np.ndarray, np.ndarray | None], np.ndarray]:
    network, target = OfflineNetwork(card), torch_device(device)
    network.load_state_dict({name: torch.tensor(array) for name, array in read_tensors(checkpoint, WEIGHTS).items()})
    network.to(target)

    @torch.no_grad()
    def act(observations: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
        on_device = None if labels is None else torch.as_tensor(labels, device=target)
        return network.logits(torch.as_tensor(observations, device=target), on_device).cpu().numpy()

    return act
