"""The reward that a learner trains on."""

import numpy as np


class GameReward:
    """The game's own. A study that has another overrides these."""

    def score(self, observations: np.ndarray, actions: np.ndarray, given: np.ndarray) -> np.ndarray | None:
        """For the (N, ...) steps just played, and their `given` rewards. None if there is no reward yet."""
        return given

    def shape(self, rewards: np.ndarray, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Adds what changes too quickly to be stored."""
        return rewards
