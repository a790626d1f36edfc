"""Two rewards that need no teacher: state entropy for pre-training, and DIRECT's discriminator."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from ops.algorithms.train_state import as_arrays, from_arrays, gradient_step
from ops.policies.flax_network import Params
from ops.policies.loading import Reward
from ops.policies.vector_networks import NORMALISER, StepScorer
from ops.studies.preferences.episodes import Episode
from ops.studies.preferences.reward_model import Scoring, score_steps
from ops.studies.preferences.settings import DirectSettings, RewardModelSettings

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
