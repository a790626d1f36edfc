"""A method that has a teacher trains on the `PreferenceReward`, which changes as training goes on.

In pre-training it is state entropy, which needs no teacher. After the first fit it is the reward model's, and the two
DIRECT methods mix their discriminator's reward into that.

A *method* is one way to train an agent in the preferences study. Its *teacher* says which of two clips is better, and a
*fit* trains the reward model on the answers so far. *Pre-training* comes before the first fit.
"""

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
from ops.policies.vector_networks import NORMALISER
from ops.randomness import generator_for
from ops.studies.preferences.episodes import ActedSteps, EpisodeRecorder, RecordedEpisode
from ops.studies.preferences.reward_model import Comparisons, RewardModel, RewardNetwork, score_steps, stored_offset
from ops.studies.preferences.settings import DirectSettings, Feedback, RewardModelSettings

_MAX_EARLIER_STATES = 8192  # that novelty is measured against; more are thinned out evenly
_STEPS_OF_EACH_KIND = 128  # in a batch of the discriminator's


def novelty(states: np.ndarray, earlier_states: np.ndarray, std: np.ndarray, neighbours: int) -> np.ndarray:
    """Return the state-entropy reward of (N, size) states, scaled to a mean of 1.

    It is each state's distance to its `neighbours`th nearest among the others and `earlier_states`, in units of `std`.
    """
    stride = len(earlier_states) // _MAX_EARLIER_STATES + 1
    scaled = states / std
    candidates = np.concatenate([scaled, earlier_states[::stride] / std])
    squared_distances = (scaled**2).sum(axis=1)[:, None] - 2 * scaled @ candidates.T + (candidates**2).sum(axis=1)

    rank = min(neighbours, len(candidates) - 1)  # the nearest of all, at rank 0, is the state itself
    distances = np.sqrt(np.partition(squared_distances, rank, axis=1)[:, rank].clip(0))
    mean_distance = distances.mean()
    return distances / mean_distance if mean_distance else distances


class _DiscriminatorBatch(NamedTuple):
    observations: Any
    actions: Any
    is_best: Any  # 1 for a step of the best episodes, and 0 for one of the policy's latest


@dataclass(frozen=True)
class _DiscriminatorNetwork(RewardNetwork):
    """A `_DiscriminatorNetwork` has a reward network's architecture, and is trained as a classifier of steps."""

    def loss(self, params: Params, batch: Any) -> tuple[jax.Array, None]:
        """Return the cross-entropy on a `_DiscriminatorBatch`, and nothing to log."""
        logits = self.scorer.apply({"params": params}, batch.observations, batch.actions)
        return optax.sigmoid_binary_cross_entropy(logits, batch.is_best).mean(), None


class Discriminator:
    """DIRECT's `Discriminator` (Altmann et al., 2023) rewards steps that it takes for those of the best episodes.

    Here the best episodes are chosen by the learned reward.
    """

    def __init__(
        self,
        settings: DirectSettings,
        network_settings: RewardModelSettings,
        action_choices: int,
        key: np.ndarray,
        example: ActedSteps,
    ) -> None:
        self.settings = settings
        self._network = _DiscriminatorNetwork.of(network_settings, action_choices)
        self._train_state = self._network.start(key, *example)
        self.best_episodes: list[RecordedEpisode] = []

    def keep_best(self, episodes: Sequence[RecordedEpisode], reward: Reward) -> None:
        """Keep the best among these episodes and those kept so far, all scored anew, since the reward changes."""

        def learned_return(episode: RecordedEpisode) -> float:
            return reward(episode.observations, episode.actions).sum()

        distinct = {(episode.slot, episode.first_step): episode for episode in (*self.best_episodes, *episodes)}
        self.best_episodes = heapq.nlargest(self.settings.episodes, distinct.values(), key=learned_return)

    def learn(
        self, latest: ActedSteps, statistics: dict[str, np.ndarray], gradient_steps: int, generator: np.random.Generator
    ) -> None:
        """Train to tell the best episodes' steps from the policy's `latest`, standardised by `statistics`."""
        best_observations = np.concatenate([episode.observations for episode in self.best_episodes])
        best_actions = np.concatenate([episode.actions for episode in self.best_episodes])
        is_best = np.repeat(np.array([1, 0], np.float32), _STEPS_OF_EACH_KIND)
        self._train_state = self._train_state._replace(params=self._train_state.params | {NORMALISER: statistics})

        for _ in range(gradient_steps):
            best_rows = generator.integers(len(best_observations), size=_STEPS_OF_EACH_KIND)
            latest_rows = generator.integers(len(latest.observations), size=_STEPS_OF_EACH_KIND)
            batch = _DiscriminatorBatch(
                np.concatenate([best_observations[best_rows], latest.observations[latest_rows]]),
                np.concatenate([best_actions[best_rows], latest.actions[latest_rows]]),
                is_best,
            )
            self._train_state, _ = gradient_step(self._network, self._train_state, batch)

    def mix_into(
        self, rewards: np.ndarray, observations: np.ndarray, actions: np.ndarray, *, is_centred: bool
    ) -> np.ndarray:
        """Return the weighted mean of these steps' `rewards` and the discriminator's scores for them."""
        [scores] = score_steps(self._network, [self._train_state.params], observations, actions)
        if is_centred:  # most of a policy's steps score below 0, which would pay it to end its episodes
            scores = scores - scores.mean()
        return (1 - self.settings.weight) * rewards + self.settings.weight * scores

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the network's train state and the best episodes, as arrays to save."""
        arrays = as_arrays(self._train_state, "discriminator/")
        for number, episode in enumerate(self.best_episodes):
            for name, value in episode._asdict().items():
                arrays[f"best/{number}/{name}"] = np.asarray(value)
        return arrays

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Restore what `state_dict` saved, into a new discriminator."""
        self._train_state = from_arrays(self._train_state, arrays, "discriminator/")
        for number in range(self.settings.episodes):
            if f"best/{number}/slot" in arrays:
                episode = RecordedEpisode(
                    slot=arrays[f"best/{number}/slot"].item(),
                    first_step=arrays[f"best/{number}/first_step"].item(),
                    observations=arrays[f"best/{number}/observations"],
                    actions=arrays[f"best/{number}/actions"],
                )
                self.best_episodes.append(episode)


class PreferenceReward(GameReward):
    """A `PreferenceReward` takes the place of the game's reward in a learner.

    Until the reward model's first fit it is state entropy, or without pre-training there is no reward at all.
    """

    def __init__(
        self,
        settings: Feedback,
        recorder: EpisodeRecorder,
        model: RewardModel,
        discriminator: Discriminator | None,
        seed: int,
    ) -> None:
        self._settings = settings
        self._recorder = recorder
        self._discriminator = discriminator
        self._seed = seed
        self.model = model
        self.is_fitted = False
        self._pretraining_states: list[np.ndarray] = []  # each (N, size); dropped at the first fit
        self._scored_steps = 0

    def score(self, observations: np.ndarray, actions: np.ndarray, game_rewards: np.ndarray) -> np.ndarray | None:
        """Return a reward for each of the N steps just played, or None if there is no reward yet."""
        steps_before = self._scored_steps
        self._scored_steps += len(observations)

        if self.is_fitted:
            if self._discriminator:
                self._train_discriminator(self._discriminator, ActedSteps(observations, actions), steps_before)
            return self.model.rewards(observations, actions)
        if self._settings.pretraining_steps:
            return self._state_entropy(observations)
        return None

    def add_shaping(self, rewards: np.ndarray, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Mix in the discriminator's reward, if there is one. It changes too quickly to be kept in a replay buffer."""
        if self._discriminator and self.is_fitted:
            is_centred = self._settings.centre_reward
            return self._discriminator.mix_into(rewards, observations, actions, is_centred=is_centred)
        return rewards

    def adopt_fit(self, fitted_pairs: Comparisons) -> None:
        """Go on with the model as it has just been fitted to these pairs, which also ends pre-training."""
        if self._settings.centre_reward:
            self.model.centre_on(fitted_pairs)
        self.is_fitted = True
        self._pretraining_states = []
        if self._discriminator:
            self._discriminator.keep_best(self._recorder.recent, self.model.rewards)

    def _state_entropy(self, observations: np.ndarray) -> np.ndarray:
        no_states = observations[:0]  # so that there is something to concatenate the first time
        earlier_states = np.concatenate([no_states, *self._pretraining_states])
        self._pretraining_states.append(observations)
        return novelty(observations, earlier_states, self._recorder.statistics()["std"], self._settings.neighbours)

    def _train_discriminator(self, discriminator: Discriminator, latest: ActedSteps, steps_before: int) -> None:
        """Take a gradient step for each multiple of `direct.period` that the latest steps have passed."""
        if self._recorder.finished:
            discriminator.keep_best(self._recorder.finished, self.model.rewards)
        period = discriminator.settings.period
        gradient_steps = self._scored_steps // period - steps_before // period
        generator = generator_for("discriminator", self._seed, steps_before)
        discriminator.learn(latest, self._recorder.statistics(), gradient_steps, generator)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return all that a resumed run needs of the reward, as arrays to save."""
        arrays = {"is_fitted": np.array(self.is_fitted), "scored_steps": np.array(self._scored_steps)}
        if self._pretraining_states:
            arrays["states"] = np.concatenate(self._pretraining_states)
        arrays.update(self.model.offset_arrays())
        arrays.update(as_arrays(self.model.members, "reward/"))
        if self._discriminator:
            arrays.update(self._discriminator.state_dict())
        return arrays

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Restore what `state_dict` saved."""
        self.is_fitted = arrays["is_fitted"].item()
        self._scored_steps = arrays["scored_steps"].item()
        self._pretraining_states = [arrays["states"]] if "states" in arrays else []
        self.model.members = from_arrays(self.model.members, arrays, "reward/")
        self.model.offset = stored_offset(arrays)
        if self._discriminator:
            self._discriminator.load_state_dict(arrays)
