"""The one interface to environments that run side by side, each in a numbered slot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np


@dataclass(frozen=True)
class ActionSpace:
    count: int  # of choices, or of continuous values
    bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # low and high, if they are continuous

    def for_the_game(self, actions: np.ndarray) -> np.ndarray:
        """A learner's continuous actions run from -1 to 1."""
        if self.bounds is None:
            return np.asarray(actions, np.int32)
        low, high = np.array(self.bounds, np.float32)
        return low + (np.clip(actions, -1, 1) + 1) / 2 * (high - low)

    def random(self, generator: np.random.Generator, worlds: int) -> np.ndarray:
        if self.bounds is None:
            return generator.integers(self.count, size=worlds, dtype=np.int32)
        return generator.uniform(-1, 1, (worlds, self.count)).astype(np.float32)


class Levels(NamedTuple):
    """Of Procgen."""

    first: int
    number: int


class Stepped(NamedTuple):
    observations: np.ndarray  # an episode's last one, if it has just ended
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated


class Description(NamedTuple):
    text: str
    facts: dict[str, float]  # for linear probes
    details: str = ""  # a longer text, for a model that can read more


class VectorEnv(Protocol):
    """Each method is for the environments in `slots`, in that order. The same seeds and calls give the same results."""

    actions: ActionSpace
    time_limit: int | None

    def reset(self, slots: np.ndarray) -> np.ndarray:
        """Observations are (N, size) float32, or if it was made for frames, (N, H, W, 3) uint8."""

    def step(self, actions: np.ndarray, slots: np.ndarray) -> Stepped:
        """It never resets. A world whose episode has ended must be reset before its next step."""

    def describe(self, slots: np.ndarray) -> Sequence[Description]: ...

    def pictures(self, slots: np.ndarray) -> np.ndarray:
        """(N, H, W, 3) uint8, for people."""


class VectorEnvWrapper:
    """Passes every call on. A subclass overrides those that it changes."""

    def __init__(self, envs: VectorEnv) -> None:
        self._envs = envs
        self.actions = envs.actions
        self.time_limit = envs.time_limit

    def reset(self, slots: np.ndarray) -> np.ndarray:
        return self._envs.reset(slots)

    def step(self, actions: np.ndarray, slots: np.ndarray) -> Stepped:
        return self._envs.step(actions, slots)

    def describe(self, slots: np.ndarray) -> Sequence[Description]:
        return self._envs.describe(slots)

    def pictures(self, slots: np.ndarray) -> np.ndarray:
        return self._envs.pictures(slots)


def resized(frames: np.ndarray, size: int) -> np.ndarray:
    from PIL import Image

    if frames.shape[1:3] == (size, size):
        return np.ascontiguousarray(frames)
    return np.array([Image.fromarray(frame).resize((size, size), Image.Resampling.BOX) for frame in frames])


MakeEnvs = Callable[[list[int]], VectorEnv]
"""From a seed for each slot."""
