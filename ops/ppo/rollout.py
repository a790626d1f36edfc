"""What a collector hands to the update, and the advantages that follow from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Rollout(NamedTuple):
    """Every field starts with (steps, worlds)."""

    observations: jax.Array
    actions: jax.Array
    log_probs: jax.Array
    values: jax.Array
    rewards: jax.Array
    next_values: jax.Array  # of the observation that the action led to, before any reset
    terminated: jax.Array
    truncated: jax.Array


def estimate_advantages(rollout: Rollout, gamma: float, gae_lambda: float) -> jax.Array:
    """GAE. A truncated episode bootstraps and a terminated one doesn't; neither sees the next episode."""
    errors = rollout.rewards + gamma * jnp.where(rollout.terminated, 0, rollout.next_values) - rollout.values
    decays = jnp.where(rollout.terminated | rollout.truncated, 0, gamma * gae_lambda)

    def accumulate(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        error, decay = step
        advantage = error + decay * later
        return advantage, advantage

    return jax.lax.scan(accumulate, jnp.zeros_like(errors[0]), (errors, decays), reverse=True)[1]
