"""The reward that a learner trains on, where it need not be the game's."""

from typing import Protocol

import numpy as np


class RewardSource(Protocol):
    def score(self, observations: np.ndarray, actions: np.ndarray, given: np.ndarray) -> np.ndarray | None:
        """For the (N, ...) steps just played, and their `given` rewards. None if there is no reward yet."""

    def shape(self, rewards: np.ndarray, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Adds what changes too quickly to be stored."""


class GameReward:
    def score(self, observations: np.ndarray, actions: np.ndarray, given: np.ndarray) -> np.ndarray:
        return given

    def shape(self, rewards: np.ndarray, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return rewards
