"""The base class of a user's own offline learner, and the batches that it gets."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from ops.algorithms.offline.settings import TrainingSettings
from ops.policies.torch_network import OfflineNetwork


class Transitions(NamedTuple):
    """A row for each step, on the network's device."""

    observations: Tensor  # (N, size) float32; a frame is flattened
    labels: Tensor | None  # (N, width), raw: the arm's second input, if it has one
    actions: Tensor  # (N,) int64
    rewards: Tensor
    next_observations: Tensor  # the episode's last one, if it has just ended
    next_labels: Tensor | None
    terminated: Tensor  # bool: nothing follows
    truncated: Tensor  # bool: a time limit or the recording's end, so the future still has value
    returns: Tensor  # the discounted rewards from this step to the end of the stored episode
    gamma: float


class Learner(nn.Module):
    """It trains `network`, whose `logits` are then the policy.

    Its attributes are saved, and restored on resuming. Make each of them in `__init__`.
    """

    is_greedy = False  # set it where `logits` are action values, which can't be sampled from

    def __init__(self, network: OfflineNetwork, settings: TrainingSettings) -> None:
        super().__init__()
        self.network, self.settings = network, settings

    def update(self, batch: Transitions) -> Mapping[str, Tensor | float]:
        """One gradient step. Returns the numbers to track, such as its losses."""
        raise NotImplementedError
