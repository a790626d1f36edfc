"""A skill, or one of its controls, acts as a policy with a memory, in which it follows its own chain of tasks.

A *skill* is a *chain* of tasks that are done in order, with a network, or *expert*, for each. A *control* is the plain
PPO agent that it is compared with. The memory is needed because a task's test compares the observations before and
after a step. A *world* is one copy of the game, and a `Layout` says what an observation's columns mean.

A world's memory is its last observation, with its position in the chain appended.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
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
from ops.studies.skills.experts import Experts, TaskConditioned, control_chain
from ops.studies.skills.progress import judge_current_task
from ops.studies.skills.settings import MODULES
from resources.jax_runtime import on_jax_device, prepare_jax
from resources.store.artifact import Artifact
from resources.store.tensors import WEIGHTS, read_tensors


def memory_size(layout: Layout) -> int:
    """Return the number of values in a world's memory: an observation, and a position."""
    return layout.size + 1


@dataclass(frozen=True)
class SkillActor:
    """A `SkillActor` moves each world along the chain as its tasks get done, and runs the network at that position."""

    chain: Chain
    layout: Layout
    network: Network  # its observations end with the position in the chain
    params: Params
    device: str = "auto"

    @classmethod
    def of_experts(cls, chain: Chain, layout: Layout, expert: ActorCritic, experts: Mapping[str, Params]) -> Self:
        """Return the actor of a skill. `expert` is the architecture, and `experts` holds the weights by name."""
        params = {name: experts[name] for name in chain.expert_names}
        return cls(chain, layout, Experts.for_chain(expert, chain), params)

    def run(
        self, head: str, observations: np.ndarray, labels: np.ndarray | None, memory: Any
    ) -> tuple[np.ndarray, Any]:
        """Return the network's output named `head`, such as `logits`, and the new memory.

        `observations` is (worlds, size). `memory` is (worlds, size + 1), or None at the start. A skill reads no labels.
        """
        if memory is None:
            memory = np.zeros((len(observations), memory_size(self.layout)), np.float32)
        with on_jax_device(self.device):
            outputs, memory = _advance_and_run(
                self.chain, self.layout, self.network, head, self.params, observations, memory
            )
        return np.array(outputs), np.array(memory)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _advance_and_run(
    chain: Chain,
    layout: Layout,
    network: Network,
    head: str,
    params: Params,
    observations: jax.Array,
    memory: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    previous_observations = memory[:, :-1]
    positions = memory[:, -1]
    judge_worlds = jax.vmap(functools.partial(judge_current_task, chain, layout))
    is_task_done = judge_worlds(positions, previous_observations, observations).done
    has_started = previous_observations.any(axis=1)  # a real observation is never all zeros: the player faces some way
    positions = jnp.where(is_task_done & has_started, positions + 1, positions)

    new_memory = jnp.column_stack([observations, positions])  # which is also what the network is shown
    return getattr(forward(network, params, new_memory), head), new_memory


def read_experts(checkpoint: Artifact) -> dict[str, Params]:
    """Return a skill's weights by expert name, on the device. For a control, they are those of its one network."""
    return jax.device_put(unflatten_dict(read_tensors(checkpoint, WEIGHTS), sep="/"))


class SkillLoader(PolicyLoader):
    """A `SkillLoader` loads a skill, or one of its controls, which has one network in place of the experts."""

    def actor(self, device: str, snapshot: int = -1) -> SkillActor:
        """Return the checkpoint's actor. A skill keeps only its last weights, so `snapshot` is not used."""
        prepare_jax()
        with on_jax_device(device):
            return replace(self._read_actor(), device=device)

    def _read_actor(self) -> SkillActor:
        assert self.card.env
        chain = chain_of(*self.checkpoint.read_json(MODULES))
        layout = layout_of(self.card.env.name)
        network = network_of(self.card, self.card.load_encoder(self.locations))
        expert = network.clone(memory=0)  # the card's memory is the actor's, and not a network's
        params = read_experts(self.checkpoint)

        control = self.checkpoint.manifest.settings.get("arm")
        if control:
            chain = control_chain(control, chain)
            return SkillActor(chain, layout, TaskConditioned(expert, len(chain.tasks)), params)
        return SkillActor.of_experts(chain, layout, expert, params)
