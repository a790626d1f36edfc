"""The actor in an Orbax checkpoint of Craftax_Baselines, under the names of the layout that computes the same."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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

# Flax numbers the layers in the order that they are made, and each network makes its actor's first.
_SYMBOLIC = {"Dense_0": "actor_fc1", "Dense_1": "actor_fc2", "Dense_2": "actor_fc3", "Dense_3": "actor_out"}
_PIXELS = {
    f"{kind}_{n}": f"{name}{n + 1}" for kind, name in (("Conv", "conv"), ("Dense", "actor_fc")) for n in range(3)
}
_AROUND_THE_CELL = {"Dense_0": "embedding", "Dense_1": "actor_fc1", "Dense_2": "actor_fc2", "Dense_3": "actor_out"}
_GATES = ("ir", "iz", "in", "hr", "hz", "hn")
# ppo_rnn.py first makes a cell without weights, only to get an empty memory. A copy that doesn't has GRUCell_0.
_RECURRENT = [
    _AROUND_THE_CELL | {f"ScannedRNN_0/{cell}/{gate}": f"gru_{gate}" for gate in _GATES}
    for cell in ("GRUCell_1", "GRUCell_0")
]
_CHANNELS = 32


def read_orbax(folder: Path) -> dict[str, Tensor]:
    params = _restore(folder)
    layers = sorted({name.rpartition("/")[0] for name in params})
    names = next((layout for layout in (*_RECURRENT, _PIXELS, _SYMBOLIC) if layout.keys() <= set(layers)), {})
    # The rest are critics: one for ppo.py and ppo_rnn.py, and two for ppo_rnd.py.
    others = [layer for layer in layers if layer not in names]
    counts = (4, 8) if names is _SYMBOLIC else (2,) if names is _PIXELS else (3,)
    if not names or len(others) not in counts or not all(layer.startswith("Dense_") for layer in others):
        listed = ", ".join(layers[:12]) or "none"
        raise BadFile(folder, f"it is no network of ppo.py, ppo_rnd.py or ppo_rnn.py. Its layers are {listed}")
    if names is _PIXELS and len(params["Dense_0/kernel"]) not in FRAMES_BY_FEATURES:
        features = len(params["Dense_0/kernel"])
        raise BadFile(folder, f"it takes {features} features, so it is not ppo.py's network for Craftax's frames")
    weights = {}
    for key, array in params.items():
        layer, _, kind = key.rpartition("/")
        if not np.isfinite(array).all():
            raise BadFile(folder, f"{key} holds a NaN or an infinity")
        if layer in names:
            own = _channels_first(array) if names is _PIXELS and key == "Dense_0/kernel" else array
            own = own.transpose(3, 2, 0, 1) if own.ndim == 4 else own.T
            weights[f"{names[layer]}.{'weight' if kind == 'kernel' else kind}"] = torch.tensor(own).contiguous()
    return weights


def _restore(folder: Path) -> dict[str, np.ndarray]:
    """As NumPy's arrays, since the GPU that it was saved from is not here."""
    prepare_jax()
    logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            outline = checkpointer.metadata(folder).item_metadata  # none before Orbax 0.5, which saved one file
            as_numpy = outline and jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), outline.tree)
            tree: Any = checkpointer.restore(folder, restore_args=as_numpy)
        while isinstance(tree.get("params"), Mapping):  # a TrainState's, and then the variables'
            tree = tree["params"]
        return {name: np.asarray(array, np.float32) for name, array in flatten_dict(tree, sep="/").items()}
    except Exception as error:  # Orbax and TensorStore raise many kinds
        raise BadFile(
            folder, f"Orbax can't read a network from it ({one_line(error)[:160]}). Copy it again, whole"
        ) from error


def _channels_first(kernel: np.ndarray) -> np.ndarray:
    """Flax flattens a frame's features by row, column and channel, and torch by channel first."""
    return kernel.reshape(-1, _CHANNELS, kernel.shape[1]).swapaxes(0, 1).reshape(kernel.shape)
