"""A skill plays with one expert network for each task, and its controls play with one network for all of them.

A *skill* is a *chain* of tasks that are done in order, and the last is its *goal*. A *control* is the plain PPO agent
that a skill is compared with. A *world* is one of the copies of the game that play side by side.

The experts are a mixture with fixed routing: the position in the chain says which one acts. An idle expert is neither
computed nor updated. Throughout this file, an observation has that position appended as its last value.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ops.algorithms.ppo.ppo import Minibatch, PpoMetrics, PpoUpdate, Rollout
from ops.algorithms.ppo.settings import PpoSettings
from ops.algorithms.train_state import TrainState, apply_gradients
from ops.policies.distributions import Categorical
from ops.policies.flax_network import ActorCritic, Outputs, Params, forward
from ops.studies.skills.chain import Chain
from ops.studies.skills.settings import Control

_BLOCKS = 4  # an expert computes a block of at most one in so many of the worlds at a time


@dataclass(frozen=True)
class Experts:
    """`Experts` acts like one network, which hands each world to its task's expert. Its weights are by expert name."""

    expert: ActorCritic  # the architecture that they all have
    route: tuple[str, ...]  # the expert's name at each position in the chain
    memory = 0
    distribution = Categorical()

    @classmethod
    def for_chain(cls, expert: ActorCritic, chain: Chain) -> Self:
        """Route each of the chain's tasks to the expert of its name."""
        return cls(expert, tuple(task.name for task in chain.tasks))

    @property
    def names(self) -> tuple[str, ...]:
        """Each expert is named once, in the order of its first task."""
        return tuple(dict.fromkeys(self.route))

    def expert_indices(self, observations: jax.Array) -> jax.Array:
        """Return the index in `names` of each (..., size) observation's expert. Past the chain's end, the last acts."""
        positions = observations[..., -1].astype(int).clip(0, len(self.route) - 1)
        index_by_position = jnp.array([self.names.index(name) for name in self.route])
        return index_by_position[positions]

    def apply(self, variables: Any, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        """Return each world's outputs from its own expert, for (worlds, size) observations, as a Flax module would."""
        expert_indices = self.expert_indices(observations)
        game_observations = observations[:, :-1]
        world_count = len(observations)
        block_size = math.ceil(world_count / _BLOCKS)
        experts = [functools.partial(forward, self.expert, variables["params"][name]) for name in self.names]

        def is_any_waiting(carry: tuple[jax.Array, Outputs]) -> jax.Array:
            is_waiting, _ = carry
            return is_waiting.any()

        def compute_block(carry: tuple[jax.Array, Outputs]) -> tuple[jax.Array, Outputs]:
            """Run the first waiting world's expert on a block of the worlds that wait for it."""
            is_waiting, outputs = carry
            index = expert_indices[is_waiting.argmax()]
            # A block has a fixed size. It is padded with a row that is out of range, whose results are dropped.
            [rows] = jnp.nonzero(is_waiting & (expert_indices == index), size=block_size, fill_value=world_count)
            block_outputs = jax.lax.switch(index, experts, game_observations.at[rows].get(mode="clip"))
            outputs = jax.tree.map(lambda array, block: array.at[rows].set(block, mode="drop"), outputs, block_outputs)
            return is_waiting.at[rows].set(False, mode="drop"), outputs

        zero_outputs = jax.tree.map(jnp.zeros_like, jax.eval_shape(experts[0], game_observations))
        _, outputs = jax.lax.while_loop(is_any_waiting, compute_block, (jnp.ones(world_count, bool), zero_outputs))
        return outputs


@dataclass(frozen=True)
class ExpertsUpdate:
    """An `ExpertsUpdate` gives each expert its own optimiser, and PPO's gradient steps on the steps that it played."""

    network: Experts
    ppo: PpoUpdate  # for one expert
    carried: Mapping[str, Params] = field(compare=False)  # the weights of experts that have trained before

    @classmethod
    def of(cls, expert: ActorCritic, chain: Chain, ppo: PpoSettings, carried: Mapping[str, Params]) -> Self:
        """Return the update for a chain's experts."""
        return cls(Experts.for_chain(expert, chain), PpoUpdate(expert, ppo), carried)

    def start(self, key: jax.Array, observations: jax.Array) -> TrainState:
        """Return the first train state. An expert that is not carried over gets new weights, and all new optimisers."""
        params = {}
        for index, name in enumerate(self.network.names):
            if name in self.carried:
                params[name] = self.carried[name]
            else:
                params[name] = self.ppo.start(jax.random.fold_in(key, index), observations[:, :-1]).params
        optimisers = {name: self.ppo.optimiser.init(weights) for name, weights in params.items()}
        return TrainState(params, optimisers)

    def update(self, state: TrainState, rollout: Rollout, key: np.ndarray) -> tuple[TrainState, PpoMetrics]:
        """Update each expert that played in the rollout. The metrics are their mean, weighted by the steps played."""
        generator = np.random.default_rng(key)
        rows = _rows_by_task(self.ppo, rollout)
        expert_of_row = np.asarray(self.network.expert_indices(rollout.observations)).ravel()

        params = dict(state.params)
        optimisers: dict[str, Any] = dict(state.optimiser_state)
        metrics_by_expert = []
        steps_by_expert = []
        for index in np.unique(expert_of_row):
            name = self.network.names[index]
            row_numbers = np.flatnonzero(expert_of_row == index)
            minibatches = self._shuffled_minibatches(row_numbers, generator)
            expert_state = TrainState(params[name], optimisers[name])
            expert_state, metrics = apply_gradients(self.ppo, expert_state, rows, minibatches, is_stepwise=True)

            params[name] = expert_state.params
            optimisers[name] = expert_state.optimiser_state
            metrics_by_expert.append(metrics)
            steps_by_expert.append(len(row_numbers))

        mean_metrics = jax.tree.map(lambda *values: np.average(values, weights=steps_by_expert), *metrics_by_expert)
        return TrainState(params, optimisers), mean_metrics

    def _shuffled_minibatches(self, row_numbers: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Deal the row numbers into (minibatches, minibatch size), anew for each of PPO's epochs."""
        settings = self.ppo.settings
        minibatch_size = settings.steps_per_update // settings.minibatches
        # One compiled shape serves every expert: an epoch's last minibatch is filled up with repeats.
        shape = (math.ceil(len(row_numbers) / minibatch_size), minibatch_size)
        return np.vstack([np.resize(generator.permutation(row_numbers), shape) for _ in range(settings.epochs)])


@functools.partial(jax.jit, static_argnums=0)
def _rows_by_task(ppo: PpoUpdate, rollout: Rollout) -> Minibatch:
    """Return PPO's training row for each step of the rollout, with advantages that stop at a task's end."""
    return ppo.as_minibatch(split_by_task(rollout))


def split_by_task(rollout: Rollout) -> Rollout:
    """Return the rollout as the experts see it: without positions, and with each task's end as a termination.

    No expert is then credited with the next one's rewards.
    """
    positions = jnp.concatenate([rollout.observations[..., -1], rollout.last_observations[None, :, -1]])
    moved_on = (positions[1:] != positions[:-1]) & ~rollout.ended
    return rollout._replace(observations=rollout.observations[..., :-1], terminated=rollout.terminated | moved_on)


class TaskConditioned(nn.Module):
    """`TaskConditioned` is a control's one network for a whole chain. It reads the position as a one-hot input."""

    towers: ActorCritic
    tasks: int  # how many the chain has
    memory = 0
    frame_shape = None
    distribution = Categorical()

    def __call__(self, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        """Return the outputs for (..., size) observations. Past the chain's end, it sees the last task."""
        positions = observations[..., -1].astype(int).clip(0, self.tasks - 1)
        one_hot_positions = jax.nn.one_hot(positions, self.tasks)
        return self.towers(jnp.concatenate([observations[..., :-1], one_hot_positions], axis=-1))


@functools.lru_cache(maxsize=64)  # the same object for the same chain, so that what was compiled for it is reused
def control_chain(control: Control, chain: Chain) -> Chain:
    """Return the chain that a control is paid for: all the skill's tasks, or its goal alone."""
    if control == "tasks":
        return chain

    # The goal's test is its reward too. Its own reward presumes the earlier tasks, and may punish the way to them.
    goal = chain.tasks[-1]
    definition = chain.definitions[goal.name]
    paid_by_test = definition._replace(reward=definition.done)
    return Chain(chain.sources, replace(chain.module, tasks=(goal,)), {goal.name: paid_by_test})
