"""Worlds stepped side by side from Python, for collecting and evaluating.

All of an episode's randomness comes from its own key, so the key and the actions replay it, in any slot.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.environment import Environment, Outcome, State
from ops.envs.resets import Batch, put


class Stepped(NamedTuple):
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Worlds:
    def __init__(self, env: Environment, keys: Sequence[np.ndarray]) -> None:
        self.env = env
        self.keys = np.stack(keys)  # (N, 2) uint32
        self.steps = np.zeros(len(keys), np.uint32)
        self.rewards = np.zeros(len(keys), np.float32)  # of the last step
        worlds = [Batch(*jax.device_get(_reset(env, key))) for key in keys]
        self.batch: Batch = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *worlds))

    @property
    def observations(self) -> np.ndarray:
        """(N, observation_size), a copy."""
        return np.array(self.batch.observations)

    def step(self, actions: np.ndarray) -> Stepped:
        outcome = _step(self.env, self.keys, self.steps, self.batch.states, actions.astype(np.int32))
        self.batch, self.steps = Batch(outcome.observation, outcome.state), self.steps + 1
        stepped = Stepped(*jax.device_get((outcome.reward, outcome.terminated, outcome.truncated)))
        self.rewards = stepped.rewards
        return stepped

    def restart(self, slot: int, key: np.ndarray) -> None:
        self.batch = _put(self.batch, slot, _reset(self.env, key))
        self.keys[slot], self.steps[slot] = key, 0

    def achieved(self) -> np.ndarray:
        """(N, achievements) bool."""
        return np.asarray(_achieved(self.env, self.batch.states))

    def frames(self) -> np.ndarray:
        """(N, H, W, 3) uint8."""
        return render_frames(self.env, self.batch.states)

    def picture(self, slot: int) -> np.ndarray:
        """One world's frame, for people."""
        return np.array(_picture(self.env, self._state(slot)))

    def effective_actions(self, slot: int) -> np.ndarray:
        """For each action, whether it would leave the world otherwise than action 0 does."""
        return np.array(_effective(self.env, self._state(slot)))

    def _state(self, slot: int) -> State:
        return jax.tree.map(lambda leaves: np.asarray(leaves)[slot], self.batch.states)


def render_frames(env: Environment, states: State) -> np.ndarray:
    return np.array(_render(env, states))


def replay(env: Environment, key: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An episode's (T + 1, observation_size) observations and (T,) rewards, from its key and actions."""
    world = Worlds(env, [key])
    observations, rewards = [world.observations], []
    for action in actions:
        rewards.append(world.step(action[None]).rewards)
        observations.append(world.observations)
    return np.concatenate(observations), np.concatenate(rewards)


_put = jax.jit(put, donate_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _reset(env: Environment, key: jax.Array) -> tuple[jax.Array, State]:
    return env.reset(jax.random.fold_in(key, 0))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _step(env: Environment, keys: jax.Array, steps: jax.Array, states: State, actions: jax.Array) -> Outcome:
    return jax.vmap(env.step)(jax.vmap(jax.random.fold_in)(keys, steps + 1), states, actions)


@functools.partial(jax.jit, static_argnums=0)
def _achieved(env: Environment, states: State) -> jax.Array:
    return jax.vmap(env.achieved)(states)


@functools.partial(jax.jit, static_argnums=0)
def _render(env: Environment, states: State) -> jax.Array:
    return jax.vmap(env.render)(states)


@functools.partial(jax.jit, static_argnums=0)
def _picture(env: Any, state: State) -> jax.Array:
    return env.picture(state)


@functools.partial(jax.jit, static_argnums=0)
def _effective(env: Environment, state: State) -> jax.Array:
    # With a key of its own, so that it tells nothing of the real step's luck.
    after = jax.vmap(env.step, (None, None, 0))(jax.random.PRNGKey(0), state, jnp.arange(env.spec.action_count)).state
    return jnp.stack([(leaf != leaf[:1]).reshape(len(leaf), -1).any(axis=1) for leaf in jax.tree.leaves(after)]).any(0)
