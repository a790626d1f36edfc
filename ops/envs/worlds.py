"""A JAX environment's worlds, stepped side by side from Python.

All of an episode's randomness comes from its own key, so the key and the actions replay it, in any slot.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ops.envs.craftax.scenes import Scene
from ops.envs.descriptions import describe_craftax
from ops.envs.environment import Environment, Outcome, State
from ops.envs.vector import ActionSpace, Description, Stepped, resized
from ops.randomness import key_for

# Replacing finished worlds inside a compiled loop. Making a Craftax world costs 15 to 50 steps.


class Batch(NamedTuple):
    observations: jax.Array  # (N, observation_size)
    states: State  # each leaf (N, ...)


class StepOutput(NamedTuple):
    """One step of every world."""

    worlds: Batch  # with a new one wherever an episode ended
    reached: jax.Array  # the observations that the actions led to
    rewards: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    floors: jax.Array  # (N, floors): those that the episode has been on


Reset = Callable[[jax.Array, Batch, jax.Array], Batch]
"""(key, worlds, which of them have ended) -> worlds"""


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def advance(
    env: Environment, ratio: int | None, states: State, actions: jax.Array, step_key: jax.Array, reset_key: jax.Array
) -> StepOutput:
    """Without a `ratio`, worlds are made on demand."""
    outcome = step_all(env, step_key, states, actions)
    entries = jnp.array([env.spec.achievements.index(f"enter_{floor}") for floor in env.spec.floors], int)
    floors = jax.vmap(env.achieved)(outcome.state)[:, entries] if len(entries) else jnp.zeros((len(actions), 0), bool)
    ended = outcome.terminated | outcome.truncated
    worlds = replace_ended(env, ratio, reset_key, Batch(outcome.observation, outcome.state), ended)
    return StepOutput(worlds, outcome.observation, outcome.reward, outcome.terminated, outcome.truncated, floors)


def step_all(env: Environment, key: jax.Array, states: State, actions: jax.Array) -> Outcome:
    return jax.vmap(env.step)(jax.random.split(key, len(actions)), states, actions)


def replace_ended(env: Environment, ratio: int | None, key: jax.Array, worlds: Batch, ended: jax.Array) -> Batch:
    return (optimistic(env, ratio) if ratio else on_demand(env))(key, worlds, ended)


def put(worlds: Batch, slot: jax.Array | int, world: tuple[jax.Array, State]) -> Batch:
    return jax.tree.map(lambda leaves, leaf: leaves.at[slot].set(leaf), worlds, Batch(*world))


def where(mask: jax.Array, new: Batch, old: Batch) -> Batch:
    return jax.tree.map(lambda a, b: jnp.where(jnp.expand_dims(mask, range(1, a.ndim)), a, b), new, old)


def on_demand(env: Environment) -> Reset:
    """Makes exactly the worlds that are needed, one after another."""

    def reset(key: jax.Array, worlds: Batch, ended: jax.Array) -> Batch:
        def replace_next(carry: tuple[Batch, jax.Array]) -> tuple[Batch, jax.Array]:
            worlds, waiting = carry
            slot = waiting.argmax()
            return put(worlds, slot, env.reset(jax.random.fold_in(key, slot))), waiting.at[slot].set(False)

        return jax.lax.while_loop(lambda carry: carry[1].any(), replace_next, (worlds, ended))[0]

    return reset


def optimistic(env: Environment, ratio: int) -> Reset:
    """Makes one world for every `ratio` slots at each step. If more episodes end at once, some share a world."""

    def reset(key: jax.Array, worlds: Batch, ended: jax.Array) -> Batch:
        count = -(-len(ended) // ratio)
        fresh = Batch(*jax.vmap(env.reset)(jax.random.split(key, count)))
        choice = (jnp.cumsum(ended) - 1) % count
        return where(ended, jax.tree.map(lambda leaf: leaf[choice], fresh), worlds)

    return reset


class JaxVectorEnv:
    """A `VectorEnv` that has a world in each slot from the start."""

    time_limit: int | None = None

    def __init__(self, env: Environment, keys: Sequence[np.ndarray]) -> None:
        self.env = env
        self.actions = ActionSpace(env.spec.action_count)
        self.keys = np.stack(keys)  # (N, 2) uint32
        self.steps = np.zeros(len(keys), np.uint32)
        self.rewards = np.zeros(len(keys), np.float32)  # of the last step
        worlds = [Batch(*jax.device_get(_reset(env, key))) for key in keys]
        self.batch: Batch = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *worlds))

    @property
    def observations(self) -> np.ndarray:
        """(N, observation_size), a copy."""
        return np.array(self.batch.observations)

    def reset(self, slots: ArrayLike, keys: Sequence[np.ndarray] | None = None) -> np.ndarray:
        """To the worlds of `keys`, or else to the same ones again."""
        slots = np.asarray(slots, int)
        for slot, key in zip(slots.tolist(), self.keys[slots] if keys is None else keys, strict=True):
            self.batch = _put(self.batch, slot, _reset(self.env, key))
            self.keys[slot], self.steps[slot] = key, 0
        return self._observe(slots)

    def step(self, actions: np.ndarray, slots: np.ndarray | None = None) -> Stepped:
        slots = np.arange(len(self.keys)) if slots is None else slots
        every, moves = np.zeros(len(self.keys), np.int32), np.zeros(len(self.keys), bool)
        every[slots], moves[slots] = actions, True
        # One compiled shape serves: all worlds step, and those that were not asked to are put back.
        before = None if moves.all() else jax.tree.map(jnp.copy, self.batch)
        outcome = _step(self.env, self.keys, self.steps, self.batch.states, every)
        after = Batch(outcome.observation, outcome.state)
        self.batch, self.steps = _where(moves, after, before) if before else after, self.steps + moves
        self.rewards, terminated, truncated = jax.device_get((outcome.reward, outcome.terminated, outcome.truncated))
        return Stepped(self._observe(slots), self.rewards[slots], terminated[slots], truncated[slots])

    def describe(self, slots: np.ndarray) -> Sequence[Description]:
        scenes = self.env.describe(self.observations[slots])
        return [describe_craftax(s) if isinstance(s, Scene) else Description(str(s), {}) for s in scenes]

    def pictures(self, slots: ArrayLike) -> np.ndarray:
        return np.stack([_picture(self.env, self._state(slot)) for slot in np.asarray(slots).tolist()])

    def frames(self) -> np.ndarray:
        """(N, H, W, 3) uint8, as a model is shown them."""
        return render_frames(self.env, self.batch.states)

    def achievements(self, slot: int) -> list[str]:
        earned = np.asarray(_of_each(self.env, "achieved", self.batch.states))[slot]
        return list(itertools.compress(self.env.spec.achievements, earned))

    def effective_actions(self, slot: int) -> np.ndarray:
        """For each action, whether it would leave the world otherwise than action 0 does."""
        return np.array(_effective(self.env, self._state(slot)))

    def _observe(self, slots: np.ndarray) -> np.ndarray:
        return np.asarray(self.batch.observations)[slots]

    def _state(self, slot: int) -> State:
        return jax.tree.map(lambda leaves: np.asarray(leaves)[slot], self.batch.states)


class SeededJaxVectorEnv(JaxVectorEnv):
    """Each slot plays a sequence of worlds that its seed decides, as in Gymnasium."""

    def __init__(self, env: Environment, seeds: Sequence[int], time_limit: int | None, frame_size: int | None) -> None:
        super().__init__(env, [key_for("pool world", seed, 0) for seed in seeds])
        self.time_limit, self._frame_size = time_limit, frame_size
        self._worlds = [map(functools.partial(key_for, "pool world", seed), itertools.count()) for seed in seeds]

    def reset(self, slots: ArrayLike, keys: Sequence[np.ndarray] | None = None) -> np.ndarray:
        return super().reset(slots, keys or [next(self._worlds[slot]) for slot in np.asarray(slots)])

    def _observe(self, slots: np.ndarray) -> np.ndarray:
        return resized(self.frames()[slots], self._frame_size) if self._frame_size else super()._observe(slots)


def render_frames(env: Environment, states: State) -> np.ndarray:
    return np.array(_of_each(env, "render", states))


def replay(env: Environment, key: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An episode's (T + 1, observation_size) observations and (T,) rewards, from its key and actions."""
    world = JaxVectorEnv(env, [key])
    first, steps = world.observations, [world.step(action[None]) for action in actions]
    return np.concatenate([first, *(s.observations for s in steps)]), np.concatenate([s.rewards for s in steps])


_put = jax.jit(put, donate_argnums=0)
_where = jax.jit(where)


@functools.partial(jax.jit, static_argnums=0)
def _reset(env: Environment, key: jax.Array) -> tuple[jax.Array, State]:
    return env.reset(jax.random.fold_in(key, 0))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _step(env: Environment, keys: jax.Array, steps: jax.Array, states: State, actions: jax.Array) -> Outcome:
    return jax.vmap(env.step)(jax.vmap(jax.random.fold_in)(keys, steps + 1), states, actions)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_each(env: Environment, method: str, states: State) -> jax.Array:
    return jax.vmap(getattr(env, method))(states)


@functools.partial(jax.jit, static_argnums=0)
def _picture(env: Any, state: State) -> jax.Array:
    return env.picture(state)


@functools.partial(jax.jit, static_argnums=0)
def _effective(env: Environment, state: State) -> jax.Array:
    # With a key of its own, so that it tells nothing of the real step's luck.
    after = jax.vmap(env.step, (None, None, 0))(jax.random.PRNGKey(0), state, jnp.arange(env.spec.action_count)).state
    return jnp.stack([(leaf != leaf[:1]).reshape(len(leaf), -1).any(axis=1) for leaf in jax.tree.leaves(after)]).any(0)
