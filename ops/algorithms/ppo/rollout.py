"""What a collector hands to the update, and the advantages that follow from it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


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


def estimate_advantages(rollout: Rollout, gamma: float, gae_lambda: float) -> jax.Array:
    """GAE. A truncated episode bootstraps and a terminated one doesn't; neither sees the next episode."""
    errors = rollout.rewards + gamma * jnp.where(rollout.terminated, 0, rollout.next_values) - rollout.values
    decays = jnp.where(rollout.ended, 0, gamma * gae_lambda)

    def accumulate(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        error, decay = step
        advantage = error + decay * later
        return advantage, advantage

    return jax.lax.scan(accumulate, jnp.zeros_like(errors[0]), (errors, decays), reverse=True)[1]


def estimate_bonus_advantages(rollout: Rollout, gamma: float, gae_lambda: float) -> jax.Array:
    """For a bonus with its own values. It runs on across episodes, so that dying costs no novelty."""
    never = jnp.zeros_like(rollout.terminated)
    endless = rollout._replace(
        rewards=rollout.bonuses,
        values=rollout.bonus_values,
        next_values=jnp.concatenate([rollout.bonus_values[1:], rollout.last_bonus_values[None]]),
        terminated=never,
        truncated=never,
    )
    return estimate_advantages(endless, gamma, gae_lambda)
