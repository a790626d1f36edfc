"""Three ways to say what a step was worth. AWR's value network regresses on that, and the rest is the advantage."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor, nn

from ops.algorithms.offline.batches import Batch, EpisodeBuffer, Inputs
from ops.algorithms.offline.settings import TrainingSettings
from ops.policies.torch_network import OfflineNetwork

OnDevice = Callable[[Inputs], tuple[Any, Tensor | None]]

MAX_STEPS_PER_ITERATION = 200  # the value network's, in the AWR paper
VALUES_AT_ONCE = 256


class Critic(nn.Module):
    """Monte Carlo: the episode's own return, and where it was stopped, the value of its last observation.

    A subclass's modules and buffers are trained and saved with the network, and left out of the checkpoint.
    """

    def __init__(self, network: OfflineNetwork, settings: TrainingSettings, on_device: OnDevice) -> None:
        super().__init__()
        self._values, self._normalised = network.values, network.normalised
        self._settings, self._on_device = settings, on_device
        self._device = network.critic.output.weight.device

    def targets(self, batch: Batch) -> Tensor:
        targets = self._tensor(batch.return_to_go).clone()
        if len(batch.last_index):
            discounts = self._tensor(batch.bootstrap_discount)
            last_values = self._values(*self._on_device(batch.last_inputs))
            unfinished = discounts > 0
            targets[unfinished] += discounts[unfinished] * last_values[self._tensor(batch.last_index)]
        return targets

    def prepare(self, batch: Batch) -> None:
        """Before each gradient step, without gradients."""

    def loss(self, batch: Batch, advantages: Tensor) -> Tensor:
        return 0.5 * advantages.square().mean()

    def _run(self, tower: nn.Module, inputs: Inputs) -> Tensor:
        observations, labels = self._on_device(inputs)
        return tower(observations, self._normalised(labels))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self._device)


class TdLambdaCritic(Critic):
    """TD(lambda), as in the AWR paper: an iteration's returns come from the value network of the one before."""

    steps: Tensor

    def __init__(self, network: OfflineNetwork, settings: TrainingSettings, on_device: OnDevice) -> None:
        super().__init__(network, settings, on_device)
        self.previous = copy.deepcopy(network.critic).requires_grad_(False)
        self.register_buffer("steps", torch.tensor(0))  # into this iteration
        self._latest = network.critic.state_dict
        self._returns: weakref.WeakKeyDictionary[EpisodeBuffer, np.ndarray] = weakref.WeakKeyDictionary()

    def targets(self, batch: Batch) -> Tensor:
        buffer, steps = batch.source
        if buffer not in self._returns:
            self._returns[buffer] = self._lambda_returns(buffer)
        return self._tensor(self._returns[buffer][steps])

    def prepare(self, batch: Batch) -> None:
        # No more than one pass, or a small dataset's values would hardly travel.
        if self.steps >= min(len(batch.source[0]) / self._settings.batch_size, MAX_STEPS_PER_ITERATION):
            self.previous.load_state_dict(self._latest())
            self.steps.zero_()
            self._returns.clear()
        self.steps += 1

    def _lambda_returns(self, buffer: EpisodeBuffer) -> np.ndarray:
        steps = np.arange(len(buffer.rewards))
        parts = np.split(steps, steps[VALUES_AT_ONCE::VALUES_AT_ONCE])
        values = torch.cat([self._run(self.previous, buffer.outcomes(part).next_inputs)[:, 0] for part in parts])
        returns = lambda_returns(
            buffer.rewards,
            values.cpu().numpy(),
            buffer.lengths,
            buffer.is_terminated,
            buffer.gamma,
            self._settings.td_lambda,
        )
        return returns.astype(np.float32)


def lambda_returns(
    rewards: np.ndarray,
    next_values: np.ndarray,
    lengths: np.ndarray,
    terminated: np.ndarray,
    gamma: float,
    decay: float,
) -> np.ndarray:
    """G = r + gamma * ((1 - decay) * V' + decay * G'), over episodes that are laid end to end."""
    ends = np.cumsum(lengths)
    shares = np.full(len(rewards), 1 - decay)
    shares[ends - 1] = ~terminated
    episodes = np.split(rewards + gamma * shares * next_values, ends[:-1])
    return np.concatenate([lfilter([1.0], [1.0, -gamma * decay], own[::-1])[::-1] for own in episodes])


class IqlCritic(Critic):
    """Implicit Q-learning (Kostrikov et al., 2021).

    Values are an upper expectile of Q, so a step is worth the better continuations of any episode, not only its own.
    """

    def __init__(self, network: OfflineNetwork, settings: TrainingSettings, on_device: OnDevice) -> None:
        super().__init__(network, settings, on_device)
        self.twins = nn.ModuleList(network.new_tower(network.action_count) for _ in range(2))
        self.slow_twins = copy.deepcopy(self.twins).requires_grad_(False)

    def targets(self, batch: Batch) -> Tensor:
        return self._q_values(self.slow_twins, batch).amin(dim=0)

    def prepare(self, batch: Batch) -> None:
        for slow, own in zip(self.slow_twins.parameters(), self.twins.parameters(), strict=True):
            slow.lerp_(own, self._settings.target_rate)
        buffer, steps = batch.source
        rewards, next_inputs, terminated, _ = buffer.outcomes(steps)
        later = self._values(*self._on_device(next_inputs))
        self._backups = self._tensor(rewards) + buffer.gamma * later.masked_fill(self._tensor(terminated), 0)

    def loss(self, batch: Batch, advantages: Tensor) -> Tensor:
        weights = (self._settings.expectile - (advantages < 0).float()).abs()
        errors = self._q_values(self.twins, batch) - self._backups
        return (weights * advantages.square()).mean() + errors.square().mean(dim=1).sum()

    def _q_values(self, twins: nn.ModuleList, batch: Batch) -> Tensor:
        """(2, N), of the actions taken."""
        (observations, labels), actions = self._on_device(batch.inputs), self._tensor(batch.actions)[:, None]
        return torch.stack([twin(observations, self._normalised(labels)).gather(1, actions)[:, 0] for twin in twins])


CRITICS = {"monte_carlo": Critic, "td_lambda": TdLambdaCritic, "iql": IqlCritic}
