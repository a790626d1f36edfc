"""The reward that a learner trains on, as it changes from pre-training to a learned one."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from ops.algorithms.rewards import GameReward
from ops.algorithms.train_state import as_arrays, from_arrays, gradient_step
from ops.policies.flax_network import Params
from ops.policies.loading import Reward
from ops.policies.vector_networks import NORMALISER, StepScorer
from ops.randomness import generator_for
from ops.studies.preferences.episodes import Episode, EpisodeRecorder
from ops.studies.preferences.reward_model import Comparisons, RewardModel, Scoring, offset_in, score_steps
from ops.studies.preferences.settings import DirectSettings, Feedback, RewardModelSettings

# Two rewards that need no teacher: state entropy for pre-training, and DIRECT's discriminator.


MOST_NEIGHBOURS, BATCH_SIZE = 8192, 128


def novelty(states: np.ndarray, earlier: np.ndarray, std: np.ndarray, neighbours: int) -> np.ndarray:
    """Each of (N, size) states' distance to its kth nearest among the others and `earlier`, with a mean of 1."""
    own = states / std
    rest = earlier[:: len(earlier) // MOST_NEIGHBOURS + 1] / std
    every = np.concatenate([own, rest])
    squares = (own**2).sum(axis=1)[:, None] - 2 * own @ every.T + (every**2).sum(axis=1)
    rank = min(neighbours, len(every) - 1)  # the nearest of all, at rank 0, is itself
    distances = np.sqrt(np.partition(squares, rank, axis=1)[:, rank].clip(0))
    return distances / (distances.mean() or 1)


class _Steps(NamedTuple):
    observations: Any
    actions: Any
    is_best: Any


@dataclass(frozen=True)
class _Discriminating(Scoring):
    def loss(self, params: Params, batch: Any) -> tuple[jax.Array, None]:
        logits = self.network.apply({"params": params}, batch.observations, batch.actions)
        return optax.sigmoid_binary_cross_entropy(logits, batch.is_best).mean(), None


class Discriminator:
    """Rewards steps that it takes for those of the best episodes (Altmann et al., 2023), by the learned reward."""

    def __init__(
        self,
        settings: DirectSettings,
        sizes: RewardModelSettings,
        choices: int,
        key: np.ndarray,
        example: Sequence[Any],
    ) -> None:
        self.settings = settings
        self._scoring = _Discriminating(StepScorer(choices, sizes.width, sizes.depth), sizes.learning_rate)
        self._train_state = self._scoring.start(key, *example)
        self.best: list[Episode] = []

    def consider(self, episodes: Sequence[Episode], reward: Reward) -> None:
        """Those that are kept are scored again, since the reward may have changed."""
        every = {(own.slot, own.first_step): own for own in (*self.best, *episodes)}.values()
        self.best = heapq.nlargest(self.settings.episodes, every, lambda own: reward(*own[2:]).sum())

    def learn(self, now: Sequence[np.ndarray], statistics: Any, steps: int, generator: np.random.Generator) -> None:
        """`now` is the policy's latest observations and actions."""
        best = [np.concatenate(parts) for parts in zip(*(own[2:] for own in self.best), strict=True)]
        self._train_state = self._train_state._replace(params=self._train_state.params | {NORMALISER: statistics})
        for _ in range(steps):
            theirs, ours = (generator.integers(len(source[0]), size=BATCH_SIZE) for source in (best, now))
            parts = [np.concatenate([a[theirs], b[ours]]) for a, b in zip(best, now, strict=True)]
            batch = _Steps(parts[0], parts[1], np.repeat(np.array([1, 0], np.float32), BATCH_SIZE))
            self._train_state, _ = gradient_step(self._scoring, self._train_state, batch)

    def mixed(
        self, rewards: np.ndarray, observations: np.ndarray, actions: np.ndarray, *, is_centred: bool
    ) -> np.ndarray:
        [own] = score_steps(self._scoring, [self._train_state.params], observations, actions)
        if is_centred:  # most of a policy's steps score below 0, which would pay it to end its episodes
            own = own - own.mean()
        return (1 - self.settings.weight) * rewards + self.settings.weight * own

    def state_dict(self) -> dict[str, np.ndarray]:
        best = {
            f"best/{n}/{name}": np.asarray(part)
            for n, own in enumerate(self.best)
            for name, part in own._asdict().items()
        }
        return as_arrays(self._train_state, "discriminator/") | best

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._train_state = from_arrays(self._train_state, arrays, "discriminator/")
        for number in (number for number in range(self.settings.episodes) if f"best/{number}/slot" in arrays):
            slot, first_step, *steps = (arrays[f"best/{number}/{name}"] for name in Episode._fields)
            self.best.append(Episode(slot.item(), first_step.item(), *steps))


class PreferenceReward(GameReward):
    """Until the model's first fit, it is state entropy, or without pre-training there is none."""

    def __init__(
        self,
        settings: Feedback,
        recorder: EpisodeRecorder,
        model: RewardModel,
        discriminator: Discriminator | None,
        seed: int,
    ) -> None:
        self._settings, self._recorder, self._seed = settings, recorder, seed
        self.model, self.discriminator, self.is_fitted = model, discriminator, False
        self._states: list[np.ndarray] = []
        self._steps = 0

    def score(self, observations: np.ndarray, actions: np.ndarray, given: np.ndarray) -> np.ndarray | None:
        before, self._steps = self._steps, self._steps + len(given)
        if self.is_fitted:
            if discriminator := self.discriminator:
                if self._recorder.finished:
                    discriminator.consider(self._recorder.finished, self.model.rewards)
                steps = self._steps // discriminator.settings.period - before // discriminator.settings.period
                generator = generator_for("discriminator", self._seed, before)
                discriminator.learn((observations, actions), self._recorder.statistics(), steps, generator)
            return self.model.rewards(observations, actions)
        if not self._settings.pretraining_steps:
            return None
        earlier = np.concatenate([observations[:0], *self._states])
        self._states.append(observations)
        return novelty(observations, earlier, self._recorder.statistics()["std"], self._settings.neighbours)

    def shape(self, rewards: np.ndarray, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return (
            self.discriminator.mixed(rewards, observations, actions, is_centred=self._settings.centre_reward)
            if self.discriminator and self.is_fitted
            else rewards
        )

    def refitted(self, answered: Comparisons) -> None:
        if self._settings.centre_reward:
            self.model.centre_on(answered)
        self.is_fitted, self._states = True, []
        if self.discriminator:
            self.discriminator.consider(self._recorder.recent, self.model.rewards)

    def state_dict(self) -> dict[str, np.ndarray]:
        own = {"is_fitted": np.array(self.is_fitted), "scored_steps": np.array(self._steps)}
        own |= {"states": np.concatenate(self._states)} if self._states else {}
        own |= self.model.offset_arrays()
        return (
            own
            | as_arrays(self.model.members, "reward/")
            | (self.discriminator.state_dict() if self.discriminator else {})
        )

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.is_fitted = arrays["is_fitted"].item()
        self._steps = arrays["scored_steps"].item()
        self._states = [arrays["states"]] if "states" in arrays else []
        self.model.members = from_arrays(self.model.members, arrays, "reward/")
        self.model.offset = offset_in(arrays)
        if self.discriminator:
            self.discriminator.load_state_dict(arrays)
