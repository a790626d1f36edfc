"""A learner gets the reward that it trains on from a `GameReward`, so that a study can swap in a learned one.

`SacTrainer` calls it. The preferences study subclasses it, to train on a reward that is learned from comparisons.
"""

import numpy as np


class GameReward:
    """A `GameReward` passes the game's reward on unchanged. A study with another reward overrides its methods."""

    def score(self, observations: np.ndarray, actions: np.ndarray, game_rewards: np.ndarray, /) -> np.ndarray | None:
        """Return the (N,) rewards to store for N steps that were just played, or None if there is no reward yet."""
        return game_rewards

    def add_shaping(self, rewards: np.ndarray, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the rewards to learn from: the stored ones, plus any term that changes too quickly to be stored."""
        return rewards
