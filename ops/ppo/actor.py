"""Acting with a stored Flax policy: PPO's, or an online arm's."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from ops.policies.card import PolicyCard, snapshot_file
from ops.ppo.network import ActorCritic, Params
from ops.ppo.sparsity import forward_sparsely
from resources.jax_runtime import prepare_jax
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors


def network_of(card: PolicyCard) -> ActorCritic:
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
    network: ActorCritic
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
def _run(network: ActorCritic, head: str, params: Params, inputs: jax.Array, memory: Any) -> tuple[jax.Array, Any]:
    outputs = forward_sparsely(network, params, inputs, memory)
    return getattr(outputs, head), outputs.memory
