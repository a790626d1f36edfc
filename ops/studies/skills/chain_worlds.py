"""The worlds that a skill's experts train in: with the tasks' rewards, and over once the last task is done.

The host steps them, so that the game is compiled once. In one `lax.scan`, every new module would compile it again.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ops.envs.craftax.layout import Layout
from ops.envs.environment import Environment, Outcome, State
from ops.envs.resets import Batch, StepOutput, replace_ended, step_all
from ops.studies.skills.chain import Chain
from ops.studies.skills.progress import judge


class ChainState(NamedTuple):
    worlds: State
    steps: jax.Array


@dataclass(frozen=True)
class ChainWorlds:
    """An observation ends with the position in the chain, which is the number of tasks done."""

    env: Environment
    layout: Layout
    chain: Chain
    time_limit: int
    reset_ratio: int | None

    def start(self, worlds: Batch) -> Batch:
        zeros = jnp.zeros(len(worlds.observations), jnp.int32)
        return Batch(jnp.column_stack([worlds.observations, zeros]), ChainState(worlds.states, zeros))

    def advance(self, worlds: Batch, actions: jax.Array, key: jax.Array) -> StepOutput:
        outcome, reset_key = _step(self.env, worlds.states.worlds, actions, key)
        judged, steps, ended = self._judge(worlds.observations, worlds.states.steps, outcome._replace(state=None))
        fresh = _replace_ended(self.env, self.reset_ratio, reset_key, Batch(outcome.observation, outcome.state), ended)
        observations = _with_positions(fresh.observations, judged.reached, ended)
        return judged._replace(worlds=Batch(observations, ChainState(fresh.states, steps)))

    @functools.partial(jax.jit, static_argnums=0)
    def _judge(self, before: jax.Array, steps: jax.Array, outcome: Outcome) -> tuple[StepOutput, jax.Array, jax.Array]:
        each = functools.partial(judge, self.chain, self.layout)
        tasks = len(self.chain.tasks)
        done, rewards = jax.vmap(each)(before[:, -1], before[:, :-1], outcome.observation)
        positions = before[:, -1] + done
        is_late = outcome.truncated | (steps + 1 >= self.time_limit)
        # A task that is done has no future to bootstrap from, even at the time limit.
        terminated = outcome.terminated | (positions == tasks) | (done & is_late)
        reached = jnp.column_stack([outcome.observation, positions])
        past = jnp.arange(tasks) < positions[:, None]
        advanced = StepOutput(Batch(reached, None), reached, rewards, terminated, is_late & ~terminated, past)
        ended = terminated | is_late
        return advanced, jnp.where(ended, 0, steps + 1), ended


@functools.partial(jax.jit, static_argnums=0)
def _step(env: Environment, states: State, actions: jax.Array, key: jax.Array) -> tuple[Outcome, jax.Array]:
    step_key, reset_key = jax.random.split(key)
    return step_all(env, step_key, states, actions), reset_key


_replace_ended = jax.jit(replace_ended, static_argnums=(0, 1))


@jax.jit
def _with_positions(seen: jax.Array, reached: jax.Array, ended: jax.Array) -> jax.Array:
    return jnp.column_stack([seen, jnp.where(ended, 0, reached[:, -1])])
