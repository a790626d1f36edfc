"""Carrying an offline policy's weights from torch's layout to Flax's."""

import re
from collections.abc import Mapping

import numpy as np
from flax.traverse_util import unflatten_dict

from ops.policies.flax_network import Params

LAYERS_IN_A_FRAME_BLOCK, LAYERS_BEFORE_THE_BLOCKS = 3, 2


def flax_params(weights: Mapping[str, np.ndarray]) -> Params:
    """From `OfflineNetwork.state_dict()` to the parameters of an `ActorCritic` that computes the same."""
    return unflatten_dict(dict(_crossed(name, array) for name, array in weights.items()), sep=".")


def _crossed(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    name = re.sub(r"hidden\.(\d+)", lambda layer: f"hidden_{int(layer[1]) + 1}", name).replace(
        "observation", "hidden_0"
    )
    name = re.sub(r"frames\.(\d+)", lambda layer: f"frames.block_{_block(int(layer[1]))}", name)
    if not name.endswith(".weight"):
        return name, array
    if array.ndim == 1:
        return name.replace(".weight", ".scale"), array
    return name.replace(".weight", ".kernel"), array.transpose(*range(2, array.ndim), 1, 0)


def _block(layer: int) -> int:
    return (layer - LAYERS_BEFORE_THE_BLOCKS) // LAYERS_IN_A_FRAME_BLOCK
