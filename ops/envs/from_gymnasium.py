"""A Gymnasium environment as an `Environment`, so that all that plays a JAX game can play it too.

A world's state is its seed and its actions so far. The host keeps a live copy of each recent world, and plays any
other again from its seed, as when training resumes.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, redirect_stdout
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from ops.envs.descriptions import describe_minigrid_view, describe_numbers
from ops.envs.environment import EnvSpec, Outcome
from ops.envs.spaces import Flattener, action_count_of
from resources.errors import BadInput

USUAL_TIME_LIMIT = 10_000  # for a game that states none, since a state's size is fixed
LONGEST_TIME_LIMIT = 200_000
FRAME_SIDE = 224  # at most, as a model is shown it
TRIAL_STEPS = 16
KEPT_FOR_EACH_SLOT = 4  # its live world, and those that have just ended

MakeEnv = Callable[[], gymnasium.Env[Any, Any]]


class Played(NamedTuple):
    seed: Any
    steps: Any
    actions: Any  # (time limit,)
    is_over: Any


class GymnasiumEnvironment:
    def __init__(self, make: MakeEnv, time_limit: int | None) -> None:
        with closing(make()) as env:
            self.flattener = Flattener(env.observation_space)
            count, codec = action_count_of(env.action_space), self.flattener.codec
            self.time_limit = time_limit or (env.spec and env.spec.max_episode_steps) or USUAL_TIME_LIMIT
            self._describe = env.get_wrapper_attr("describe") if env.has_wrapper_attr("describe") else None
            named = getattr(env.unwrapped, "actions", ()) if self.flattener.is_minigrid else ()
        if self.time_limit > LONGEST_TIME_LIMIT:
            problem = f"Episodes of env.name may last {self.time_limit:,} steps, and each world holds all its actions"
            raise BadInput(f"{problem}. Set env.time_limit to {LONGEST_TIME_LIMIT:,} or less.", field="env.time_limit")
        self.spec = EnvSpec(
            codec.size,
            count,
            codec.binary_size,
            action_names=tuple(action.name for action in named) * (len(named) == count),
            frame_shape=codec.frame_shape,
            is_bytes=codec.is_bytes,
        )
        self._worlds = _LiveWorlds(make, self.flattener)
        self._observation = jax.ShapeDtypeStruct((codec.size,), np.float32)
        if self._trial() != self._trial():
            raise ValueError("one seed gave two different episodes. Draw all its randomness from self.np_random")

    def reset(self, key: jax.Array) -> tuple[jax.Array, Played]:
        seed, actions = (
            jax.random.bits(key) >> 1,
            jnp.zeros(self.time_limit, np.min_scalar_type(self.spec.action_count)),
        )
        state = Played(seed, jnp.int32(0), actions, jnp.bool(False))
        return self._on_host(self._worlds.reset, self._observation, seed), state

    def step(self, key: jax.Array, state: Played, action: jax.Array) -> Outcome:
        shapes = self._observation, *(jax.ShapeDtypeStruct((), kind) for kind in (np.float32, bool, bool))
        observation, reward, terminated, truncated = self._on_host(self._worlds.step, shapes, *state, action)
        steps = state.steps + ~state.is_over
        truncated |= steps == self.time_limit
        actions = state.actions.at[state.steps].set(action.astype(state.actions.dtype), mode="drop")
        after = Played(state.seed, steps, actions, state.is_over | terminated | truncated)
        return Outcome(observation, after, reward, terminated, truncated)

    def achieved(self, state: Played) -> jax.Array:
        return jnp.zeros(0, bool)

    def render(self, state: Played) -> jax.Array:
        return self._on_host(self._worlds.draw, self._frame, *state[:3])

    def describe(self, observations: np.ndarray) -> Sequence[Any]:
        if self.spec.frame_shape and not self._describe:
            problem = "env.name gives frames, and nothing puts them into words"
            raise BadInput(f"{problem}. Set labeller.inputs to image, or set env.describe.", field="env.describe")
        usual = describe_minigrid_view if self.flattener.is_minigrid else describe_numbers
        return [(self._describe or usual)(self.flattener.unflatten(row)) for row in observations]

    @functools.cached_property
    def _frame(self) -> jax.ShapeDtypeStruct:
        [frame] = self._worlds.draw(0, 0, np.zeros(0, int))
        return jax.ShapeDtypeStruct(frame.shape, np.uint8)

    def _trial(self) -> list[bytes]:
        actions = np.arange(TRIAL_STEPS) % self.spec.action_count
        seen = [*self._worlds.reset(0)]
        for step, action in enumerate(actions.tolist()):
            observation, reward, terminated, truncated = self._worlds.step(0, step, actions, False, action)
            seen += [observation, reward]
            if terminated or truncated:
                break
        return [np.asarray(part).tobytes() for part in seen]

    def _on_host(self, function: Callable[..., tuple[Any, ...]], shapes: Any, *arguments: jax.Array) -> Any:
        """`function` takes one world's arguments, and under `vmap` is called for each."""

        def for_each(*batched: Any) -> Any:
            arrays = list(map(np.asarray, batched))
            slots = list(np.ndindex(arrays[0].shape))
            self._worlds.make_room_for(len(slots))
            results = zip(*(function(*(array[slot] for array in arrays)) for slot in slots), strict=True)
            wanted, structure = jax.tree.flatten(shapes)
            return jax.tree.unflatten(
                structure,
                [
                    np.array(parts, own.dtype).reshape(*arrays[0].shape, *own.shape)
                    for parts, own in zip(results, wanted, strict=True)
                ],
            )

        return jax.pure_callback(for_each, shapes, *arguments, vmap_method="broadcast_all")


class _LiveWorlds:
    """By seed and actions. Each episode gets a new environment, so that nothing carries over from another."""

    def __init__(self, make: MakeEnv, flattener: Flattener) -> None:
        self._make, self._flattener = make, flattener
        self._kept: OrderedDict[tuple[int, bytes], list[Any]] = OrderedDict()  # two slots can play alike
        self._room = 256

    def make_room_for(self, slots: int) -> None:
        self._room = max(self._room, KEPT_FOR_EACH_SLOT * slots)

    def reset(self, seed: int) -> tuple[np.ndarray]:
        env, observation = self._start(seed)
        self._keep(env, seed, np.zeros(0, int))
        return (self._flattener.flatten(observation),)

    def step(self, seed: int, steps: int, actions: np.ndarray, is_over: bool, action: int) -> tuple[Any, ...]:
        if is_over:  # an idle slot, whose results nobody reads
            return np.zeros(self._flattener.codec.size), 0, False, False
        env = self._take(seed, actions[:steps])
        observation, reward, terminated, truncated, _ = env.step(int(action))
        self._keep(env, seed, np.append(actions[:steps], action))
        return self._flattener.flatten(observation), reward, terminated, truncated

    def draw(self, seed: int, steps: int, actions: np.ndarray) -> tuple[np.ndarray]:
        self._keep(env := self._take(seed, actions[:steps]), seed, actions[:steps])
        if env.render_mode != "rgb_array":
            problem = "Frames are needed, and env.name draws none. Make it with render_mode='rgb_array', or use text."
            raise BadInput(problem, field="env.name")
        (frame := Image.fromarray(env.render())).thumbnail((FRAME_SIDE, FRAME_SIDE))
        return (np.asarray(frame),)

    def _start(self, seed: int) -> tuple[Any, Any]:
        # BabyAI prints each level that it rejects.
        with redirect_stdout(None) if self._flattener.is_minigrid else nullcontext():
            return (env := self._make()), env.reset(seed=int(seed))[0]

    def _take(self, seed: int, actions: np.ndarray) -> Any:
        if copies := self._kept.get(key := _key(seed, actions)):
            return copies.pop() if len(copies) > 1 else self._kept.pop(key)[0]
        env, _ = self._start(seed)
        for action in actions.tolist():
            env.step(action)
        return env

    def _keep(self, env: Any, seed: int, actions: np.ndarray) -> None:
        self._kept.setdefault(key := _key(seed, actions), []).append(env)
        self._kept.move_to_end(key)
        if len(self._kept) > self._room:
            for oldest in self._kept.popitem(last=False)[1]:
                oldest.close()


def _key(seed: int, actions: np.ndarray) -> tuple[int, bytes]:
    return int(seed), actions.astype(np.uint32).tobytes()
