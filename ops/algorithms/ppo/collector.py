"""Collecting rollouts: with `lax.scan` from a JAX environment, or with a loop from worlds that the host steps."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ops.algorithms.ppo.rollout import Rollout
from ops.envs.environment import Environment
from ops.envs.resets import Batch, StepOutput, advance
from ops.policies.flax_network import Network, Outputs, Params, forward
from ops.policies.sparsity import forward_sparsely


class RolloutState(NamedTuple):
    worlds: Batch
    returns: jax.Array  # (worlds,) of the episodes in progress
    memory: Any = None


class EpisodeStats(NamedTuple):
    """The episodes that ended in a rollout."""

    episodes: jax.Array
    total_return: jax.Array
    floors: jax.Array  # how many of them reached each


Step = tuple[Rollout, EpisodeStats]
Collected = tuple[RolloutState, Rollout, EpisodeStats]


@dataclass(frozen=True)
class ScanCollector:
    env: Environment
    network: Network
    steps: int
    reset_ratio: int | None  # None resets on demand

    @functools.partial(jax.jit, static_argnums=0)
    def collect(self, params: Params, start: RolloutState, key: jax.Array) -> Collected:
        playing, steps = jax.lax.scan(functools.partial(self._step, params), start, jax.random.split(key, self.steps))
        return _finish(self.network, params, start.memory, playing, steps)

    def _step(self, params: Params, playing: RolloutState, key: jax.Array) -> tuple[RolloutState, Step]:
        action_key, step_key, reset_key = jax.random.split(key, 3)
        outputs, actions = _act(self.network, params, playing.worlds.observations, playing.memory, action_key)
        advanced = advance(self.env, self.reset_ratio, playing.worlds.states, actions, step_key, reset_key)
        return _record(self.network, params, playing, outputs, actions, advanced)


class HostWorlds(Protocol):
    """Worlds that can't be compiled into a loop, as when a model reads each scene."""

    def advance(self, worlds: Batch, actions: jax.Array, key: jax.Array) -> StepOutput: ...


@dataclass(frozen=True)
class HostCollector:
    source: HostWorlds
    network: Network
    steps: int

    def collect(self, params: Params, start: RolloutState, key: ArrayLike) -> Collected:
        playing, steps = start, []
        for action_key, world_key in np.asarray(jax.random.split(key, (self.steps, 2))):
            outputs, actions = _act(self.network, params, playing.worlds.observations, playing.memory, action_key)
            advanced = self.source.advance(playing.worlds, actions, world_key)
            # The worlds' states stay out of the compiled function, which would copy them.
            before, after = (Batch(worlds.observations, None) for worlds in (playing.worlds, advanced.worlds))
            playing, step = _record(
                self.network, params, playing._replace(worlds=before), outputs, actions, advanced._replace(worlds=after)
            )
            playing = playing._replace(worlds=advanced.worlds)
            steps.append(step)
        last = playing._replace(worlds=Batch(playing.worlds.observations, None))
        _, rollout, finished = _finish(self.network, params, start.memory, last, _stacked(steps))
        return playing, rollout, finished


Collector = ScanCollector | HostCollector


@jax.jit
def _stacked(steps: list[Step]) -> Step:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *steps)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _act(
    network: Network, params: Params, observations: jax.Array, memory: Any, key: jax.Array
) -> tuple[Outputs, jax.Array]:
    outputs = forward_sparsely(network, params, observations, memory)
    return outputs, network.distribution.sample(key, outputs.logits)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _record(
    network: Network, params: Params, playing: RolloutState, outputs: Outputs, actions: jax.Array, advanced: StepOutput
) -> tuple[RolloutState, Step]:
    # Only a truncated episode's last observation needs a value that the next step won't compute.
    final_values = jax.lax.cond(
        advanced.truncated.any(),
        lambda: forward(network, params, advanced.reached, outputs.memory).values,
        lambda: jnp.zeros_like(outputs.values),
    )
    step = Rollout(
        observations=playing.worlds.observations,
        actions=actions,
        log_probs=network.distribution.log_prob(outputs.logits, actions),
        values=outputs.values,
        rewards=advanced.rewards,
        next_values=final_values,
        terminated=advanced.terminated,
        truncated=advanced.truncated,
        bonus_values=outputs.bonus_values,
    )
    ended, returns = step.ended, playing.returns + advanced.rewards
    finished = EpisodeStats(
        ended.sum(), jnp.where(ended, returns, 0).sum(), (advanced.floors & ended[:, None]).sum(axis=0)
    )
    memory = jnp.where(ended[:, None], 0, outputs.memory) if network.memory else None
    return RolloutState(advanced.worlds, jnp.where(ended, 0, returns), memory), (step, finished)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _finish(network: Network, params: Params, first_memory: Any, playing: RolloutState, steps: Step) -> Collected:
    (rollout, finished), last_observations = steps, playing.worlds.observations
    last = forward(network, params, last_observations, playing.memory)
    following = jnp.concatenate([rollout.values[1:], last.values[None]])
    rollout = rollout._replace(
        next_values=jnp.where(rollout.truncated, rollout.next_values, following),
        memory=first_memory,
        last_observations=last_observations,
        last_bonus_values=last.bonus_values,
    )
    return playing, rollout, jax.tree.map(lambda counts: counts.sum(axis=0), finished)
