"""A network's weights with their optimiser, gradient steps on them, and saving them as arrays."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ops.policies.flax_network import Params
from resources.errors import CraftlineError


class TrainState(NamedTuple):
    params: Params
    optimiser: optax.OptState


class Objective(Protocol):
    @property
    def optimiser(self) -> optax.GradientTransformation: ...

    def loss(self, params: Params, batch: Any, /) -> tuple[jax.Array, Any]:
        """With what to log."""


def apply_gradients(
    objective: Objective, state: TrainState, data: Any, order: Any, *, is_stepwise: bool = False
) -> tuple[TrainState, Any]:
    """A step for each row of `order`, which picks rows of `data`. Returns the mean of what was logged.

    `is_stepwise` is for a number of steps that varies, and for convolutions, whose gradients are many times slower
    inside a compiled loop on a CPU.
    """
    if not is_stepwise:
        return _in_one_loop(objective, state, data, order)
    logged = []
    for rows in order:
        state, metrics = _step(objective, data, state, rows)
        logged.append(metrics)
    return state, jax.tree.map(lambda *values: jnp.stack(values).mean(), *logged)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def gradient_step(objective: Objective, state: TrainState, batch: Any) -> tuple[TrainState, Any]:
    """One step, with what to log."""
    gradients, metrics = jax.grad(objective.loss, has_aux=True)(state.params, batch)
    changes, optimiser = objective.optimiser.update(gradients, state.optimiser)
    return TrainState(optax.apply_updates(state.params, changes), optimiser), metrics


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _in_one_loop(objective: Objective, state: TrainState, data: Any, order: jax.Array) -> tuple[TrainState, Any]:
    state, metrics = jax.lax.scan(functools.partial(_step, objective, data), state, order)
    return state, jax.tree.map(jnp.mean, metrics)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _step(objective: Objective, data: Any, state: TrainState, rows: jax.Array) -> tuple[TrainState, Any]:
    return gradient_step(objective, state, jax.tree.map(lambda leaf: leaf[rows], data))


def as_arrays(tree: Any, prefix: str = "") -> dict[str, np.ndarray]:
    return {f"{prefix}{position}": np.asarray(leaf) for position, leaf in enumerate(jax.tree.leaves(tree))}


def from_arrays(like: Any, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Any:
    old, structure = jax.tree.flatten(like)
    leaves = [jnp.asarray(arrays[f"{prefix}{position}"]) for position in range(len(old))]
    return jax.tree.unflatten(structure, leaves)


class Diverged(CraftlineError):
    """The loss is not finite."""
