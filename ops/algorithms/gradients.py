"""Gradient steps over minibatches, for PPO's update and for the networks that plug into it."""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from ops.policies.flax_network import Params


class Learning(NamedTuple):
    params: Params
    optimiser: optax.OptState


class Objective(Protocol):
    @property
    def optimiser(self) -> optax.GradientTransformation: ...

    def gradients(self, params: Params, batch: Any, /) -> tuple[Params, Any]:
        """With what to log."""


def descend(
    objective: Objective, learning: Learning, data: Any, order: Any, *, is_stepwise: bool = False
) -> tuple[Learning, Any]:
    """A step for each row of `order`, which picks rows of `data`. Returns the mean of what was logged.

    `is_stepwise` is for a number of steps that varies, and for convolutions, whose gradients are many times slower
    inside a compiled loop on a CPU.
    """
    if not is_stepwise:
        return _in_one_loop(objective, learning, data, order)
    logged = []
    for rows in order:
        learning, metrics = _step(objective, data, learning, rows)
        logged.append(metrics)
    return learning, jax.tree.map(lambda *values: jnp.stack(values).mean(), *logged)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def step_on(objective: Objective, learning: Learning, batch: Any) -> tuple[Learning, Any]:
    """One step, with what to log."""
    gradients, metrics = objective.gradients(learning.params, batch)
    changes, optimiser = objective.optimiser.update(gradients, learning.optimiser)
    return Learning(optax.apply_updates(learning.params, changes), optimiser), metrics


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _in_one_loop(objective: Objective, learning: Learning, data: Any, order: jax.Array) -> tuple[Learning, Any]:
    learning, metrics = jax.lax.scan(functools.partial(_step, objective, data), learning, order)
    return learning, jax.tree.map(jnp.mean, metrics)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _step(objective: Objective, data: Any, learning: Learning, rows: jax.Array) -> tuple[Learning, Any]:
    return step_on(objective, learning, jax.tree.map(lambda leaf: leaf[rows], data))
