"""What a skill is compared with: one ordinary PPO network, paid for the same goal."""

import functools
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ops.policies.distributions import Categorical
from ops.policies.flax_network import ActorCritic, Outputs
from ops.studies.skills.chain import Chain
from ops.studies.skills.settings import Control


class TaskConditioned(nn.Module):
    """One network for a whole chain. An observation ends with the position in it, which is read as one-hot."""

    towers: ActorCritic
    tasks: int
    memory = 0
    frame_shape = None
    distribution = Categorical()

    def __call__(self, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        positions = jax.nn.one_hot(observations[..., -1].astype(int).clip(0, self.tasks - 1), self.tasks)
        return self.towers(jnp.concatenate([observations[..., :-1], positions], axis=-1))


@functools.lru_cache(maxsize=64)  # as for `chain_of`
def chain_for(control: Control, chain: Chain) -> Chain:
    """The tasks that a control is paid for."""
    if control == "tasks":
        return chain
    # Its own test pays. The last task's reward presumes the earlier ones, and may punish the way to them.
    goal = chain.tasks[-1]
    definition = chain.definitions[goal.name]
    return Chain(
        chain.sources, replace(chain.module, tasks=(goal,)), {goal.name: definition._replace(reward=definition.done)}
    )
