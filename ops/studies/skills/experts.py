"""A mixture of experts with fixed routing, and PPO's update for it. An idle expert is neither computed nor moved."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ops.algorithms.ppo.ppo import Metrics, PpoUpdate
from ops.algorithms.ppo.rollout import Minibatch, Rollout
from ops.algorithms.ppo.settings import PpoSettings
from ops.algorithms.train_state import TrainState, apply_gradients
from ops.policies.distributions import Categorical
from ops.policies.flax_network import ActorCritic, Outputs, Params, forward
from ops.studies.skills.chain import Chain
from ops.studies.skills.settings import Control

# What a skill is compared with: one ordinary PPO network, paid for the same goal.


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


BLOCKS = 4  # an expert takes up to this share of the worlds at a time


@dataclass(frozen=True)
class Experts:
    """Its weights are by expert's name. An observation ends with the position in `route`."""

    expert: ActorCritic
    route: tuple[str, ...]
    memory = 0
    distribution = Categorical()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.route))

    def chosen(self, observations: jax.Array) -> jax.Array:
        """Indices of `names`. Past the chain's end, the last expert goes on."""
        positions = observations[..., -1].astype(int).clip(0, len(self.route) - 1)
        return jnp.array([self.names.index(name) for name in self.route])[positions]

    def apply(self, variables: Any, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        """For (worlds, size). Each pass gives a block of the waiting worlds to their expert."""
        chosen = self.chosen(observations)
        seen = observations[:, :-1]
        worlds = len(observations)
        experts = [functools.partial(forward, self.expert, variables["params"][name]) for name in self.names]

        def serve(carry: tuple[jax.Array, Outputs]) -> tuple[jax.Array, Outputs]:
            waiting, outputs = carry
            expert = chosen[waiting.argmax()]
            [rows] = jnp.nonzero(waiting & (chosen == expert), size=-(-worlds // BLOCKS), fill_value=worlds)
            block = jax.lax.switch(expert, experts, seen.at[rows].get(mode="clip"))
            outputs = jax.tree.map(lambda whole, part: whole.at[rows].set(part, mode="drop"), outputs, block)
            return waiting.at[rows].set(False, mode="drop"), outputs

        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(experts[0], seen))
        return jax.lax.while_loop(lambda carry: carry[0].any(), serve, (jnp.ones(worlds, bool), empty))[1]


@dataclass(frozen=True)
class ExpertsUpdate:
    """Each expert has an optimiser of its own, and takes PPO's gradient steps on the steps that it played."""

    network: Experts
    ppo: PpoUpdate
    carried: Mapping[str, Params] = field(compare=False)  # the others start afresh

    @classmethod
    def of(cls, expert: ActorCritic, chain: Chain, ppo: PpoSettings, carried: Mapping[str, Params]) -> Self:
        return cls(Experts(expert, tuple(task.name for task in chain.tasks)), PpoUpdate(expert, ppo), carried)

    def start(self, key: jax.Array, observations: jax.Array) -> TrainState:
        params = {
            name: self.carried.get(name) or self.ppo.start(jax.random.fold_in(key, n), observations[:, :-1]).params
            for n, name in enumerate(self.network.names)
        }
        return TrainState(params, {name: self.ppo.optimiser.init(own) for name, own in params.items()})

    def update(self, state: TrainState, rollout: Rollout, key: np.ndarray) -> tuple[TrainState, Metrics]:
        settings = self.ppo.settings
        generator = np.random.default_rng(key)
        rows = _rows(self.ppo, rollout)
        chosen = np.asarray(self.network.chosen(rollout.observations)).ravel()
        size = settings.steps_per_update // settings.minibatches
        params = dict(state.params)
        optimisers: dict[str, Any] = dict(state.optimiser)
        logged = []
        played = []
        for number in np.unique(chosen):
            name = self.network.names[number]
            own = np.flatnonzero(chosen == number)
            # One compiled shape serves every expert: the last minibatch is filled up with repeats.
            passes = [
                np.resize(generator.permutation(own), (-(-len(own) // size), size)) for _ in range(settings.epochs)
            ]
            start = TrainState(params[name], optimisers[name])
            (params[name], optimisers[name]), metrics = apply_gradients(
                self.ppo, start, rows, np.vstack(passes), is_stepwise=True
            )
            logged.append(metrics)
            played.append(len(own))
        return TrainState(params, optimisers), jax.tree.map(lambda *own: np.average(own, weights=played), *logged)


@functools.partial(jax.jit, static_argnums=0)
def _rows(ppo: PpoUpdate, rollout: Rollout) -> Minibatch:
    return ppo.rows(by_task(rollout))


def by_task(rollout: Rollout) -> Rollout:
    """A task's end counts as a termination, so that no expert is credited with the next one's rewards."""
    positions = jnp.concatenate([rollout.observations[..., -1], rollout.last_observations[None, :, -1]])
    moved_on = (positions[1:] != positions[:-1]) & ~rollout.ended
    return rollout._replace(observations=rollout.observations[..., :-1], terminated=rollout.terminated | moved_on)
