"""PPO skips the observation columns that are zero. In the full game, that is most of the first layer's work.

To *narrow* a network is to keep only the rows of its first layers that belong to some columns, and to *widen* it is to
put those rows back among the others. A column is *set* if it is not zero in some observation.

Nothing is approximated. A zero column adds nothing to a sum, and a weight that has never had a gradient is
one that Adam leaves where it is. Only a CPU does this: a GPU would wait for the host at each choice of columns.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ops.policies.flax_network import ActorCritic, Network, Outputs, Params, forward
from resources.jax_runtime import jax_device

Tree = TypeVar("Tree")  # the weights, or anything that holds copies of their tree, such as Adam's state
LeafPath = tuple[Any, ...]  # the keys that lead to one array in a tree

MIN_COLUMNS = 2048  # with fewer, the savings don't pay for the extra compiling
# Acting reads up to this share of the columns, or else all. One step of 64 worlds sets about a tenth in the full game.
ACTING_SHARE = 1 / 8
SIZE_STEP = 256  # columns are trained in multiples of this, since each new number of them compiles the update again
MAX_TRAINING_SHARE = 0.75  # from this share of the columns on, all are trained


def can_narrow(network: Network) -> bool:
    """Say whether a network runs on a CPU, and has first layers that take the observation as it is."""
    # Frames go through convolutions first, and a label at the end of an observation is split off.
    if not isinstance(network, ActorCritic) or network.frame_shape or network.encoder or network.label_width:
        return False
    return jax_device().platform == "cpu"


def forward_sparsely(network: Network, params: Params, observations: jax.Array, memory: Any = None) -> Outputs:
    """Run a network on (N, size) observations, reading only the columns that some row sets, if they are few."""

    def on_all_columns() -> Outputs:
        return forward(network, params, observations, memory)

    if observations.shape[1] < MIN_COLUMNS or not can_narrow(network):
        return on_all_columns()

    is_set = observations.any(axis=0)
    max_columns = int(observations.shape[1] * ACTING_SHARE)

    def on_set_columns() -> Outputs:
        # Compiled shapes are fixed, so the list is filled up with a column that is zero.
        [columns] = jnp.nonzero(is_set, size=max_columns, fill_value=is_set.argmin())
        return forward(network, narrow(params, columns), observations[:, columns], memory)

    return jax.lax.cond(is_set.sum() <= max_columns, on_set_columns, on_all_columns)


def columns_to_train(optimiser_state: Any, observations: jax.Array) -> np.ndarray | None:
    """Return the sorted columns that an update on (..., size) observations must train, or None to train them all.

    They are those that are set now or were set earlier, with some others to round their number up.
    """
    if observations.shape[-1] < MIN_COLUMNS:
        return None
    is_live = np.asarray(_live_columns(optimiser_state, observations))
    count = (is_live.sum() // SIZE_STEP + 1) * SIZE_STEP
    if count >= MAX_TRAINING_SHARE * len(is_live):
        return None

    live_first = np.argsort(~is_live, kind="stable")
    return np.sort(live_first[:count])


@jax.jit
def _live_columns(optimiser_state: Any, observations: jax.Array) -> jax.Array:
    """Return a (size,) mask of the columns that an observation sets, or whose weights Adam is still moving."""
    masks = []
    for path, moment in jax.tree.leaves_with_path(optimiser_state):
        if _is_first_layer(path):
            masks.append(moment.any(axis=1))
    masks.append(observations.reshape(-1, observations.shape[-1]).any(axis=0))
    return jnp.stack(masks).any(axis=0)


def narrow(tree: Tree, columns: jax.Array) -> Tree:
    """Return a tree whose first layers take observations that have only these columns."""

    def narrow_leaf(path: LeafPath, leaf: jax.Array) -> jax.Array:
        return leaf[columns] if _is_first_layer(path) else leaf

    return jax.tree.map_with_path(narrow_leaf, tree)


def widen(narrowed: Tree, original: Tree, columns: jax.Array) -> Tree:
    """Return a narrowed tree at its full width, with the rows of all the other columns from `original`."""

    def widen_leaf(path: LeafPath, leaf: jax.Array, original_leaf: jax.Array) -> jax.Array:
        if _is_first_layer(path):
            return original_leaf.at[columns].set(leaf, unique_indices=True)
        return leaf

    return jax.tree.map_with_path(widen_leaf, narrowed, original)


def _is_first_layer(path: LeafPath) -> bool:
    """Say whether a leaf is a first layer's (size, width) kernel, or one of Adam's moments for it."""
    return jax.tree_util.keystr(path, simple=True, separator="/").endswith("hidden_0/kernel")
