"""The reward model is an ensemble of networks that score single steps, fitted to a teacher's comparisons.

A *segment* is a short stretch of an episode. In each *round* of training, the *teacher*, which is a script, a model or
a person, says which of two is better in each of several pairs. A *member* is one network of the ensemble.

By Bradley and Terry's model, the chance that a segment is preferred is the sigmoid of how much more it earns than the
other one. That difference is the pair's *advantage*, which is always the right segment's return minus the left's.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import unflatten_dict

from ops.algorithms.train_state import TrainState, gradient_step
from ops.algorithms.training import weights_of
from ops.policies.card import PolicyCard
from ops.policies.flax_network import Params
from ops.policies.loading import Reward
from ops.policies.vector_networks import NORMALISER, StepScorer
from ops.studies.preferences.episodes import ActedSteps, Pair
from ops.studies.preferences.settings import DECIDED, QUERIES, REWARD_MODEL, PreferenceRecipe, RewardModelSettings
from resources.errors import CraftlineError
from resources.store.artifact import Artifact
from resources.store.tables import read_table
from resources.store.tensors import read_tensors

_MAX_BATCH_ROWS = 2048  # of steps that are scored at once
_OFFSET = "offset"  # its name among the stored weights


class Comparisons(NamedTuple):
    """`Comparisons` are pairs of segments as arrays, with their labels. A round's file uses these names."""

    observations: Any  # (pairs, 2, steps, size)
    actions: Any  # (pairs, 2, steps), with one more axis if they are continuous
    labels: Any  # (pairs,), the chance that the right segment is better: 0, 0.5 or 1, or NaN where it was skipped

    @classmethod
    def of(cls, pairs: Sequence[Pair], labels: Sequence[float] | np.ndarray = ()) -> Self:
        """Stack the pairs into arrays. Pairs that are only to be scored need no labels."""
        observations = np.array([[left.observations, right.observations] for left, right in pairs])
        actions = np.array([[left.actions, right.actions] for left, right in pairs])
        return cls(observations, actions, np.array(labels, np.float32))

    def select(self, rows: np.ndarray) -> "Comparisons":
        """Return the pairs that these row numbers, or this mask, pick."""
        return Comparisons(self.observations[rows], self.actions[rows], self.labels[rows])


@dataclass(frozen=True)
class RewardNetwork:
    """A `RewardNetwork` is the architecture, the loss and the optimiser of one member. It holds no weights."""

    scorer: StepScorer
    learning_rate: float

    @classmethod
    def of(cls, settings: RewardModelSettings, action_choices: int) -> Self:
        """Return the network for a game with so many discrete actions, which is 0 if they are continuous."""
        return cls(StepScorer(action_choices, settings.width, settings.depth), settings.learning_rate)

    @property
    def optimiser(self) -> optax.GradientTransformation:
        """Each member is trained by Adam."""
        return optax.adam(self.learning_rate)

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, key: jax.Array, observations: jax.Array, actions: jax.Array) -> TrainState:
        """Return new weights and their optimiser, for steps of these shapes."""
        params = self.scorer.init(key, observations, actions)["params"]
        return TrainState(params, self.optimiser.init(params))

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def rewards(self, params: Params, observations: jax.Array, actions: jax.Array) -> jax.Array:
        """Return a reward between -1 and 1 for each of the (..., size) observations and its action."""
        return jnp.tanh(jnp.asarray(self.scorer.apply({"params": params}, observations, actions)))

    def loss(self, params: Params, batch: Comparisons) -> tuple[jax.Array, None]:
        """Return the cross-entropy of the labels under Bradley and Terry's model, and nothing to log."""
        returns = self.rewards(params, batch.observations, batch.actions).sum(axis=-1)
        advantages = returns[:, 1] - returns[:, 0]
        return optax.sigmoid_binary_cross_entropy(advantages, batch.labels).mean(), None


def score_steps(network: RewardNetwork, members: Sequence[Params], observations: Any, actions: Any) -> np.ndarray:
    """Return the (members, ...) rewards that the members give to (..., size) observations and their actions."""
    *leading_shape, observation_size = np.shape(observations)
    action_shape = np.shape(actions)[len(leading_shape) :]
    observation_rows = np.reshape(observations, (-1, observation_size))
    action_rows = np.reshape(actions, (-1, *action_shape))
    row_count = len(observation_rows)

    # Each batch size is compiled anew, so a batch is padded with repeats up to a power of two.
    batch_size = min(_MAX_BATCH_ROWS, _next_power_of_two(row_count))
    scores = []
    for start in range(0, row_count, batch_size):
        batch_observations = np.resize(observation_rows[start : start + batch_size], (batch_size, observation_size))
        batch_actions = np.resize(action_rows[start : start + batch_size], (batch_size, *action_shape))
        scores.append([np.asarray(network.rewards(params, batch_observations, batch_actions)) for params in members])
    return np.concatenate(scores, axis=1)[:, :row_count].reshape(len(members), *leading_shape)


def _next_power_of_two(number: int) -> int:
    """Return the least power of two that is at least `number`."""
    return 1 << (number - 1).bit_length()


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """Return how much more each pair's right segment earns than its left, from (..., 2, steps) rewards."""
    returns = rewards.sum(axis=-1)
    return returns[..., 1] - returns[..., 0]


def accuracy_of(advantages: np.ndarray, labels: np.ndarray) -> float | None:
    """Return the share of pairs whose advantage points to the labelled side. Ties and skipped pairs don't count."""
    is_decided = np.isin(labels, (0, 1))
    if not is_decided.any():
        return None
    labelled_signs = 2 * labels[is_decided] - 1
    return float(np.mean(np.sign(advantages[is_decided]) == labelled_signs))


def stored_offset(arrays: Mapping[str, np.ndarray]) -> float:
    """Return the offset among a reward model's stored arrays. A model that was not centred stores none."""
    return arrays[_OFFSET].item() if _OFFSET in arrays else 0.0


class RewardModel:
    """A `RewardModel` is the ensemble in training. Its reward is the members' mean, less an offset."""

    def __init__(
        self, settings: RewardModelSettings, action_choices: int, key: np.ndarray, example: ActedSteps
    ) -> None:
        """Start each member from its own random weights, for steps that are shaped like `example`."""
        self._settings = settings
        self._network = RewardNetwork.of(settings, action_choices)
        member_keys = jax.random.split(key, settings.members)
        self.members = [self._network.start(member_key, *example) for member_key in member_keys]
        self.offset = 0.0

    def rewards(self, observations: Any, actions: Any) -> np.ndarray:
        """Return the learned reward of each of the (..., size) observations and its action."""
        return self._rewards_by_member(observations, actions).mean(axis=0) - self.offset

    def advantages(self, pairs: Comparisons) -> np.ndarray:
        """Return each member's advantage for each pair, as (members, pairs)."""
        return advantages_of(self._rewards_by_member(pairs.observations, pairs.actions))

    def centre_on(self, pairs: Comparisons) -> None:
        """Set the offset so that the steps of these pairs have a mean reward of 0.

        Clips of one length say nothing about a constant, which pays for survival or death where episodes can end.
        """
        self.offset = float(self._rewards_by_member(pairs.observations, pairs.actions).mean())

    def normalise_by(self, statistics: dict[str, np.ndarray]) -> None:
        """Have every member standardise its observations by this `mean` and `std`."""
        self.members = [member._replace(params=member.params | {NORMALISER: statistics}) for member in self.members]

    def fit(self, pairs: Comparisons, generator: np.random.Generator) -> float | None:
        """Train on from the last fit until the ensemble is accurate enough on these pairs, and return that accuracy."""
        for _ in range(self._settings.epochs):
            self.members = [self._train_one_epoch(member, pairs, generator) for member in self.members]
            accuracy = accuracy_of(self.advantages(pairs).mean(axis=0), pairs.labels)
            if accuracy is None or accuracy >= self._settings.accuracy:
                break
        return accuracy

    def weights(self) -> dict[str, np.ndarray]:
        """Return the arrays of `reward_model.safetensors`: each member's weights under its number, and any offset."""
        params_by_number = {str(number): member.params for number, member in enumerate(self.members)}
        return weights_of(params_by_number) | self.offset_arrays()

    def offset_arrays(self) -> dict[str, np.ndarray]:
        """Return the offset as `stored_offset` reads it, or nothing if it is 0."""
        return {_OFFSET: np.array([self.offset], np.float32)} if self.offset else {}

    def _train_one_epoch(self, member: TrainState, pairs: Comparisons, generator: np.random.Generator) -> TrainState:
        """Take one member through the pairs, in an order of its own. The last batch is filled up with repeats."""
        pair_count = len(pairs.labels)
        batch_size = self._settings.batch_size
        batch_count = math.ceil(pair_count / batch_size)
        for rows in np.resize(generator.permutation(pair_count), (batch_count, batch_size)):
            member, _ = gradient_step(self._network, member, pairs.select(rows))
        return member

    def _rewards_by_member(self, observations: Any, actions: Any) -> np.ndarray:
        return score_steps(self._network, [member.params for member in self.members], observations, actions)


def learned_reward(checkpoint: Artifact) -> Reward:
    """Return the last reward model of a `preference_policy`, as a function of observations and actions."""
    # An older run may hold a model that was fitted to ties alone, so the answers are checked too.
    if REWARD_MODEL not in checkpoint or not read_table(checkpoint, QUERIES)["answer"].is_in(DECIDED).any():
        raise CraftlineError(
            f"{checkpoint.manifest.name} has no reward model, since its teacher never chose a side. "
            "Change preferences.teacher.",
            field="preferences.teacher",
        )

    card = PolicyCard.read(checkpoint)
    feedback = PreferenceRecipe(**checkpoint.manifest.settings).feedback
    assert feedback
    network = RewardNetwork.of(feedback.reward_model, action_choices=0 if card.action_bounds else card.action_count)
    tensors = read_tensors(checkpoint, REWARD_MODEL)
    members = [params for name, params in unflatten_dict(tensors, sep="/").items() if name != _OFFSET]
    offset = stored_offset(tensors)

    def reward(observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return score_steps(network, members, observations, actions).mean(axis=0) - offset

    return reward
