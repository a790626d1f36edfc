"""The `Environment` protocol describes one world of a game as pure JAX functions.

A *world* is a single copy of the game, which callers batch with `vmap`. Built-in games and users' own follow this
protocol. A *scene* is whatever a prompt template is given about one observation, so that a language model can read it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from resources.store.observations import ObservationCodec

EnvState = Any
"""A world's state is a pytree of arrays whose shapes and types never change."""


@dataclass(frozen=True)
class EnvSpec:
    """An `EnvSpec` states what an environment's observations, actions and achievements are."""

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
    events: tuple[str, ...] = ()  # what `Environment.events` can tell has happened in a step

    @property
    def names_of_actions(self) -> tuple[str, ...]:
        """Every action has a name, which is its number if the game gives no `action_names`."""
        if self.action_names:
            return self.action_names
        return tuple(str(action) for action in range(self.action_count))

    @property
    def codec(self) -> ObservationCodec:
        """The codec packs this environment's observations for the store, and unpacks them."""
        return ObservationCodec(self.observation_size, self.binary_size, self.frame_shape, self.is_bytes)


class Outcome(NamedTuple):
    """An `Outcome` is what one action led to in one world."""

    observation: jax.Array  # (observation_size,) float32; the episode's last one if it has just ended
    state: EnvState
    reward: jax.Array
    terminated: jax.Array  # death or the goal: nothing follows
    truncated: jax.Array  # a time limit: the future still has value


class Environment(Protocol):
    """An `Environment` plays one world. `reset`, `step`, `achieved` and `render` are pure JAX functions."""

    @property
    def spec(self) -> EnvSpec:
        """The spec gives the sizes and names of observations, actions and achievements."""

    def reset(self, key: jax.Array) -> tuple[jax.Array, EnvState]:
        """Make a new world, and return its first observation, (observation_size,) float32, and its state."""

    def step(self, key: jax.Array, state: EnvState, action: jax.Array) -> Outcome:
        """Take one action. This never resets the world, even when the episode ends."""

    def achieved(self, state: EnvState) -> jax.Array:
        """Return a flag for each of `spec.achievements`, set if the episode has earned it."""

    def render(self, state: EnvState) -> jax.Array:
        """Draw a state as (H, W, 3) values from 0 to 255. Only image labels and videos need this."""

    def describe(self, observations: np.ndarray) -> Sequence[Any]:
        """Return the `scene` that a prompt template gets, for each of N observations. A string will do."""

    def events(self, before: np.ndarray, actions: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Return (N, len(spec.events)) flags for what happened in N steps. Only a game that names events needs this."""


def as_bytes(frame: jax.Array) -> jax.Array:
    """Round a frame from `Environment.render` to uint8."""
    return jax.numpy.round(frame).clip(0, 255).astype(np.uint8)
