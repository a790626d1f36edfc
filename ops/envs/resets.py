"""Replacing finished worlds inside a compiled loop. Making a Craftax world costs 15 to 50 steps."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ops.envs.environment import Environment, Outcome, State


class Batch(NamedTuple):
    observations: jax.Array  # (N, observation_size)
    states: State  # each leaf (N, ...)


class StepOutput(NamedTuple):
    """One step of every world."""

    worlds: Batch  # with a new one wherever an episode ended
    reached: jax.Array  # the observations that the actions led to
    rewards: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    floors: jax.Array  # (N, floors): those that the episode has been on


Reset = Callable[[jax.Array, Batch, jax.Array], Batch]
"""(key, worlds, which of them have ended) -> worlds"""


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def advance(
    env: Environment, ratio: int | None, states: State, actions: jax.Array, step_key: jax.Array, reset_key: jax.Array
) -> StepOutput:
    """Without a `ratio`, worlds are made on demand."""
    outcome = step_all(env, step_key, states, actions)
    entries = jnp.array([env.spec.achievements.index(f"enter_{floor}") for floor in env.spec.floors], int)
    floors = jax.vmap(env.achieved)(outcome.state)[:, entries] if len(entries) else jnp.zeros((len(actions), 0), bool)
    ended = outcome.terminated | outcome.truncated
    worlds = replace_ended(env, ratio, reset_key, Batch(outcome.observation, outcome.state), ended)
    return StepOutput(worlds, outcome.observation, outcome.reward, outcome.terminated, outcome.truncated, floors)


def step_all(env: Environment, key: jax.Array, states: State, actions: jax.Array) -> Outcome:
    return jax.vmap(env.step)(jax.random.split(key, len(actions)), states, actions)


def replace_ended(env: Environment, ratio: int | None, key: jax.Array, worlds: Batch, ended: jax.Array) -> Batch:
    return (optimistic(env, ratio) if ratio else on_demand(env))(key, worlds, ended)


def put(worlds: Batch, slot: jax.Array | int, world: tuple[jax.Array, State]) -> Batch:
    return jax.tree.map(lambda leaves, leaf: leaves.at[slot].set(leaf), worlds, Batch(*world))


def where(mask: jax.Array, new: Batch, old: Batch) -> Batch:
    return jax.tree.map(lambda a, b: jnp.where(jnp.expand_dims(mask, range(1, a.ndim)), a, b), new, old)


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
        return where(ended, jax.tree.map(lambda leaf: leaf[choice], fresh), worlds)

    return reset
