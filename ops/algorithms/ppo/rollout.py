"""What a collector hands to the update, and the rows that are cut from it."""

from typing import Any, NamedTuple

import jax


class Rollout(NamedTuple):
    """Fields start with (steps, worlds), unless they say otherwise. One that a variant doesn't use is None."""

    observations: jax.Array
    actions: jax.Array
    log_probs: jax.Array
    values: jax.Array
    rewards: jax.Array
    next_values: jax.Array  # of the observation that the action led to, before any reset
    terminated: jax.Array
    truncated: jax.Array
    memory: Any = None  # (worlds, units), before the first step
    last_observations: Any = None  # (worlds, size), after the last step
    bonuses: Any = None
    bonus_values: Any = None  # where the bonus has a value head of its own
    last_bonus_values: Any = None  # (worlds,)
    targets: Any = None  # of an auxiliary loss

    @property
    def ended(self) -> jax.Array:
        return self.terminated | self.truncated


class Minibatch(NamedTuple):
    """Rows are steps. With memory they are worlds, each with all its steps in order."""

    observations: jax.Array
    actions: jax.Array
    log_probs: jax.Array
    values: jax.Array
    advantages: jax.Array
    bonus_values: Any = None
    bonus_advantages: Any = None
    ended: Any = None
    memory: Any = None
    targets: Any = None
