"""An ensemble of reward networks, fitted to comparisons by Bradley and Terry's model."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from ops.studies.preferences.episodes import Pair
from ops.studies.preferences.settings import DECIDED, QUERIES, REWARD_MODEL, PreferenceRecipe, RewardModelSettings
from resources.errors import CraftlineError
from resources.store.artifact import Artifact
from resources.store.tables import read_table
from resources.store.tensors import read_tensors

ROWS_AT_ONCE = 2048
OFFSET = "offset"


class Comparisons(NamedTuple):
    observations: Any  # (pairs, 2, steps, size)
    actions: Any
    labels: Any  # the chance that the second is better: 0, 0.5 or 1, or NaN where it was skipped

    @classmethod
    def of(cls, pairs: Sequence[Pair], labels: Any) -> "Comparisons":
        observations = np.array([[segment.observations for segment in pair] for pair in pairs])
        return cls(observations, np.array([[s.actions for s in pair] for pair in pairs]), np.array(labels, np.float32))


@dataclass(frozen=True)
class Scoring:
    """One member. Its rewards lie between -1 and 1."""

    network: StepScorer
    learning_rate: float

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return optax.adam(self.learning_rate)

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, key: jax.Array, observations: jax.Array, actions: jax.Array) -> TrainState:
        params = self.network.init(key, observations, actions)["params"]
        return TrainState(params, self.optimiser.init(params))

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def rewards(self, params: Params, observations: jax.Array, actions: jax.Array) -> jax.Array:
        return jnp.tanh(jnp.asarray(self.network.apply({"params": params}, observations, actions)))

    def loss(self, params: Params, batch: Comparisons) -> tuple[jax.Array, None]:
        returns = self.rewards(params, batch.observations, batch.actions).sum(axis=-1)
        return optax.sigmoid_binary_cross_entropy(returns[:, 1] - returns[:, 0], batch.labels).mean(), None


def score_steps(scoring: Scoring, members: Sequence[Params], observations: Any, actions: Any) -> np.ndarray:
    """(members, ...). Rows are padded to a few sizes, since each size is compiled."""
    leading = np.shape(observations)[:-1]
    rows = [np.reshape(part, (-1, *np.shape(part)[len(leading) :])) for part in (observations, actions)]
    size = min(ROWS_AT_ONCE, 1 << (len(rows[0]) - 1).bit_length())
    scores = []
    for start in range(0, len(rows[0]), size):
        padded = [np.resize(part[start : start + size], (size, *part.shape[1:])) for part in rows]
        scores.append([np.asarray(scoring.rewards(params, *padded)) for params in members])
    return np.concatenate(scores, axis=1)[:, : len(rows[0])].reshape(len(members), *leading)


def accuracy_of(advantages: np.ndarray, labels: np.ndarray) -> float | None:
    """`advantages` are of each pair's second segment. Ties and skipped pairs don't count."""
    is_decided = np.isin(labels, (0, 1))
    return float(np.mean(np.sign(advantages[is_decided]) == 2 * labels[is_decided] - 1)) if is_decided.any() else None


def offset_in(arrays: Mapping[str, np.ndarray]) -> float:
    """A model that was not centred has none."""
    return arrays[OFFSET].item() if OFFSET in arrays else 0.0


class RewardModel:
    def __init__(self, settings: RewardModelSettings, choices: int, key: np.ndarray, example: Sequence[Any]) -> None:
        """`example` is a batch of observations and one of actions."""
        self._settings = settings
        self._scoring = Scoring(StepScorer(choices, settings.width, settings.depth), settings.learning_rate)
        self.members = [self._scoring.start(own, *example) for own in jax.random.split(key, settings.members)]
        self.offset = 0.0

    def rewards(self, observations: Any, actions: Any) -> np.ndarray:
        return self._by_member(observations, actions).mean(axis=0) - self.offset

    def centre_on(self, pairs: Comparisons) -> None:
        """Clips of one length say nothing of a constant, which pays for survival or death where episodes can end."""
        self.offset = float(self._by_member(pairs.observations, pairs.actions).mean())

    def advantages(self, pairs: Comparisons) -> np.ndarray:
        """(members, pairs): how much more the second segment earns."""
        return np.diff(self._by_member(pairs.observations, pairs.actions).sum(axis=-1))[..., 0]

    def normalise_by(self, statistics: dict[str, np.ndarray]) -> None:
        self.members = [own._replace(params=own.params | {NORMALISER: statistics}) for own in self.members]

    def fit(self, pairs: Comparisons, generator: np.random.Generator) -> float | None:
        """From where the last fit ended, each member in its own order. Returns the accuracy on these pairs."""
        count, size = len(pairs.labels), self._settings.batch_size
        for _ in range(self._settings.epochs):
            for number, member in enumerate(self.members):
                for rows in np.resize(generator.permutation(count), (-(-count // size), size)):
                    batch = Comparisons(*(part[rows] for part in pairs))
                    member, _ = gradient_step(self._scoring, member, batch)
                self.members[number] = member
            accuracy = accuracy_of(self.advantages(pairs).mean(axis=0), pairs.labels)
            if accuracy is None or accuracy >= self._settings.accuracy:
                break
        return accuracy

    def weights(self) -> dict[str, np.ndarray]:
        members = weights_of({str(number): member.params for number, member in enumerate(self.members)})
        return members | self.offset_arrays()

    def offset_arrays(self) -> dict[str, np.ndarray]:
        return {OFFSET: np.array([self.offset], np.float32)} if self.offset else {}

    def _by_member(self, observations: Any, actions: Any) -> np.ndarray:
        return score_steps(self._scoring, [member.params for member in self.members], observations, actions)


def learned_reward(checkpoint: Artifact) -> Reward:
    """The last reward model of a `preference_policy`."""
    if REWARD_MODEL not in checkpoint or not read_table(checkpoint, QUERIES)["answer"].is_in(DECIDED).any():
        raise CraftlineError(
            f"{checkpoint.manifest.name} has no reward model, since its teacher never chose a side. "
            "Change preferences.teacher.",
            field="preferences.teacher",
        )
    card = PolicyCard.read(checkpoint)
    feedback = PreferenceRecipe(**checkpoint.manifest.settings).feedback
    assert feedback
    choices = 0 if card.action_bounds else card.action_count
    sizes = feedback.reward_model
    scoring = Scoring(StepScorer(choices, sizes.width, sizes.depth), sizes.learning_rate)
    tensors = read_tensors(checkpoint, REWARD_MODEL)
    members = [params for name, params in unflatten_dict(tensors, sep="/").items() if name != OFFSET]
    return lambda seen, actions: score_steps(scoring, members, seen, actions).mean(axis=0) - offset_in(tensors)
