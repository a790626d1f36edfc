"""The actor in an Orbax checkpoint of Craftax_Baselines is converted to the torch layout that computes the same.

Craftax_Baselines is the repository of Craftax's reference agents: `ppo.py`, `ppo_rnd.py` and `ppo_rnn.py`. A *layout*
is one of the architectures that Craftline can run an imported network as. The `imported_policy` asset calls this.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import torch
from flax.traverse_util import flatten_dict
from torch import Tensor

from ops.data.imports.archive import BadFile
from ops.policies.imported_networks import FRAMES_BY_FEATURES
from resources.errors import one_line
from resources.jax_runtime import prepare_jax

_CONV_CHANNELS = 32
_KERNEL_AFTER_CONVS = "Dense_0/kernel"


class _KnownNetwork(NamedTuple):
    """A network of Craftax_Baselines is known by its layers, which Flax numbers as they are made: the actor's first."""

    actor_layers: dict[str, str]  # torch's name for each, by Flax's
    critic_layer_counts: tuple[int, ...]  # how many dense layers it may have beside those


def _recurrent_network(cell: str) -> _KnownNetwork:
    layers = {"Dense_0": "embedding", "Dense_1": "actor_fc1", "Dense_2": "actor_fc2", "Dense_3": "actor_out"}
    for gate in ("ir", "iz", "in", "hr", "hz", "hn"):
        layers[f"ScannedRNN_0/{cell}/{gate}"] = f"gru_{gate}"
    return _KnownNetwork(layers, critic_layer_counts=(3,))


_SYMBOLIC = _KnownNetwork(
    {"Dense_0": "actor_fc1", "Dense_1": "actor_fc2", "Dense_2": "actor_fc3", "Dense_3": "actor_out"},
    critic_layer_counts=(4, 8),  # ppo.py has one critic, and ppo_rnd.py has two
)
_PIXELS = _KnownNetwork(
    {
        "Conv_0": "conv1",
        "Conv_1": "conv2",
        "Conv_2": "conv3",
        "Dense_0": "actor_fc1",
        "Dense_1": "actor_fc2",
        "Dense_2": "actor_fc3",
    },
    critic_layer_counts=(2,),
)
# The symbolic network comes last, since the others have its layers' names too.
_KNOWN_NETWORKS = (
    # ppo_rnn.py first makes a cell without weights, only to get an empty memory. A copy that doesn't has GRUCell_0.
    _recurrent_network("GRUCell_1"),
    _recurrent_network("GRUCell_0"),
    _PIXELS,
    _SYMBOLIC,
)


def read_orbax(folder: Path) -> dict[str, Tensor]:
    """Return the actor's weights, with the names and shapes that they have in torch. Critics are left out."""
    params = _restore_params(folder)
    network = _identify_network(folder, params)

    weights = {}
    for key, array in params.items():
        if not np.isfinite(array).all():
            raise BadFile(folder, f"{key} holds a NaN or an infinity")
        layer, _, flax_name = key.rpartition("/")
        if layer not in network.actor_layers:
            continue

        if network is _PIXELS and key == _KERNEL_AFTER_CONVS:
            array = _with_inputs_by_channel(array)
        torch_name = "weight" if flax_name == "kernel" else flax_name
        weights[f"{network.actor_layers[layer]}.{torch_name}"] = _to_torch(array)
    return weights


def _restore_params(folder: Path) -> dict[str, np.ndarray]:
    """Return the parameters by their paths, as NumPy's arrays, since the GPU that they were saved from is not here."""
    prepare_jax()
    logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            metadata = checkpointer.metadata(folder).item_metadata  # none before Orbax 0.5, which saved one file
            restore_args = None
            if metadata:
                restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), metadata.tree)
            tree: Any = checkpointer.restore(folder, restore_args=restore_args)

        while isinstance(tree.get("params"), Mapping):  # a TrainState's, and then the variables'
            tree = tree["params"]
        return {name: np.asarray(array, np.float32) for name, array in flatten_dict(tree, sep="/").items()}
    except Exception as error:  # Orbax and TensorStore raise many kinds
        raise BadFile(
            folder, f"Orbax can't read a network from it ({one_line(error)[:160]}). Copy it again, whole"
        ) from error


def _identify_network(folder: Path, params: Mapping[str, np.ndarray]) -> _KnownNetwork:
    layers = {name.rpartition("/")[0] for name in params}
    network = next((known for known in _KNOWN_NETWORKS if known.actor_layers.keys() <= layers), None)
    if network is None or not _has_only_critics_beside_actor(network, layers):
        listed = ", ".join(sorted(layers)[:12]) or "none"
        raise BadFile(folder, f"it is no network of ppo.py, ppo_rnd.py or ppo_rnn.py. Its layers are {listed}")

    if network is _PIXELS:
        features = len(params[_KERNEL_AFTER_CONVS])
        if features not in FRAMES_BY_FEATURES:
            raise BadFile(folder, f"it takes {features} features, so it is not ppo.py's network for Craftax's frames")
    return network


def _has_only_critics_beside_actor(network: _KnownNetwork, layers: set[str]) -> bool:
    other_layers = layers - network.actor_layers.keys()
    are_dense = all(layer.startswith("Dense_") for layer in other_layers)
    return are_dense and len(other_layers) in network.critic_layer_counts


def _with_inputs_by_channel(kernel: np.ndarray) -> np.ndarray:
    """Reorder the rows of the (features, out) kernel that follows the convolutions.

    Flax flattens a frame's features by row, column and channel, and torch by channel first.
    """
    return kernel.reshape(-1, _CONV_CHANNELS, kernel.shape[1]).swapaxes(0, 1).reshape(kernel.shape)


def _to_torch(array: np.ndarray) -> Tensor:
    """Turn a convolution's (H, W, in, out) into (out, in, H, W), and a dense layer's (in, out) into (out, in)."""
    transposed = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
    return torch.tensor(transposed).contiguous()
