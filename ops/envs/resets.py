"""Replacing finished worlds inside a compiled loop. Making a Craftax world costs 15 to 50 steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ops.envs.environment import Environment, State


class Batch(NamedTuple):
    observations: jax.Array  # (N, observation_size)
    states: State  # each leaf (N, ...)


Reset = Callable[[jax.Array, Batch, jax.Array], Batch]
"""(key, worlds, which of them have ended) -> worlds"""


def put(worlds: Batch, slot: jax.Array | int, world: tuple[jax.Array, State]) -> Batch:
    return jax.tree.map(lambda leaves, leaf: leaves.at[slot].set(leaf), worlds, Batch(*world))


def on_demand(env: Environment) -> Reset:
    """Makes exactly the worlds that are needed, one after another."""

    def reset(key: jax.Array, worlds: Batch, ended: jax.Array) -> Batch:
        def replace_next(carry: tuple[Batch, jax.Array]) -> tuple[Batch, jax.Array]:
            worlds, waiting = carry
            slot = waiting.argmax()
            return put(worlds, slot, env.reset(jax.random.fold_in(key, slot))), waiting.at[slot].set(False)

        return jax.lax.while_loop(lambda carry: carry[1].any(), replace_next, (worlds, ended))[0]

    return reset


def optimistic(env: Environment, ratio: int) -> Reset:
    """Makes one world for every `ratio` slots at each step. If more episodes end at once, some share a world."""

    def reset(key: jax.Array, worlds: Batch, ended: jax.Array) -> Batch:
        count = -(-len(ended) // ratio)
        fresh = Batch(*jax.vmap(env.reset)(jax.random.split(key, count)))
        choice = (jnp.cumsum(ended) - 1) % count

        def replace(old: jax.Array, new: jax.Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(ended, range(1, old.ndim)), new[choice], old)

        return jax.tree.map(replace, worlds, fresh)

    return reset
