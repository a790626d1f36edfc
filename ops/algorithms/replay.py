"""Rainbow's memory: multi-step transitions, drawn by priority."""

import zlib
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from ops.algorithms.rainbow.settings import RainbowSettings
from ops.envs.vector import Stepped


class Transition(NamedTuple):
    observations: Any
    actions: Any
    returns: Any  # discounted, over up to `multi_step` steps
    discounts: Any  # of the value at `following`; 0 after a termination
    following: Any


class PrioritisedReplay:
    """Frames are kept compressed. 100,000 stacks of four would otherwise take 8 GB."""

    def __init__(self, settings: RainbowSettings, gamma: float, observations: np.ndarray) -> None:
        self._settings, self._gamma, self._shape = settings, gamma, observations.shape[1:]
        self._open: list[deque[tuple[bytes, int, float]]] = [deque() for _ in observations]
        self._kept: list[Transition] = []
        self._added = 0
        self.priorities, self.highest = np.zeros(settings.capacity), 1.0

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, observations: np.ndarray, actions: np.ndarray, stepped: Stepped) -> None:
        for slot, steps in enumerate(self._open):
            steps.append((_packed(observations[slot]), int(actions[slot]), float(stepped.rewards[slot])))
            reached = _packed(stepped.observations[slot])
            while steps and (stepped.ended[slot] or len(steps) == self._settings.multi_step):
                total = sum(self._gamma**later * reward for later, (_, _, reward) in enumerate(steps))
                discount = 0.0 if stepped.terminated[slot] else self._gamma ** len(steps)
                self._keep(Transition(*steps.popleft()[:2], total, discount, reached))

    def sample(self, generator: np.random.Generator, importance: float) -> tuple[np.ndarray, Transition, np.ndarray]:
        """Rows, their transitions, and the weights that make up for how often they are drawn."""
        size = self._settings.batch_size
        cumulative = np.cumsum(self.priorities[: len(self)])
        rows = np.searchsorted(cumulative, (np.arange(size) + generator.random(size)) / size * cumulative[-1])
        before, actions, returns, discounts, after = zip(*(self._kept[row] for row in rows), strict=True)
        numbers = np.array(actions, np.int32), np.array(returns, np.float32), np.array(discounts, np.float32)
        weights = (self.priorities[rows] / self.priorities[rows].min()) ** -importance
        return rows, Transition(self._unpacked(before), *numbers, self._unpacked(after)), weights.astype(np.float32)

    def prioritise(self, rows: np.ndarray, losses: np.ndarray) -> None:
        self.priorities[rows] = (losses.astype(float) + 1e-6) ** self._settings.priority_exponent
        self.highest = max(self.highest, self.priorities[rows].max())

    def _keep(self, transition: Transition) -> None:
        row = self._added % self._settings.capacity
        self._added += 1
        self._kept[row : row + 1], self.priorities[row] = [transition], self.highest

    def _unpacked(self, frames: tuple[bytes, ...]) -> np.ndarray:
        return np.frombuffer(b"".join(map(zlib.decompress, frames)), np.uint8).reshape(-1, *self._shape)


def _packed(observation: np.ndarray) -> bytes:
    return zlib.compress(observation.tobytes(), 1)
