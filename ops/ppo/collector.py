"""Collecting rollouts from a JAX environment with `lax.scan`."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ops.envs import resets
from ops.envs.environment import Environment
from ops.envs.resets import Batch
from ops.ppo.network import ActorCritic, Params, forward, log_prob_of
from ops.ppo.rollout import Rollout
from ops.ppo.sparsity import forward_sparsely


class Playing(NamedTuple):
    worlds: Batch
    returns: jax.Array  # (worlds,) of the episodes in progress


class Finished(NamedTuple):
    """The episodes that ended in a rollout."""

    episodes: jax.Array
    total_return: jax.Array


@dataclass(frozen=True)
class ScanCollector:
    env: Environment
    network: ActorCritic
    steps: int
    reset_ratio: int | None  # None resets on demand

    @functools.partial(jax.jit, static_argnums=0)
    def collect(self, params: Params, playing: Playing, key: jax.Array) -> tuple[Playing, Rollout, Finished]:
        playing, steps = jax.lax.scan(functools.partial(self._step, params), playing, jax.random.split(key, self.steps))
        rollout, finished = steps
        last_values = forward(self.network, params, playing.worlds.observations)[1]
        following = jnp.concatenate([rollout.values[1:], last_values[None]])
        rollout = rollout._replace(next_values=jnp.where(rollout.truncated, rollout.next_values, following))
        return playing, rollout, jax.tree.map(jnp.sum, finished)

    def _step(self, params: Params, playing: Playing, key: jax.Array) -> tuple[Playing, tuple[Rollout, Finished]]:
        action_key, step_key, reset_key = jax.random.split(key, 3)
        observations, states = playing.worlds
        logits, values = forward_sparsely(self.network, params, observations)
        actions = jax.random.categorical(action_key, logits)
        outcome = jax.vmap(self.env.step)(jax.random.split(step_key, len(actions)), states, actions)

        # Only a truncated episode's last observation needs a value that the next step won't compute.
        final_values = jax.lax.cond(
            outcome.truncated.any(),
            lambda: forward(self.network, params, outcome.observation)[1],
            lambda: jnp.zeros_like(values),
        )
        step = Rollout(
            observations=observations,
            actions=actions,
            log_probs=log_prob_of(logits, actions),
            values=values,
            rewards=outcome.reward,
            next_values=final_values,
            terminated=outcome.terminated,
            truncated=outcome.truncated,
        )
        ended, returns = outcome.terminated | outcome.truncated, playing.returns + outcome.reward
        reset = resets.optimistic(self.env, self.reset_ratio) if self.reset_ratio else resets.on_demand(self.env)
        worlds = reset(reset_key, Batch(outcome.observation, outcome.state), ended)
        finished = Finished(ended.sum(), jnp.where(ended, returns, 0).sum())
        return Playing(worlds, jnp.where(ended, 0, returns)), (step, finished)
