"""Skipping the observation columns that are zero. In the full game that is most of the first layer's work.

Nothing is approximated. A zero column adds nothing to a sum, and a weight that has never had a gradient is
one that Adam leaves where it is. Only a CPU does this: a GPU would wait for the host at each choice of columns.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ops.policies.flax_network import ActorCritic, Network, Outputs, Params, forward
from resources.jax_runtime import jax_device

Tree = TypeVar("Tree")

MIN_COLUMNS = 2048  # with fewer, the savings don't pay for the extra compiling
ACTING_SHARE = 1 / 8  # one step of 64 worlds sets about a tenth of the full game's columns
SIZE_STEP = 256  # the update is compiled again for each number of columns


def can_narrow(network: Network) -> bool:
    """Its first layers must take the observation as it is."""
    return isinstance(network, ActorCritic) and not (network.frame_shape or network.label_width) and _is_on_a_cpu()


def forward_sparsely(network: Network, params: Params, observations: jax.Array, memory: Any = None) -> Outputs:
    """`forward` for (N, size), reading only the columns that some row sets, if they are few."""
    if observations.shape[1] < MIN_COLUMNS or not can_narrow(network):
        return forward(network, params, observations, memory)
    is_set = observations.any(axis=0)
    room = int(observations.shape[1] * ACTING_SHARE)

    def on_set_columns() -> Outputs:
        [columns] = jnp.nonzero(is_set, size=room, fill_value=is_set.argmin())
        return forward(network, narrow(params, columns), observations[:, columns], memory)

    return jax.lax.cond(is_set.sum() <= room, on_set_columns, lambda: forward(network, params, observations, memory))


def columns_to_train(optimiser: Any, observations: jax.Array) -> np.ndarray | None:
    """Those set now or earlier, with some others to round their number up. None if that is nearly all."""
    if observations.shape[-1] < MIN_COLUMNS:
        return None
    is_live = np.asarray(_live_columns(optimiser, observations))
    count = (is_live.sum() // SIZE_STEP + 1) * SIZE_STEP
    return np.sort(np.argsort(~is_live, kind="stable")[:count]) if count < 0.75 * len(is_live) else None


def narrow(tree: Tree, columns: jax.Array) -> Tree:
    """Weights, or anything that holds copies of their tree, for observations that have only `columns`."""
    return _on_first_layers(lambda kernel: kernel[columns], tree)


def widen(narrowed: Tree, whole: Tree, columns: jax.Array) -> Tree:
    return _on_first_layers(lambda rows, kernel: kernel.at[columns].set(rows, unique_indices=True), narrowed, whole)


@jax.jit
def _live_columns(optimiser: Any, observations: jax.Array) -> jax.Array:
    moments = [leaf.any(axis=1) for path, leaf in jax.tree.leaves_with_path(optimiser) if _is_first_layer(path)]
    return jnp.stack([*moments, observations.reshape(-1, observations.shape[-1]).any(axis=0)]).any(axis=0)


def _on_first_layers(change: Callable[..., jax.Array], *trees: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, *leaves: change(*leaves) if _is_first_layer(path) else leaves[0], *trees)


def _is_on_a_cpu() -> bool:
    return jax_device().platform == "cpu"


def _is_first_layer(path: tuple[Any, ...]) -> bool:
    return jax.tree_util.keystr(path, simple=True, separator="/").endswith("hidden_0/kernel")
