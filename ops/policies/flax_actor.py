"""Acting with a stored Flax policy."""

import functools
from dataclasses import dataclass, fields
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from ops.policies.card import PolicyCard, snapshot_file
from ops.policies.flax_network import ActorCritic, Network, Params
from ops.policies.frame_networks import FramePolicy, PhasicPolicy, RainbowNetwork
from ops.policies.sparsity import forward_sparsely
from ops.policies.vector_networks import SacNetwork, VectorPolicy
from resources.jax_runtime import prepare_jax
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors

_NETWORKS: dict[str, Any] = {
    kind.__name__: kind for kind in (FramePolicy, PhasicPolicy, RainbowNetwork, VectorPolicy, SacNetwork)
}


def described(network: Any) -> dict[str, Any]:
    """For a card's `network`."""
    own = {
        field.name: getattr(network, field.name) for field in fields(network) if field.name not in ("name", "parent")
    }
    return {"kind": type(network).__name__, **own}


def network_of(card: PolicyCard) -> Any:
    if card.network:
        given = {key: tuple(value) if isinstance(value, list) else value for key, value in card.network.items()}
        kind: Any = given.pop("kind")
        return _NETWORKS[kind](**given)
    return ActorCritic(
        card.action_count,
        card.width,
        card.depth,
        frame_shape=card.frame_shape,
        shares_frames=card.player == "ppo",
        memory=card.memory,
        has_bonus_values=card.has_bonus_values,
        label_width=card.label_width or 0,
        fusion=card.fusion,
    )


@dataclass(frozen=True)
class FlaxActor:
    network: Network
    params: Params

    def run(
        self, head: str, observations: np.ndarray, labels: np.ndarray | None, memory: Any
    ) -> tuple[np.ndarray, Any]:
        inputs = observations if labels is None else np.hstack([observations, labels])
        outputs, memory = _run(self.network, head, self.params, inputs, memory)
        return np.array(outputs), memory if memory is None else np.array(memory)


def load_ppo_actor(checkpoint: Artifact, card: PolicyCard, device: str, snapshot: int) -> FlaxActor:
    prepare_jax(device)
    params = unflatten_dict(read_tensors(checkpoint, snapshot_file(card, snapshot)), sep="/")
    return FlaxActor(network_of(card), jax.device_put(params))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(network: Network, head: str, params: Params, inputs: jax.Array, memory: Any) -> tuple[jax.Array, Any]:
    outputs = forward_sparsely(network, params, inputs, memory)
    return getattr(outputs, head), outputs.memory
