"""Advantage-weighted regression (Peng et al., 2019), on a fixed dataset.

`AwrLearner.learn` is one pass of the paper's Algorithm 1: the value network regresses on the critic's targets, and the
actor copies the dataset's actions with weights exp(advantage / beta). Behaviour cloning is the same with every weight
1. `training` repeats it.
"""

import copy
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor, nn

from ops.algorithms.offline.batches import Batch, EpisodeBuffer, Inputs
from ops.algorithms.offline.settings import AwrRecipe, TrainingSettings
from ops.algorithms.offline.sparse_rows import MOMENTS, SeenColumns
from ops.algorithms.offline.training import EarlyStopping, Weights
from ops.policies.torch_network import OfflineNetwork
from ops.settings import AUTO

# Three ways to say what a step was worth. AWR's value network regresses on that, and the rest is the advantage.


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


# What is logged of the offline learner, summed over many batches.


class Assessment(NamedTuple):
    """One value for each step of a batch."""

    log_probs: Tensor
    targets: Tensor
    advantages: Tensor  # targets minus the critic's values
    weights: Tensor
    is_clipped: Tensor


class RunningMetrics:
    """Sums of an assessment's fields and of their squares. They stay on the device until they are read."""

    def __init__(self, device: torch.device, *, with_beta: bool = False) -> None:
        """`with_beta` also gives the temperature that `auto` chose."""
        self._with_beta = with_beta
        self.sums = torch.zeros(2, 1 + len(Assessment._fields), dtype=torch.float64, device=device)

    @torch.no_grad()
    def add(self, assessment: Assessment) -> None:
        columns = torch.stack([torch.ones_like(assessment.weights), *assessment], dim=1).double()
        self.sums += torch.stack([columns.sum(dim=0), columns.square().sum(dim=0)])

    def take(self) -> dict[str, float | None]:
        """The metrics since the last call. One that is undefined is None."""
        sums = self.sums.cpu().numpy()
        means, squares = (dict(zip(Assessment._fields, row[1:] / sums[0, 0], strict=True)) for row in sums)
        self.sums.zero_()
        target_variance, error_variance = (squares[name] - means[name] ** 2 for name in ("targets", "advantages"))
        has_spread = target_variance > np.finfo(np.float32).eps * squares["targets"]
        return {
            "negative_log_likelihood": float(-means["log_probs"]),
            "critic_loss": float(squares["advantages"]),
            "explained_variance": float(1 - error_variance / target_variance) if has_spread else None,
            "effective_sample_share": float(means["weights"] ** 2 / squares["weights"]) if squares["weights"] else None,
            "clipped_share": float(means["is_clipped"]),
            **({"beta": float(np.sqrt(max(error_variance, 0)))} if self._with_beta else {}),
        }


MIN_BETA = 1e-8
_HELPERS = "helpers"  # the critic's own towers, in the network


class AwrLearner:
    def __init__(
        self,
        network: OfflineNetwork,
        settings: TrainingSettings,
        weighted: bool,
        device: torch.device,
        *,
        sparse: bool = False,
    ) -> None:
        """`sparse` says that observations will come as `SparseRows`."""
        self.network = network.to(device)
        self._settings, self._weighted, self.device = settings, weighted, device
        self._critic = CRITICS[settings.critic](network, settings, self._on_device).to(device)
        network.add_module(_HELPERS, self._critic)
        self._seen = SeenColumns(network) if sparse else None
        self._optimiser = torch.optim.Adam(network.parameters(), settings.learning_rate, fused=True)

    def learn(self, batch: Batch) -> Assessment:
        with torch.no_grad():
            self._critic.prepare(batch)
        assessment = self.assess(batch)
        actor_loss = -(assessment.weights * assessment.log_probs).mean()
        self._descend(actor_loss + self._critic.loss(batch, assessment.advantages))
        return assessment

    def clone(self, batch: Batch) -> None:
        """A step of the actor alone, with every weight 1."""
        self._descend(-self._log_probs(self._on_device(batch.inputs), batch).mean())

    def assess(self, batch: Batch) -> Assessment:
        with torch.no_grad():
            targets = self._critic.targets(batch)  # first, since it may admit columns
        inputs = self._on_device(batch.inputs)
        advantages = targets - self.network.values(*inputs)
        return Assessment(self._log_probs(inputs, batch), targets, advantages, *self.weigh(advantages.detach()))

    def weigh(self, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """Each step's weight, and whether it was clipped."""
        if not self._weighted:
            return torch.ones_like(advantages), torch.zeros_like(advantages)
        if (beta := self._settings.beta) == "auto":
            # Centred as well, or a critic that has yet to reach the returns' level would clip every weight.
            spread, mean = torch.std_mean(advantages, correction=0)
            exponents = (advantages - mean) / (spread + MIN_BETA)
        else:
            exponents = advantages / beta
        limit = math.log(self._settings.max_weight)
        return exponents.clamp(max=limit).exp(), (exponents > limit).float()

    def weights(self) -> dict[str, np.ndarray]:
        """Those of the dense network."""
        return {name: self._dense(name, t) for name, t in self.network.state_dict().items() if _HELPERS not in name}

    def state_dict(self) -> dict[str, np.ndarray]:
        """Everything that `load_state_dict` needs."""
        return {name: self._dense(name, tensor) for name, tensor in self.network.state_dict().items()} | {
            f"adam/{number}/{kind}": self._dense(name, tensor, kind)
            for number, (name, parameter) in enumerate(self.network.named_parameters())
            for kind, tensor in self._optimiser.state.get(parameter, {}).items()
        }

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        names = [name for name, _ in self.network.named_parameters()]
        if self._seen:
            for name, layer in self._seen.layers.items():
                layer.start = torch.tensor(arrays[name], device=self.device)
            keys = [f"adam/{names.index(name)}/{kind}" for name in self._seen.layers for kind in MOMENTS]
            moments = [arrays[key] for key in keys if key in arrays]  # a frozen copy has none
            self._seen.admit(np.flatnonzero(np.any(moments, axis=(0, 1))), self._optimiser)
        self.network.load_state_dict({name: self._held(name, arrays[name]) for name in self.network.state_dict()})
        state = self._optimiser.state_dict()
        for key, array in arrays.items():
            if key.startswith("adam/"):
                _, number, kind = key.split("/")
                state["state"].setdefault(int(number), {})[kind] = self._held(names[int(number)], array)
        self._optimiser.load_state_dict(state)

    def _log_probs(self, inputs: tuple[Any, Tensor | None], batch: Batch) -> Tensor:
        return self.network.logits(*inputs).log_softmax(dim=1).gather(1, self._tensor(batch.actions)[:, None])[:, 0]

    def _descend(self, loss: Tensor) -> None:
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()

    def _dense(self, name: str, tensor: Tensor, moment: str | None = None) -> np.ndarray:
        if self._seen and name in self._seen.layers and tensor.ndim:
            start = self._seen.layers[name].start
            tensor = self._seen.widen(tensor, torch.zeros_like(start) if moment else start)
        return tensor.cpu().numpy()

    def _held(self, name: str, array: np.ndarray) -> Tensor:
        """The reverse of `_dense`."""
        tensor = torch.tensor(array)
        return self._seen.narrow(tensor) if self._seen and name in self._seen.layers and tensor.ndim else tensor

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def _on_device(self, inputs: Inputs) -> tuple[Any, Tensor | None]:
        labels = None if inputs.labels is None else self._tensor(inputs.labels)
        if isinstance(inputs.observations, np.ndarray):
            return self._tensor(inputs.observations), labels
        assert self._seen, "sparse observations need a sparse learner"
        self._seen.admit(inputs.observations.columns, self._optimiser)
        return self._seen.bags(inputs.observations), labels


# AWR as the training loop sees it: with its running metrics, its held-out checks and its early stopping.


class MonitoredAwr:
    def __init__(self, learner: AwrLearner, recipe: AwrRecipe, stopping: EarlyStopping | None) -> None:
        self._learner, self._stopping, self._values_every = learner, stopping, recipe.values_every
        self._tally = RunningMetrics(learner.device, with_beta=recipe.awr.beta == AUTO)

    def learn(self, batch: Batch, step: int, is_checked: bool) -> None:
        if is_checked or (step - 1) % self._values_every == 0:
            self._tally.add(self._learner.learn(batch))
        else:
            self._learner.clone(batch)

    @torch.no_grad()
    def check(self, step: int, validation: EpisodeBuffer) -> dict[str, float | None]:
        # As one batch, though it is computed in parts.
        whole = Assessment(*map(torch.cat, zip(*map(self._learner.assess, validation.in_order()), strict=True)))
        weights, is_clipped = self._learner.weigh(whole.advantages)
        (held_out := RunningMetrics(self._learner.device)).add(whole._replace(weights=weights, is_clipped=is_clipped))
        if self._stopping:
            self._stopping.check(step, whole.log_probs.cpu().numpy(), weights.cpu().numpy(), self._learner.weights)
        return self._tally.take() | {f"validation_{name}": value for name, value in held_out.take().items()}

    def should_stop(self, step: int) -> bool:
        return self._stopping is not None and self._stopping.should_stop(step)

    def kept(self, step: int) -> tuple[int, Weights]:
        if self._stopping and self._stopping.is_overfit:
            return self._stopping.best_step, self._stopping.best_weights
        return step, self._learner.weights()

    def state_dict(self) -> dict[str, np.ndarray]:
        stopping = self._stopping.state_dict() if self._stopping else {}
        return self._learner.state_dict() | stopping | {"tally": self._tally.sums.cpu().numpy()}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._learner.load_state_dict(arrays)
        self._tally.sums += torch.tensor(arrays["tally"], device=self._learner.device)
        if self._stopping:
            self._stopping.load_state_dict(arrays)
