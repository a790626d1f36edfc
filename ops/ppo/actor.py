"""Acting with a stored PPO snapshot."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from ops.policies.card import PolicyCard, snapshot_file
from ops.ppo.network import ActorCritic, Params
from ops.ppo.sparsity import forward_sparsely
from resources.jax_runtime import prepare_jax
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors


def load_ppo_actor(
    checkpoint: Artifact, card: PolicyCard, device: str, snapshot: int
) -> Callable[[np.ndarray, np.ndarray | None], np.ndarray]:
    prepare_jax(device)
    network = ActorCritic(card.action_count, card.width, card.depth)
    params = jax.device_put(unflatten_dict(read_tensors(checkpoint, snapshot_file(card, snapshot)), sep="/"))
    return lambda observations, _: np.array(_logits(network, params, observations))


@functools.partial(jax.jit, static_argnums=0)
def _logits(network: ActorCritic, params: Params, observations: jax.Array) -> jax.Array:
    return forward_sparsely(network, params, observations)[0]
