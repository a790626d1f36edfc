"""A user's own offline learner is a subclass of `Learner`, and gets its batches as `Transitions`.

The setting `awr.learner` names the subclass, which then trains each *arm*, or agent that the study compares, in place
of AWR. Some arms read a *label* beside each observation: a vector such as a language model's hidden state.
"""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from ops.algorithms.offline.settings import TrainingSettings
from ops.policies.torch_network import OfflineNetwork


class Transitions(NamedTuple):
    """`Transitions` holds a batch of N steps, with a row for each, on the network's device."""

    observations: Tensor  # (N, size) float32; a frame is flattened
    labels: Tensor | None  # (N, width), raw: the arm's second input, if it has one
    actions: Tensor  # (N,) int64
    rewards: Tensor  # (N,)
    next_observations: Tensor  # (N, size): the episode's last one, if it has just ended
    next_labels: Tensor | None  # (N, width)
    terminated: Tensor  # (N,) bool: nothing follows
    truncated: Tensor  # (N,) bool: a time limit or the recording's end, so the future still has value
    returns: Tensor  # (N,): the discounted rewards from this step to the end of the stored episode
    gamma: float  # the discount of `returns`


class Learner(nn.Module):
    """A `Learner` trains the `network` that it is given, whose `logits` are then the policy.

    Its attributes are saved, and restored on resuming. Make each of them in `__init__`.
    """

    is_greedy = False  # set it where `logits` are action values, which can't be sampled from

    def __init__(self, network: OfflineNetwork, settings: TrainingSettings) -> None:
        super().__init__()
        self.network = network
        self.settings = settings

    def update(self, batch: Transitions) -> Mapping[str, Tensor | float]:
        """Take one gradient step, and return the numbers to track, such as its losses."""
        raise NotImplementedError
