"""Acting with a skill's experts. The memory is the position in the chain, and the last observation."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from ops.envs.craftax.layout import Layout, layout_of
from ops.policies.flax_actor import network_of
from ops.policies.flax_network import ActorCritic, Network, Params, forward
from ops.policies.loading import PolicyLoader
from ops.studies.skills.chain import Chain, chain_of
from ops.studies.skills.experts import Experts, TaskConditioned, chain_for
from ops.studies.skills.progress import judge
from ops.studies.skills.settings import MODULES
from resources.jax_runtime import prepare_jax
from resources.store.artifact import Artifact
from resources.store.tensors import WEIGHTS, read_tensors


def memory_size(layout: Layout) -> int:
    return layout.size + 1


@dataclass(frozen=True)
class SkillActor:
    chain: Chain
    layout: Layout
    network: Network  # its observations end with the position in the chain
    params: Params

    @classmethod
    def of_experts(cls, chain: Chain, layout: Layout, expert: ActorCritic, experts: Mapping[str, Params]) -> Self:
        network = Experts(expert, tuple(task.name for task in chain.tasks))
        return cls(chain, layout, network, {name: experts[name] for name in chain.experts})

    def run(
        self, head: str, observations: np.ndarray, labels: np.ndarray | None, memory: Any
    ) -> tuple[np.ndarray, Any]:
        if memory is None:
            memory = np.zeros((len(observations), memory_size(self.layout)), np.float32)
        outputs, memory = _run(self.chain, self.layout, self.network, head, self.params, observations, memory)
        return np.array(outputs), np.array(memory)


def read_experts(checkpoint: Artifact) -> dict[str, Params]:
    return jax.device_put(unflatten_dict(read_tensors(checkpoint, WEIGHTS), sep="/"))


class SkillLoader(PolicyLoader):
    """For a skill, and for its controls, which have one network in place of the experts."""

    def actor(self, device: str, snapshot: int = -1) -> SkillActor:
        assert self.card.env
        prepare_jax(device)
        chain, layout = chain_of(*self.checkpoint.read_json(MODULES)), layout_of(self.card.env.name)
        expert, params = network_of(self.card).clone(memory=0), read_experts(self.checkpoint)
        if control := self.checkpoint.manifest.settings.get("arm"):
            chain = chain_for(control, chain)
            return SkillActor(chain, layout, TaskConditioned(expert, len(chain.tasks)), params)
        return SkillActor.of_experts(chain, layout, expert, params)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run(
    chain: Chain, layout: Layout, network: Network, head: str, params: Params, seen: jax.Array, memory: jax.Array
) -> tuple[jax.Array, jax.Array]:
    before, positions = memory[:, :-1], memory[:, -1]
    done = jax.vmap(functools.partial(judge, chain, layout))(positions, before, seen).done
    has_started = before.any(axis=1)  # an observation is never all zeros: the player faces some way
    routed = jnp.column_stack([seen, positions + (done & has_started)])
    return getattr(forward(network, params, routed), head), routed
