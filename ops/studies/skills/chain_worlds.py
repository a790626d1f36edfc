"""The worlds that a skill's experts train in: with the tasks' rewards, and over once the last task is done.

The host steps them, so that the game is compiled once. In one `lax.scan`, every new module would compile it again.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ops.envs.craftax.layout import Layout
from ops.envs.environment import Environment, Outcome, State
from ops.envs.worlds import Batch, StepOutput, replace_ended, step_all, where
from ops.studies.skills.chain import Chain
from ops.studies.skills.progress import judge


class ChainState(NamedTuple):
    worlds: State
    steps: jax.Array
    # These two are None without saved starts.
    is_new_game: Any = None
    saved: Any = None  # a `Batch` of the worlds as they were when they last finished a task


@dataclass(frozen=True)
class ChainWorlds:
    """An observation ends with the position in the chain, which is the number of tasks done.

    A step's `floors` are the tasks that a new game has got past, and then whether the episode is a new game.
    """

    env: Environment
    layout: Layout
    chain: Chain
    time_limit: int
    reset_ratio: int | None
    saved_starts: float  # the chance that an episode is followed by one from the start of its last task

    def start(self, worlds: Batch) -> Batch:
        zeros = jnp.zeros(len(worlds.observations), jnp.int32)
        observations, states = jnp.column_stack([worlds.observations, zeros]), ChainState(worlds.states, zeros)
        if self.saved_starts:
            states = states._replace(is_new_game=zeros == 0, saved=Batch(observations, states))
        return Batch(observations, states)

    def advance(self, worlds: Batch, actions: jax.Array, key: jax.Array) -> StepOutput:
        states: ChainState = worlds.states
        outcome, reset_key = _step(self.env, states.worlds, actions, key)
        counts = states._replace(worlds=None, saved=None)
        judged, steps, ended, retries = self._judge(worlds.observations, counts, outcome._replace(state=None), key)
        played = Batch(outcome.observation, outcome.state)
        fresh = _replace_ended(self.env, self.reset_ratio, reset_key, played, ended ^ retries)
        after = Batch(_with_positions(fresh.observations, judged.reached, ended), ChainState(fresh.states, steps))
        if self.saved_starts:
            after = _save_and_restore(after, states.saved, states.is_new_game, ended, retries)
        return judged._replace(worlds=after)

    @functools.partial(jax.jit, static_argnums=0)
    def _judge(
        self, before: jax.Array, states: ChainState, outcome: Outcome, key: jax.Array
    ) -> tuple[StepOutput, jax.Array, jax.Array, jax.Array]:
        """With the episodes' lengths, and masks of those that ended and of those that go back to a saved state."""
        each = functools.partial(judge, self.chain, self.layout)
        tasks = len(self.chain.tasks)
        done, rewards = jax.vmap(each)(before[:, -1], before[:, :-1], outcome.observation)
        positions = before[:, -1] + done
        is_late = outcome.truncated | (states.steps + 1 >= self.time_limit)
        # A task that is done has no future to bootstrap from, even at the time limit.
        terminated = outcome.terminated | (positions == tasks) | (done & is_late)
        reached = jnp.column_stack([outcome.observation, positions])
        is_new_game = states.is_new_game if self.saved_starts else jnp.ones_like(done)
        past = jnp.column_stack([(jnp.arange(tasks) < positions[:, None]) & is_new_game[:, None], is_new_game])
        advanced = StepOutput(Batch(reached, None), reached, rewards, terminated, is_late & ~terminated, past)
        ended = terminated | is_late
        is_drawn = jax.random.bernoulli(jax.random.fold_in(key, 2), float(self.saved_starts), ended.shape)
        return advanced, jnp.where(ended, 0, states.steps + 1), ended, ended & is_drawn & (before[:, -1] > 0)


@functools.partial(jax.jit, static_argnums=0)
def _step(env: Environment, states: State, actions: jax.Array, key: jax.Array) -> tuple[Outcome, jax.Array]:
    step_key, reset_key = jax.random.split(key)
    return step_all(env, step_key, states, actions), reset_key


_replace_ended = jax.jit(replace_ended, static_argnums=(0, 1))


@jax.jit
def _with_positions(seen: jax.Array, reached: jax.Array, ended: jax.Array) -> jax.Array:
    return jnp.column_stack([seen, jnp.where(ended, 0, reached[:, -1])])


@jax.jit
def _save_and_restore(
    worlds: Batch, saved: Batch, is_new_game: jax.Array, ended: jax.Array, retries: jax.Array
) -> Batch:
    worlds = where(retries, saved, worlds)
    saved = where(worlds.observations[:, -1] != saved.observations[:, -1], worlds, saved)
    is_new_game = jnp.where(ended, ~retries, is_new_game)
    return Batch(worlds.observations, worlds.states._replace(is_new_game=is_new_game, saved=saved))
