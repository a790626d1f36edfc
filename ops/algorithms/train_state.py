"""The JAX learners share these tools for taking gradient steps, and for saving their state as named arrays."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ops.policies.flax_network import Params
from resources.errors import CraftlineError


class Diverged(CraftlineError):
    """Training has diverged: its loss is not finite."""


class TrainState(NamedTuple):
    """A `TrainState` holds a network's weights and the state of their optimiser."""

    params: Params
    optimiser_state: optax.OptState


class Objective(Protocol):
    """An `Objective` is a loss with its optimiser. It must be hashable, since JAX compiles once for each."""

    @property
    def optimiser(self) -> optax.GradientTransformation:
        """The optimiser turns the loss's gradients into changes of the weights."""

    def loss(self, params: Params, batch: Any, /) -> tuple[jax.Array, Any]:
        """Return the scalar loss of a batch, and a tree of metrics to log."""


@functools.partial(jax.jit, static_argnums=0, inline=True)
def gradient_step(objective: Objective, state: TrainState, batch: Any) -> tuple[TrainState, Any]:
    """Take one gradient step on a batch, and return the new state and the loss's metrics."""
    gradients, metrics = jax.grad(objective.loss, has_aux=True)(state.params, batch)
    changes, optimiser_state = objective.optimiser.update(gradients, state.optimiser_state)
    return TrainState(optax.apply_updates(state.params, changes), optimiser_state), metrics


def apply_gradients(
    objective: Objective, state: TrainState, data: Any, order: Any, *, is_stepwise: bool = False
) -> tuple[TrainState, Any]:
    """Take many gradient steps, and return the new state and the means of the loss's metrics.

    `data` is a tree of (rows, ...) arrays. `order` is (steps, batch_size): the rows of `data` that each step takes.

    The steps are compiled into one loop, unless `is_stepwise` is set. Set it for a number of steps that varies, and
    for convolutions, whose gradients are many times slower inside a compiled loop on a CPU.
    """
    if not is_stepwise:
        return _steps_in_one_loop(objective, state, data, order)

    metrics_by_step = []
    for rows in order:
        state, metrics = _step_on_rows(objective, data, state, rows)
        metrics_by_step.append(metrics)
    return state, mean_metrics(metrics_by_step)


def mean_metrics(metrics_by_step: Sequence[Any]) -> Any:
    """Return the mean of each metric, from a tree of metrics for each gradient step."""
    return jax.tree.map(lambda *values: jnp.stack(values).mean(), *metrics_by_step)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _steps_in_one_loop(objective: Objective, state: TrainState, data: Any, order: jax.Array) -> tuple[TrainState, Any]:
    state, metrics = jax.lax.scan(functools.partial(_step_on_rows, objective, data), state, order)
    return state, jax.tree.map(jnp.mean, metrics)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _step_on_rows(objective: Objective, data: Any, state: TrainState, rows: jax.Array) -> tuple[TrainState, Any]:
    batch = jax.tree.map(lambda leaf: leaf[rows], data)
    return gradient_step(objective, state, batch)


def as_arrays(tree: Any, prefix: str = "") -> dict[str, np.ndarray]:
    """Return a tree's leaves as NumPy arrays, each named by `prefix` and its position in the tree."""
    return {f"{prefix}{position}": np.asarray(leaf) for position, leaf in enumerate(jax.tree.leaves(tree))}


def from_arrays(like: Any, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Any:
    """Return a tree with the structure of `like`, and with the leaves that `as_arrays` gave."""
    old_leaves, structure = jax.tree.flatten(like)
    leaves = [jnp.asarray(arrays[f"{prefix}{position}"]) for position in range(len(old_leaves))]
    return jax.tree.unflatten(structure, leaves)
