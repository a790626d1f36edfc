"""Many worlds of one JAX `Environment` are stepped side by side here, in either of two ways.

`step_and_replace` is for a learner's compiled loop, and replaces each world as its episode ends.
`JaxVectorEnv` is stepped from Python. There, all of an episode's randomness comes from its key, so the key and the
actions replay it in any slot.

An `Environment` is a game as pure JAX functions. A *world* is one copy of it, and a *slot* is a world's position in the
batch. A *floor* is a level of Craftax's dungeon.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ops.envs.craftax.scenes import Scene
from ops.envs.descriptions import describe_craftax
from ops.envs.environment import Environment, EnvState, Outcome
from ops.envs.vector import ActionSpace, Description, VectorStep, resized
from ops.randomness import key_for


class WorldBatch(NamedTuple):
    """A `WorldBatch` holds the present observations and states of N worlds."""

    observations: jax.Array  # (N, observation_size)
    states: EnvState  # each leaf (N, ...)


class StepOutput(NamedTuple):
    """A `StepOutput` is what one step of N worlds led to."""

    worlds: WorldBatch  # with a new one wherever an episode ended
    next_observations: (
        jax.Array
    )  # (N, observation_size): the observations that the actions led to, before any replacing
    rewards: jax.Array  # (N,), as are the next two
    terminated: jax.Array
    truncated: jax.Array
    floors: jax.Array  # (N, floors): those that the episode has been on


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def step_and_replace(
    env: Environment, ratio: int | None, states: EnvState, actions: jax.Array, step_key: jax.Array, reset_key: jax.Array
) -> StepOutput:
    """Step N worlds, and replace those whose episodes end. `replace_ended` explains `ratio`."""
    outcome = step_all(env, step_key, states, actions)
    floors = _floors_entered(env, outcome.state, len(actions))
    ended = outcome.terminated | outcome.truncated
    worlds = replace_ended(env, ratio, reset_key, WorldBatch(outcome.observation, outcome.state), ended)
    return StepOutput(worlds, outcome.observation, outcome.reward, outcome.terminated, outcome.truncated, floors)


def step_all(env: Environment, key: jax.Array, states: EnvState, actions: jax.Array) -> Outcome:
    """Take (N,) actions in N worlds, each with its own split of `key`. No world is replaced."""
    keys = jax.random.split(key, len(actions))
    return jax.vmap(env.step)(keys, states, actions)


def _floors_entered(env: Environment, states: EnvState, world_count: int) -> jax.Array:
    """Return (N, floors) flags for the floors that each episode has entered."""
    if not env.spec.floors:
        return jnp.zeros((world_count, 0), bool)
    columns = jnp.array([env.spec.achievements.index(f"enter_{floor}") for floor in env.spec.floors], int)
    return jax.vmap(env.achieved)(states)[:, columns]


def replace_ended(
    env: Environment, ratio: int | None, key: jax.Array, worlds: WorldBatch, ended: jax.Array
) -> WorldBatch:
    """Put a new world in each slot that the (N,) mask `ended` selects.

    Making a Craftax world costs as much as 15 to 50 steps, so neither way makes one for every slot. With a `ratio`,
    one world is made for every `ratio` slots. Without, exactly those that are needed are made.
    """
    if ratio:
        return _reset_optimistically(env, ratio, key, worlds, ended)
    return _reset_on_demand(env, key, worlds, ended)


def _reset_on_demand(env: Environment, key: jax.Array, worlds: WorldBatch, ended: jax.Array) -> WorldBatch:
    """Make a new world for each slot that has `ended`, one after another."""

    def is_any_waiting(carry: tuple[WorldBatch, jax.Array]) -> jax.Array:
        _, waiting = carry
        return waiting.any()

    def replace_next(carry: tuple[WorldBatch, jax.Array]) -> tuple[WorldBatch, jax.Array]:
        worlds, waiting = carry
        slot = waiting.argmax()
        new_world = env.reset(jax.random.fold_in(key, slot))
        return _put_world(worlds, slot, new_world), waiting.at[slot].set(False)

    worlds, _ = jax.lax.while_loop(is_any_waiting, replace_next, (worlds, ended))
    return worlds


def _reset_optimistically(
    env: Environment, ratio: int, key: jax.Array, worlds: WorldBatch, ended: jax.Array
) -> WorldBatch:
    """Make one world for every `ratio` slots, and deal them to those that have `ended`. If more have, some share."""
    spare_count = math.ceil(len(ended) / ratio)
    spares = WorldBatch(*jax.vmap(env.reset)(jax.random.split(key, spare_count)))
    spare_for_slot = (jnp.cumsum(ended) - 1) % spare_count
    dealt = jax.tree.map(lambda leaf: leaf[spare_for_slot], spares)
    return select_worlds(ended, dealt, worlds)


def select_worlds(mask: jax.Array, new: WorldBatch, old: WorldBatch) -> WorldBatch:
    """Take each world from `new` where the (N,) mask is set, and else from `old`."""

    def select(new_leaf: jax.Array, old_leaf: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(mask, range(1, new_leaf.ndim)), new_leaf, old_leaf)

    return jax.tree.map(select, new, old)


def _put_world(worlds: WorldBatch, slot: jax.Array | int, world: tuple[jax.Array, EnvState]) -> WorldBatch:
    """Return `worlds` with one world's observation and state in `slot`."""
    return jax.tree.map(lambda leaves, leaf: leaves.at[slot].set(leaf), worlds, WorldBatch(*world))


class StartedWorld(NamedTuple):
    """A `StartedWorld` is one world in the middle of its episode, for a policy to take over."""

    observation: np.ndarray  # (observation_size,)
    state: EnvState
    steps: int  # that the episode has taken


class JaxVectorEnv:
    """A `JaxVectorEnv` is a `VectorEnv` of a JAX environment. Each slot has the world of its key from the start."""

    time_limit: int | None = None

    def __init__(
        self, env: Environment, keys: Sequence[np.ndarray], starts: Mapping[bytes, StartedWorld] | None = None
    ) -> None:
        """Start the world of each key. With `starts`, every world is taken from there, by the bytes of its key."""
        self.env = env
        self._starts = starts
        self.actions = ActionSpace(env.spec.action_count)
        self.keys = np.stack(keys)  # (N, 2) uint32: each episode's
        self.steps = np.array([self._steps_at_start(key) for key in keys], np.uint32)  # that each episode has taken
        self.rewards = np.zeros(len(keys), np.float32)  # of the last step

        worlds = [WorldBatch(*jax.device_get(self._world_of(key))) for key in keys]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *worlds)
        self.batch: WorldBatch = jax.device_put(stacked)

    @property
    def observations(self) -> np.ndarray:
        """The observations of all slots come as a copy, (N, observation_size) float32."""
        return np.array(self.batch.observations)

    def reset(self, slots: ArrayLike, keys: Sequence[np.ndarray] | None = None) -> np.ndarray:
        """Start the worlds of `keys` in `slots`, or else the same worlds again, and return their observations."""
        slots = np.asarray(slots, int)
        new_keys = self.keys[slots] if keys is None else keys
        for slot, key in zip(slots.tolist(), new_keys, strict=True):
            self.batch = _put_world_in_place(self.batch, slot, self._world_of(key))
            self.keys[slot] = key
            self.steps[slot] = self._steps_at_start(key)
        return self._observe(slots)

    def step(self, actions: np.ndarray, slots: np.ndarray | None = None) -> VectorStep:
        """Take an action in each of `slots`, or else in every slot. No world is reset."""
        slot_count = len(self.keys)
        if slots is None:
            slots = np.arange(slot_count)
        all_actions = np.zeros(slot_count, np.int32)
        all_actions[slots] = actions
        is_stepped = np.zeros(slot_count, bool)
        is_stepped[slots] = True

        # One compiled shape serves: all worlds step, and those that were not asked to are put back from a copy.
        backup = None if is_stepped.all() else jax.tree.map(jnp.copy, self.batch)
        outcome = _step_worlds(self.env, self.keys, self.steps, self.batch.states, all_actions)
        self.batch = WorldBatch(outcome.observation, outcome.state)
        if backup is not None:
            self.batch = _compiled_where(is_stepped, self.batch, backup)
        self.steps = np.where(is_stepped, self.steps + 1, self.steps)

        self.rewards, terminated, truncated = jax.device_get((outcome.reward, outcome.terminated, outcome.truncated))
        return VectorStep(self._observe(slots), self.rewards[slots], terminated[slots], truncated[slots])

    def describe(self, slots: np.ndarray) -> Sequence[Description]:
        """Describe the worlds in `slots`: briefly for Craftax, and with the text of its scenes for any other game."""
        descriptions = []
        for scene in self.env.describe(self.observations[slots]):
            if isinstance(scene, Scene):
                descriptions.append(describe_craftax(scene))
            else:
                descriptions.append(Description(str(scene), facts={}))
        return descriptions

    def pictures(self, slots: ArrayLike) -> np.ndarray:
        """Draw the worlds in `slots` for people to look at, as (len(slots), H, W, 3) uint8."""
        return np.stack([_draw_picture(self.env, self._state_of(slot)) for slot in np.asarray(slots).tolist()])

    def frames(self) -> np.ndarray:
        """Draw every world as a model is shown it, as (N, H, W, 3) uint8."""
        return render_frames(self.env, self.batch.states)

    def achievements(self, slot: int) -> list[str]:
        """Return the names of the achievements that the episode in `slot` has earned."""
        is_earned = np.asarray(_achieved_in_worlds(self.env, self.batch.states))[slot]
        return list(itertools.compress(self.env.spec.achievements, is_earned))

    def effective_actions(self, slot: int) -> np.ndarray:
        """Return for each action whether it would leave the world in `slot` otherwise than action 0 does."""
        return np.array(_find_effective_actions(self.env, self._state_of(slot)))

    def snapshot(self, slot: int) -> StartedWorld:
        """Return a copy of the world in `slot`, from which another episode can carry on."""
        state = jax.tree.map(np.array, self._state_of(slot))
        return StartedWorld(self.observations[slot].copy(), state, int(self.steps[slot]))

    def _world_of(self, key: np.ndarray) -> tuple[Any, EnvState]:
        if self._starts is None:
            return _reset_world(self.env, key)
        start = self._starts[key.tobytes()]
        return start.observation, start.state

    def _steps_at_start(self, key: np.ndarray) -> int:
        return 0 if self._starts is None else self._starts[key.tobytes()].steps

    def _observe(self, slots: np.ndarray) -> np.ndarray:
        return np.asarray(self.batch.observations)[slots]

    def _state_of(self, slot: int) -> EnvState:
        return jax.tree.map(lambda leaves: np.asarray(leaves)[slot], self.batch.states)


class SeededJaxVectorEnv(JaxVectorEnv):
    """In a `SeededJaxVectorEnv`, each slot plays a sequence of worlds that its seed decides, as in Gymnasium."""

    def __init__(self, env: Environment, seeds: Sequence[int], time_limit: int | None, frame_size: int | None) -> None:
        """Start each seed's first world. With `frame_size`, observations are square frames of that side.

        `time_limit` only tells callers the limit that `env` enforces.
        """
        super().__init__(env, [_episode_key(seed, 0) for seed in seeds])
        self.time_limit = time_limit
        self._frame_size = frame_size
        self._seeds = list(seeds)
        self._episodes_started = [0] * len(seeds)

    def reset(self, slots: ArrayLike, keys: Sequence[np.ndarray] | None = None) -> np.ndarray:
        """Start the worlds of `keys` in `slots`, or else each slot's next world, and return their observations."""
        if not keys:
            keys = [self._next_key(slot) for slot in np.asarray(slots)]
        return super().reset(slots, keys)

    def _next_key(self, slot: int) -> np.ndarray:
        key = _episode_key(self._seeds[slot], self._episodes_started[slot])
        self._episodes_started[slot] += 1
        return key

    def _observe(self, slots: np.ndarray) -> np.ndarray:
        if self._frame_size:
            return resized(self.frames()[slots], self._frame_size)
        return super()._observe(slots)


def _episode_key(seed: int, episode: int) -> np.ndarray:
    return key_for("pool world", seed, episode)


def render_frames(env: Environment, states: EnvState) -> np.ndarray:
    """Draw the states of N worlds as a model is shown them, as (N, H, W, 3) uint8."""
    return np.array(_render_worlds(env, states))


def replay(env: Environment, key: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Play an episode again from its key and T actions, and return (T + 1, size) observations and (T,) rewards."""
    world = JaxVectorEnv(env, [key])
    observations = [world.observations]
    rewards = []
    for action in actions:
        stepped = world.step(action[None])
        observations.append(stepped.observations)
        rewards.append(stepped.rewards)
    return np.concatenate(observations), np.concatenate(rewards)


_put_world_in_place = jax.jit(_put_world, donate_argnums=0)
_compiled_where = jax.jit(select_worlds)


@functools.partial(jax.jit, static_argnums=0)
def _reset_world(env: Environment, key: jax.Array) -> tuple[jax.Array, EnvState]:
    """Start an episode. It is reset with `fold_in(key, 0)`, and its step `t` uses `fold_in(key, t + 1)`."""
    return env.reset(jax.random.fold_in(key, 0))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _step_worlds(env: Environment, keys: jax.Array, steps: jax.Array, states: EnvState, actions: jax.Array) -> Outcome:
    """Step N worlds, each with a key from its episode's key and step. `states` can't be used afterwards."""
    step_keys = jax.vmap(jax.random.fold_in)(keys, steps + 1)
    return jax.vmap(env.step)(step_keys, states, actions)


@functools.partial(jax.jit, static_argnums=0)
def _achieved_in_worlds(env: Environment, states: EnvState) -> jax.Array:
    return jax.vmap(env.achieved)(states)


@functools.partial(jax.jit, static_argnums=0)
def _render_worlds(env: Environment, states: EnvState) -> jax.Array:
    return jax.vmap(env.render)(states)


@functools.partial(jax.jit, static_argnums=0)
def _draw_picture(env: Any, state: EnvState) -> jax.Array:
    return env.picture(state)


@functools.partial(jax.jit, static_argnums=0)
def _find_effective_actions(env: Environment, state: EnvState) -> jax.Array:
    """Try every action in one state, and return (actions,) flags for those whose result differs from action 0's."""
    key = jax.random.PRNGKey(0)  # not the real step's, so that this tells nothing of its luck
    actions = jnp.arange(env.spec.action_count)
    next_states = jax.vmap(env.step, in_axes=(None, None, 0))(key, state, actions).state

    differs_by_leaf = []
    for leaf in jax.tree.leaves(next_states):
        differs = leaf != leaf[:1]
        differs_by_leaf.append(differs.reshape(len(leaf), -1).any(axis=1))
    return jnp.stack(differs_by_leaf).any(axis=0)
