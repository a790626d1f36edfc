"""A stored Flax policy acts through a `FlaxActor`. Its network is rebuilt here from what its card says.

The *card* is the checkpoint's `policy.json`, and a *snapshot* is its weights at one point of training. A *label* is a
second input, such as a language model's hidden state, which is appended to the observation.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from ops.policies.card import PolicyCard, snapshot_file
from ops.policies.encoders import Encoder
from ops.policies.flax_network import ActorCritic, Network, Params
from ops.policies.frame_networks import FramePolicy, PhasicPolicy, RainbowNetwork
from ops.policies.sparsity import forward_sparsely
from ops.policies.vector_networks import SacNetwork, VectorPolicy
from resources.jax_runtime import on_jax_device, prepare_jax
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors

# Stored cards hold these classes' names and their fields' names, so neither may change.
_NETWORK_CLASSES: dict[str, Any] = {
    network_class.__name__: network_class
    for network_class in (FramePolicy, PhasicPolicy, RainbowNetwork, VectorPolicy, SacNetwork)
}


def describe_network(network: Any) -> dict[str, Any]:
    """Describe a Flax network in JSON, for a card's `network`: its class's name as `kind`, and then its fields."""
    description = {"kind": type(network).__name__}
    for field in dataclasses.fields(network):
        if field.name not in ("name", "parent"):  # which Flax adds to every module
            description[field.name] = getattr(network, field.name)
    return description


def network_of(card: PolicyCard, encoder: Encoder | None = None) -> Any:
    """Return the Flax network that a card describes, without its weights. `encoder` is the one that the card names."""
    if card.network:
        # JSON has turned the tuples into lists, and a network must be hashable.
        fields = {name: tuple(value) if isinstance(value, list) else value for name, value in card.network.items()}
        class_name: Any = fields.pop("kind")
        return _NETWORK_CLASSES[class_name](**fields)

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
        encoder=encoder,
    )


@dataclasses.dataclass(frozen=True)
class FlaxActor:
    """A `FlaxActor` runs a Flax network for a `Policy`, with NumPy in and out."""

    network: Network
    params: Params
    device: str = "auto"

    def run(
        self, head: str, observations: np.ndarray, labels: np.ndarray | None, memory: Any
    ) -> tuple[np.ndarray, Any]:
        """Return the `logits` or the `values` of (N, size) observations, and the memory after them, if it has any."""
        inputs = observations if labels is None else np.hstack([observations, labels])
        with on_jax_device(self.device):
            outputs, next_memory = _run_head(self.network, head, self.params, inputs, memory)
        if next_memory is not None:
            next_memory = np.array(next_memory)
        return np.array(outputs), next_memory


def load_flax_actor(
    checkpoint: Artifact, card: PolicyCard, device: str, snapshot: int, encoder: Encoder | None = None
) -> FlaxActor:
    """Load one snapshot of any Flax checkpoint onto a device. Snapshot -1 is the final weights."""
    prepare_jax()
    params = unflatten_dict(read_tensors(checkpoint, snapshot_file(card, snapshot)), sep="/")
    with on_jax_device(device):
        return FlaxActor(network_of(card, encoder), jax.device_put(params), device)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_head(network: Network, head: str, params: Params, inputs: jax.Array, memory: Any) -> tuple[jax.Array, Any]:
    """Return only one head's outputs and the memory, so that the other head is never computed."""
    outputs = forward_sparsely(network, params, inputs, memory)
    return getattr(outputs, head), outputs.memory
