"""Advantage-weighted regression (Peng et al., 2019) learns a policy from a fixed dataset.

The file follows the paper's Algorithm 1:

1. A `Critic` says what each step was worth: the return R. There are three ways to do so.
2. `AwrLearner.learn` regresses the value network V on R, and has the actor copy the dataset's actions, each with the
   weight exp(A / β). A is the advantage R - V, and β is the temperature `beta`.

Behaviour cloning is the same with every weight 1. `MonitoredAwr`, at the end, adds the metrics and early stopping,
and `training.py` repeats it. Shapes use N for the steps in a batch.

A network may read a *label* beside each observation: a vector such as a language model's hidden state. A *tower* is one
stack of layers, such as the actor or the value network. On a CPU, where observations are mostly zeros, the learner is
*sparse*: its first layers hold weights only for the observation columns that it has seen so far.
"""

import copy
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ops.algorithms.loop import CurvePoint
from ops.algorithms.offline.batches import Batch, EpisodeBuffer, Inputs
from ops.algorithms.offline.settings import AwrRecipe, TrainingSettings
from ops.algorithms.offline.sparse_rows import ADAM_MOMENTS, SeenColumns, send
from ops.algorithms.offline.training import EarlyStopping, KeptWeights, Weights
from ops.data.returns import return_to_go
from ops.policies.torch_network import OfflineNetwork
from ops.settings import AUTO

MAX_STEPS_PER_ITERATION = 200  # the value network's, in the AWR paper
VALUES_AT_ONCE = 256  # rows in one pass, where a whole buffer's values are needed
MIN_BETA = 1e-8  # so that equal advantages aren't divided by zero

_CRITIC_MODULE = "helpers"  # the name under which the critic's own towers are attached to the network


class NetworkInputs(NamedTuple):
    """`NetworkInputs` holds a batch's inputs on the device, as the network takes them."""

    observations: Any  # an (N, size) tensor, or a `SparseBatch` where the first layers are sparse
    labels: Tensor | None  # (N, label_width), raw


ToDevice = Callable[[Inputs], NetworkInputs]


# 1. Say what each step was worth.


class Critic(nn.Module):
    """The Monte Carlo `Critic` takes R to be the episode's own return. The other critics are its subclasses.

    A subclass's modules and buffers are trained and saved with the network, and left out of the checkpoint.
    """

    def __init__(self, network: OfflineNetwork, settings: TrainingSettings, to_device: ToDevice) -> None:
        super().__init__()
        # Only its methods are kept: the critic becomes a submodule of the network, which can't be one of the critic.
        self._values = network.values
        self._normalised = network.normalised
        self._settings = settings
        self._to_device = to_device
        self._device = network.critic.output.weight.device

    def targets(self, batch: Batch) -> Tensor:
        """Return the (N,) returns R. An episode that was cut short adds the value of its last observation."""
        targets = self._tensor(batch.return_to_go).clone()
        if len(batch.last_index):
            unfinished = np.flatnonzero(batch.bootstrap_discount > 0)  # a mask on the device would wait for it
            discounts = self._tensor(batch.bootstrap_discount[unfinished])
            last_values = self._values(*self._to_device(batch.last_inputs))
            targets[self._tensor(unfinished)] += discounts * last_values[self._tensor(batch.last_index)]
        return targets

    def prepare(self, batch: Batch) -> None:
        """Do whatever the critic needs before a gradient step. This runs without gradients."""

    def loss(self, batch: Batch, advantages: Tensor) -> Tensor:
        """Return the loss of the value network, from the (N,) advantages R - V."""
        return 0.5 * advantages.square().mean()

    def _tensor(self, array: np.ndarray) -> Tensor:
        return send(array, self._device)


class TdLambdaCritic(Critic):
    """A `TdLambdaCritic` takes R to be the TD(λ) return, as the AWR paper does.

    An iteration's returns come from the value network of the iteration before.
    """

    steps: Tensor  # into this iteration

    def __init__(self, network: OfflineNetwork, settings: TrainingSettings, to_device: ToDevice) -> None:
        super().__init__(network, settings, to_device)
        self.previous = copy.deepcopy(network.critic).requires_grad_(False)
        self.register_buffer("steps", torch.tensor(0))
        self._latest_weights = network.critic.state_dict
        self._returns_by_buffer: weakref.WeakKeyDictionary[EpisodeBuffer, np.ndarray] = weakref.WeakKeyDictionary()

    def targets(self, batch: Batch) -> Tensor:
        """Return the (N,) λ-returns. Those of a whole buffer are computed at once, and kept for the iteration."""
        buffer, steps = batch.source
        if buffer not in self._returns_by_buffer:
            self._returns_by_buffer[buffer] = self._lambda_returns(buffer)
        return self._tensor(self._returns_by_buffer[buffer][steps])

    def prepare(self, batch: Batch) -> None:
        """Count the step, and start a new iteration if one is due."""
        # An iteration lasts at most one pass over the buffer. Values spread back along an episode only from one
        # iteration to the next, so a small dataset would otherwise get too few.
        steps_per_pass = len(batch.source.buffer) / self._settings.batch_size
        if self.steps >= min(steps_per_pass, MAX_STEPS_PER_ITERATION):
            self.previous.load_state_dict(self._latest_weights())
            self.steps.zero_()
            self._returns_by_buffer.clear()
        self.steps += 1

    def _lambda_returns(self, buffer: EpisodeBuffer) -> np.ndarray:
        steps = np.arange(len(buffer.rewards))
        next_values = []
        for some_steps in np.split(steps, steps[VALUES_AT_ONCE::VALUES_AT_ONCE]):
            observations, labels = self._to_device(buffer.outcomes(some_steps).next_inputs)
            next_values.append(self.previous(observations, self._normalised(labels))[:, 0])

        returns = lambda_returns(
            buffer.rewards,
            torch.cat(next_values).cpu().numpy(),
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
    td_lambda: float,
) -> np.ndarray:
    """Return each step's λ-return, G = r + gamma * ((1 - λ) * V' + λ * G'), where ' marks the next step.

    The episodes are laid end to end: `rewards` and `next_values` are (steps,), and `lengths` and `terminated` are
    (episodes,).
    """
    # An episode's last step has no G', so V' gets the whole share, or none after a termination.
    ends = np.cumsum(lengths)
    value_shares = np.full(len(rewards), 1 - td_lambda)
    value_shares[ends - 1] = np.where(terminated, 0, 1)
    one_step_terms = rewards + gamma * value_shares * next_values

    # Within an episode, G = term + gamma * λ * G'.
    returns = []
    for terms in np.split(one_step_terms, ends[:-1]):
        returns.append(return_to_go(terms, gamma * td_lambda))
    return np.concatenate(returns)


class IqlCritic(Critic):
    """An `IqlCritic` takes R to be the action's Q-value, from implicit Q-learning (Kostrikov et al., 2021).

    V is an upper expectile of Q, so a step is worth the better continuations of any episode, not only its own.
    """

    def __init__(self, network: OfflineNetwork, settings: TrainingSettings, to_device: ToDevice) -> None:
        super().__init__(network, settings, to_device)
        self.twins = nn.ModuleList(network.new_tower(network.action_count) for _ in range(2))  # two Q-networks
        self.slow_twins = copy.deepcopy(self.twins).requires_grad_(False)  # their target networks

    def targets(self, batch: Batch) -> Tensor:
        """Return the lesser of the two target networks' (N,) Q-values."""
        return self._q_values(self.slow_twins, batch).amin(dim=0)

    def prepare(self, batch: Batch) -> None:
        """Move the target networks, and compute the backups r + gamma * V' on which the Q-networks will regress."""
        for slow, latest in zip(self.slow_twins.parameters(), self.twins.parameters(), strict=True):
            slow.lerp_(latest, self._settings.target_rate)

        buffer, steps = batch.source
        outcomes = buffer.outcomes(steps)
        next_values = self._values(*self._to_device(outcomes.next_inputs))
        next_values = next_values.masked_fill(self._tensor(outcomes.terminated), 0)
        self._backups = self._tensor(outcomes.rewards) + buffer.gamma * next_values

    def loss(self, batch: Batch, advantages: Tensor) -> Tensor:
        """Return V's expectile loss, plus the squared errors of both Q-networks."""
        # An error weighs `expectile` where V is too low, and 1 - `expectile` where it is too high.
        is_too_high = (advantages < 0).float()
        weights = (self._settings.expectile - is_too_high).abs()
        q_errors = self._q_values(self.twins, batch) - self._backups
        return (weights * advantages.square()).mean() + q_errors.square().mean(dim=1).sum()

    def _q_values(self, twins: nn.ModuleList, batch: Batch) -> Tensor:
        """Return both networks' values of the actions that were taken, as (2, N)."""
        observations, labels = self._to_device(batch.inputs)
        actions = self._tensor(batch.actions)[:, None]
        return torch.stack([twin(observations, self._normalised(labels)).gather(1, actions)[:, 0] for twin in twins])


# With `none` the values weigh nothing, and are learned only for videos and fine-tuning.
_CRITICS = {"monte_carlo": Critic, "td_lambda": TdLambdaCritic, "iql": IqlCritic, "none": Critic}


# 2. Regress the values, and copy the actions by their weights.


class Assessment(NamedTuple):
    """An `Assessment` holds what the learner makes of each step of a batch. Every field is (N,)."""

    log_probs: Tensor  # of the dataset's actions
    targets: Tensor  # R
    advantages: Tensor  # R - V
    weights: Tensor  # in the actor's loss
    is_clipped: Tensor  # 1.0 where the weight was clipped, and otherwise 0.0


class AwrLearner:
    """An `AwrLearner` trains a network's actor and value towers together, with one Adam."""

    def __init__(
        self,
        network: OfflineNetwork,
        settings: TrainingSettings,
        weighted: bool,
        device: torch.device,
        *,
        sparse: bool = False,
    ) -> None:
        """Without `weighted`, clone behaviour. `sparse` says that observations come as `SparseRows`."""
        self.network = network.to(device)
        self.device = device
        self._settings = settings
        self._is_weighted = weighted

        self._critic = _CRITICS[settings.critic](network, settings, self._to_device).to(device)
        network.add_module(_CRITIC_MODULE, self._critic)  # so that `SeenColumns` and Adam cover its towers too
        # Leaving out the zeros saves arithmetic, which is not what limits a GPU.
        self._seen_columns = SeenColumns(network) if sparse and device.type == "cpu" else None
        self._optimiser = torch.optim.Adam(network.parameters(), settings.learning_rate, fused=True)

    def learn(self, batch: Batch) -> Assessment:
        """Take one gradient step for the actor and the values, and return the batch's assessment from before it."""
        with torch.no_grad():
            self._critic.prepare(batch)
        assessment = self.assess(batch)
        actor_loss = -(assessment.weights * assessment.log_probs).mean()
        self._descend(actor_loss + self._critic.loss(batch, assessment.advantages))
        return assessment

    def clone(self, batch: Batch) -> None:
        """Take one gradient step of behaviour cloning: for the actor alone, with every weight 1."""
        log_probs = self._log_probs(self._to_device(batch.inputs), batch.actions)
        self._descend(-log_probs.mean())

    def assess(self, batch: Batch) -> Assessment:
        """Return the batch's log-probabilities, returns, advantages and weights, without learning from it."""
        # The targets come first: their inputs may admit new columns, which replaces the sparse layers' weights.
        with torch.no_grad():
            targets = self._critic.targets(batch)
        inputs = self._to_device(batch.inputs)
        advantages = targets - self.network.values(*inputs)
        log_probs = self._log_probs(inputs, batch.actions)
        weights, is_clipped = self.weigh(advantages.detach())
        return Assessment(log_probs, targets, advantages, weights, is_clipped)

    def weigh(self, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N,) weights exp(A / β), clipped to `max_weight`, and a float mask of those that were clipped."""
        if not self._is_weighted:
            return torch.ones_like(advantages), torch.zeros_like(advantages)

        beta = self._settings.beta
        if beta == "auto":
            # Centred as well, or a critic that has yet to reach the returns' level would clip every weight.
            spread, mean = torch.std_mean(advantages, correction=0)
            log_weights = (advantages - mean) / (spread + MIN_BETA)
        else:
            log_weights = advantages / beta
        limit = math.log(self._settings.max_weight)
        return log_weights.clamp(max=limit).exp(), (log_weights > limit).float()

    def _log_probs(self, inputs: NetworkInputs, actions: np.ndarray) -> Tensor:
        log_probs = self.network.logits(*inputs).log_softmax(dim=1)
        return log_probs.gather(1, self._tensor(actions)[:, None])[:, 0]

    def _descend(self, loss: Tensor) -> None:
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()

    def _tensor(self, array: np.ndarray) -> Tensor:
        return send(array, self.device)

    def _to_device(self, inputs: Inputs) -> NetworkInputs:
        """Move inputs to the device. Sparse ones also grow the first layers, by any columns that are new."""
        labels = None if inputs.labels is None else self._tensor(inputs.labels)
        if isinstance(inputs.observations, np.ndarray):
            return NetworkInputs(self._tensor(inputs.observations), labels)

        if self._seen_columns is None:
            return NetworkInputs(inputs.observations.dense_on(self.device, self.network.observation_size), labels)

        self._seen_columns.admit(inputs.observations.columns, self._optimiser)
        return NetworkInputs(self._seen_columns.to_device(inputs.observations), labels)

    def weights(self) -> Weights:
        """Return the weights for a checkpoint: those of a plain, dense `OfflineNetwork`, with none of the critic's."""
        tensors = self.network.state_dict()
        return {name: self._to_saved(name, tensor) for name, tensor in tensors.items() if _CRITIC_MODULE not in name}

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return all the weights, the critic's too, and Adam's state as `adam/<parameter's number>/<kind>`."""
        arrays = {name: self._to_saved(name, tensor) for name, tensor in self.network.state_dict().items()}
        for number, (name, parameter) in enumerate(self.network.named_parameters()):
            for kind, tensor in self._optimiser.state.get(parameter, {}).items():
                arrays[f"adam/{number}/{kind}"] = self._to_saved(name, tensor, is_adam_state=True)
        return arrays

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Restore what `state_dict` gave, and ignore any other arrays."""
        parameter_names = [name for name, _ in self.network.named_parameters()]
        if self._seen_columns:
            self._restore_seen_columns(self._seen_columns, arrays, parameter_names)
        self.network.load_state_dict({name: self._from_saved(name, arrays[name]) for name in self.network.state_dict()})

        adam = self._optimiser.state_dict()
        for key, array in arrays.items():
            if key.startswith("adam/"):
                _, number, kind = key.split("/")
                parameter_state = adam["state"].setdefault(int(number), {})
                parameter_state[kind] = self._from_saved(parameter_names[int(number)], array)
        self._optimiser.load_state_dict(adam)

    def _restore_seen_columns(
        self, seen_columns: SeenColumns, arrays: Mapping[str, np.ndarray], parameter_names: list[str]
    ) -> None:
        """Give the sparse layers their saved weights, and admit the columns for which Adam has a moment."""
        moments = []  # each is (width, all columns)
        for name, layer in seen_columns.layers.items():
            layer.dense_weight = torch.tensor(arrays[name], device=self.device)
            for kind in ADAM_MOMENTS:
                key = f"adam/{parameter_names.index(name)}/{kind}"
                if key in arrays:  # a frozen copy has none
                    moments.append(arrays[key])
        seen_columns.admit(np.flatnonzero(np.any(moments, axis=(0, 1))), self._optimiser)

    def _to_saved(self, name: str, tensor: Tensor, *, is_adam_state: bool = False) -> np.ndarray:
        """Return the named weight, or Adam's state for it, as a dense learner would have it."""
        if self._seen_columns and self._seen_columns.is_narrow(name, tensor):
            dense_weight = self._seen_columns.layers[name].dense_weight
            unseen = torch.zeros_like(dense_weight) if is_adam_state else dense_weight
            tensor = self._seen_columns.widen(tensor, unseen)
        return tensor.cpu().numpy()

    def _from_saved(self, name: str, array: np.ndarray) -> Tensor:
        """Return what `_to_saved` gave, as this learner holds it."""
        tensor = torch.tensor(array)
        if self._seen_columns and self._seen_columns.is_narrow(name, tensor):
            return self._seen_columns.narrow(tensor)
        return tensor


# Measure how it goes, and stop before it overfits.


class RunningMetrics:
    """`RunningMetrics` sums assessments over many batches. The sums stay on the device until they are read."""

    def __init__(self, device: torch.device, *, with_beta: bool = False) -> None:
        """With `with_beta`, also report the temperature that `auto` chose."""
        self._with_beta = with_beta
        # Row 0 sums values, and row 1 their squares. Column 0 counts steps, and the others are an assessment's fields.
        self.sums = torch.zeros(2, 1 + len(Assessment._fields), dtype=torch.float64, device=device)

    @torch.no_grad()
    def add(self, assessment: Assessment) -> None:
        """Add every step of a batch's assessment."""
        columns = torch.stack([torch.ones_like(assessment.weights), *assessment], dim=1).double()
        self.sums += torch.stack([columns.sum(dim=0), columns.square().sum(dim=0)])

    def take(self) -> CurvePoint:
        """Return the metrics since the last call, and start afresh. One that is undefined is None."""
        sums = self.sums.cpu().numpy()
        step_count = sums[0, 0]
        means = dict(zip(Assessment._fields, sums[0, 1:] / step_count, strict=True))
        mean_squares = dict(zip(Assessment._fields, sums[1, 1:] / step_count, strict=True))
        self.sums.zero_()

        target_variance = mean_squares["targets"] - means["targets"] ** 2
        advantage_variance = mean_squares["advantages"] - means["advantages"] ** 2
        explained_variance = None
        if target_variance > np.finfo(np.float32).eps * mean_squares["targets"]:  # more than rounding
            explained_variance = float(1 - advantage_variance / target_variance)
        effective_sample_share = None
        if mean_squares["weights"]:
            effective_sample_share = float(means["weights"] ** 2 / mean_squares["weights"])

        metrics = {
            "negative_log_likelihood": float(-means["log_probs"]),
            "critic_loss": float(mean_squares["advantages"]),
            "explained_variance": explained_variance,
            "effective_sample_share": effective_sample_share,
            "clipped_share": float(means["is_clipped"]),
        }
        if self._with_beta:
            metrics["beta"] = float(np.sqrt(max(advantage_variance, 0)))
        return metrics


class MonitoredAwr:
    """A `MonitoredAwr` is the `OfflineTrainer` of AWR: a learner with metrics, held-out checks and early stopping."""

    def __init__(self, learner: AwrLearner, recipe: AwrRecipe, stopping: EarlyStopping | None) -> None:
        self._learner = learner
        self._stopping = stopping
        self._values_every = recipe.values_every
        self._training_metrics = RunningMetrics(learner.device, with_beta=recipe.awr.beta == AUTO)

    def learn(self, batch: Batch, step: int, is_checked: bool) -> None:
        """Take one gradient step. Values are trained every `values_every` steps, and before each check."""
        if is_checked or (step - 1) % self._values_every == 0:
            self._training_metrics.add(self._learner.learn(batch))
        else:
            self._learner.clone(batch)

    @torch.no_grad()
    def check(self, step: int, validation: EpisodeBuffer) -> CurvePoint:
        """Assess the held-out episodes for early stopping, and return their metrics with those of training."""
        held_out = self._assess_as_one_batch(validation)
        held_out_metrics = RunningMetrics(self._learner.device)
        held_out_metrics.add(held_out)
        if self._stopping:
            log_probs = held_out.log_probs.cpu().numpy()
            self._stopping.check(step, log_probs, held_out.weights.cpu().numpy(), self._learner.weights)

        metrics = self._training_metrics.take()
        for name, value in held_out_metrics.take().items():
            metrics[f"validation_{name}"] = value
        return metrics

    def _assess_as_one_batch(self, buffer: EpisodeBuffer) -> Assessment:
        """Assess a buffer in parts, and weigh its steps together, since `auto` standardises over a batch."""
        parts = [self._learner.assess(batch) for batch in buffer.in_order()]
        joined = Assessment(*(torch.cat(field_by_part) for field_by_part in zip(*parts, strict=True)))
        weights, is_clipped = self._learner.weigh(joined.advantages)
        return joined._replace(weights=weights, is_clipped=is_clipped)

    def should_stop(self, step: int) -> bool:
        """Say whether early stopping is on, and asks to stop."""
        return self._stopping is not None and self._stopping.should_stop(step)

    def weights_to_keep(self, step: int) -> KeptWeights:
        """Return the best weights if the latest are overfit, and otherwise the latest."""
        if self._stopping and self._stopping.is_overfit:
            return KeptWeights(self._stopping.best_step, self._stopping.best_weights)
        return KeptWeights(step, self._learner.weights())

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the state of the learner, of early stopping, and of the metrics since the last check."""
        arrays = self._learner.state_dict()
        if self._stopping:
            arrays.update(self._stopping.state_dict())
        arrays["tally"] = self._training_metrics.sums.cpu().numpy()
        return arrays

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Restore what `state_dict` gave."""
        self._learner.load_state_dict(arrays)
        self._training_metrics.sums += torch.tensor(arrays["tally"], device=self._learner.device)
        if self._stopping:
            self._stopping.load_state_dict(arrays)
