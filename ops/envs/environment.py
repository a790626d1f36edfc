"""The protocol that an environment follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from resources.store.observations import ObservationCodec

State = Any
"""A pytree of arrays whose shapes and types never change."""


@dataclass(frozen=True)
class EnvSpec:
    observation_size: int
    action_count: int
    binary_size: int = 0  # leading observation columns that are only ever 0 or 1; stored as bits
    achievements: tuple[str, ...] = ()
    best_return: float | None = None
    has_score: bool = False  # whether the geometric mean of achievement rates is a standard measure
    action_names: tuple[str, ...] = ()  # for prompts with history; without them, actions are numbered
    frame_shape: tuple[int, ...] | None = None  # (H, W, 3), where an observation is a flattened frame
    is_bytes: bool = False  # every value is one of `resources.store.observations.LEVELS`; stored as a byte
    floors: tuple[str, ...] = ()  # below the first, in order; each has the achievement `enter_<floor>`
    free_actions: tuple[str, ...] = ()  # if any, a player is told that these and all with an effect are possible

    @property
    def names_of_actions(self) -> tuple[str, ...]:
        return self.action_names or tuple(map(str, range(self.action_count)))

    @property
    def codec(self) -> ObservationCodec:
        return ObservationCodec(self.observation_size, self.binary_size, self.frame_shape, self.is_bytes)


def as_bytes(frame: jax.Array) -> jax.Array:
    """From what `render` gives."""
    return jax.numpy.round(frame).clip(0, 255).astype(np.uint8)


class Outcome(NamedTuple):
    observation: jax.Array  # (observation_size,) float32; the episode's last one if it has just ended
    state: State
    reward: jax.Array
    terminated: jax.Array  # death or the goal: nothing follows
    truncated: jax.Array  # a time limit: the future still has value


class Environment(Protocol):
    """One world. `reset`, `step` and `achieved` are pure JAX functions, and `step` never resets."""

    @property
    def spec(self) -> EnvSpec: ...

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]: ...

    def step(self, key: jax.Array, state: State, action: jax.Array) -> Outcome: ...

    def achieved(self, state: State) -> jax.Array:
        """One flag for each of `spec.achievements`."""

    def render(self, state: State) -> jax.Array:
        """(H, W, 3) from 0 to 255, as a pure JAX function. Needed only for image labels and videos."""

    def describe(self, observations: np.ndarray) -> Sequence[Any]:
        """For each row, the `scene` that a prompt template gets. A string will do."""
