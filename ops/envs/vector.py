"""`VectorEnv` is the one interface to environments that run side by side, each in a numbered slot.

Each copy of the game is a *world*, and is stepped from Python. Unlike Gymnasium's vector environments, a `VectorEnv`
never resets a world by itself, and can step only some of its slots. JAX, Gymnasium and envpool games each have one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np


@dataclass(frozen=True)
class ActionSpace:
    """An `ActionSpace` is one choice among `count` actions or, if it has bounds, `count` continuous values."""

    count: int
    bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # low and high, for each continuous value

    def to_game_actions(self, actions: np.ndarray) -> np.ndarray:
        """Convert a learner's actions to the game's, scaling continuous ones from [-1, 1] to the bounds."""
        if self.bounds is None:
            return np.asarray(actions, np.int32)
        low, high = np.array(self.bounds, np.float32)
        return low + (np.clip(actions, -1, 1) + 1) / 2 * (high - low)

    def sample(self, generator: np.random.Generator, worlds: int) -> np.ndarray:
        """Draw a learner's actions uniformly: (worlds,) choices, or (worlds, count) values from -1 to 1."""
        if self.bounds is None:
            return generator.integers(self.count, size=worlds, dtype=np.int32)
        return generator.uniform(-1, 1, (worlds, self.count)).astype(np.float32)


class LevelRange(NamedTuple):
    """`LevelRange` is a range of Procgen's levels: `number` of them, starting at `first`."""

    first: int
    number: int


class VectorStep(NamedTuple):
    """`VectorStep` is what one step of a `VectorEnv` led to. Each array has a row for each slot that was stepped."""

    observations: np.ndarray  # an episode's last one, if it has just ended
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    @property
    def ended(self) -> np.ndarray:
        """An episode has ended if it was terminated or truncated."""
        return self.terminated | self.truncated


class Description(NamedTuple):
    """A `Description` puts one world's state into a sentence or two, and into a few numbers."""

    text: str
    facts: dict[str, float]  # for linear probes
    details: str = ""  # a longer text, for a model that can read more


class VectorEnv(Protocol):
    """A `VectorEnv` holds a world in each of its slots. The same seeds and calls give the same results.

    Each method acts on the N worlds in `slots`, and its results are in that order.
    """

    actions: ActionSpace
    time_limit: int | None

    def reset(self, slots: np.ndarray) -> np.ndarray:
        """Start new episodes, and return their first observations.

        Observations are (N, size) float32, or (N, H, W, 3) uint8 if the environment was made for frames.
        """

    def step(self, actions: np.ndarray, slots: np.ndarray) -> VectorStep:
        """Take an action in each world. One whose episode has ended must be reset before its next step."""

    def describe(self, slots: np.ndarray) -> Sequence[Description]:
        """Describe the present state of each world."""

    def pictures(self, slots: np.ndarray) -> np.ndarray:
        """Draw the worlds for people to look at, as (N, H, W, 3) uint8."""


MakeEnvs = Callable[[list[int]], VectorEnv]
"""It makes a `VectorEnv` from a seed for each slot."""


class VectorEnvWrapper:
    """A `VectorEnvWrapper` passes every call on to another `VectorEnv`. A subclass overrides those that it changes."""

    def __init__(self, envs: VectorEnv) -> None:
        self._envs = envs
        self.actions = envs.actions
        self.time_limit = envs.time_limit

    def reset(self, slots: np.ndarray) -> np.ndarray:
        """Start new episodes in the wrapped worlds, and return their first observations."""
        return self._envs.reset(slots)

    def step(self, actions: np.ndarray, slots: np.ndarray) -> VectorStep:
        """Take an action in each of the wrapped worlds in `slots`."""
        return self._envs.step(actions, slots)

    def describe(self, slots: np.ndarray) -> Sequence[Description]:
        """Describe the present state of the wrapped worlds."""
        return self._envs.describe(slots)

    def pictures(self, slots: np.ndarray) -> np.ndarray:
        """Draw the wrapped worlds for people to look at, as (N, H, W, 3) uint8."""
        return self._envs.pictures(slots)


def resized(frames: np.ndarray, size: int) -> np.ndarray:
    """Scale (N, H, W, 3) uint8 frames to (N, size, size, 3), by averaging their pixels."""
    from PIL import Image

    if frames.shape[1:3] == (size, size):
        return np.ascontiguousarray(frames)
    return np.array([Image.fromarray(frame).resize((size, size), Image.Resampling.BOX) for frame in frames])
