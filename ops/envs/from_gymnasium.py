"""A Gymnasium environment as an `Environment`, so that all that plays a JAX game can play it too.

A world's state is its seed and its actions so far. The host keeps a live instance for each world in play, and plays
any other again from its seed, as when training resumes.
"""

import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from ops.envs import hosting
from ops.envs.descriptions import describe_minigrid_view, describe_numbers
from ops.envs.environment import EnvSpec, Outcome
from ops.envs.instances import TRIAL_SEEDS, Game, Instance, MakeEnv, Step, blaming_the_game
from ops.envs.spaces import Flattener, action_count_of
from resources.errors import BadInput

USUAL_TIME_LIMIT = 10_000  # for a game that states none, since a state's size is fixed
LONGEST_TIME_LIMIT = 200_000
FRAME_SIDE = 224  # at most, as a model is shown it

_NO_ACTIONS = np.zeros(0, int)


class Played(NamedTuple):
    seed: Any
    steps: Any
    actions: Any  # (time limit,)
    is_over: Any


class GymnasiumEnvironment:
    def __init__(self, make: MakeEnv, time_limit: int | None) -> None:
        with closing(make()) as env:
            self.flattener = Flattener(env.observation_space)
            action_count = action_count_of(env.action_space)
            self.time_limit = time_limit or (env.spec and env.spec.max_episode_steps) or USUAL_TIME_LIMIT
            self.has_describe = env.has_wrapper_attr("describe")
            named_actions = getattr(env.unwrapped, "actions", ()) if self.flattener.is_minigrid else ()
        if self.time_limit > LONGEST_TIME_LIMIT:
            problem = f"Episodes of env.name may last {self.time_limit:,} steps, and each world holds all its actions"
            raise BadInput(f"{problem}. Set env.time_limit to {LONGEST_TIME_LIMIT:,} or less.", field="env.time_limit")
        codec = self.flattener.codec
        self.spec = EnvSpec(
            codec.size,
            action_count,
            codec.binary_size,
            action_names=tuple(action.name for action in named_actions) if len(named_actions) == action_count else (),
            frame_shape=codec.frame_shape,
            is_bytes=codec.is_bytes,
        )
        # BabyAI prints each level that it rejects.
        self._game = Game(
            (lambda: _without_time_limit(make())) if time_limit else make,
            self.flattener.flatten,
            is_quiet=self.flattener.is_minigrid,
        )
        self._worlds = _LiveWorlds(self._game, codec.size, self.time_limit)
        self._describer = _Describer(self._game, self.flattener)
        self._observation = jax.ShapeDtypeStruct((codec.size,), np.float32)

    def reset(self, key: jax.Array) -> tuple[jax.Array, Played]:
        seed = jax.random.bits(key) >> 1
        actions = jnp.zeros(self.time_limit, np.min_scalar_type(self.spec.action_count))
        state = Played(seed, jnp.int32(0), actions, jnp.bool(False))
        return _on_host(self._worlds.reset, self._observation, seed), state

    def step(self, key: jax.Array, state: Played, action: jax.Array) -> Outcome:
        shapes = self._observation, *(jax.ShapeDtypeStruct((), kind) for kind in (np.float32, bool, bool))
        observation, reward, terminated, truncated = _on_host(self._worlds.step, shapes, *state, action)
        steps = state.steps + ~state.is_over
        actions = state.actions.at[state.steps].set(action.astype(state.actions.dtype), mode="drop")
        after = Played(state.seed, steps, actions, state.is_over | terminated | truncated)
        return Outcome(observation, after, reward, terminated, truncated)

    def achieved(self, state: Played) -> jax.Array:
        return jnp.zeros(0, bool)

    def render(self, state: Played) -> jax.Array:
        return _on_host(self._worlds.draw, self._frame, state.seed, state.steps, state.actions)

    def describe(self, observations: np.ndarray) -> Sequence[Any]:
        if self.has_describe:
            return [self._describer.describe(row) for row in observations]
        if self.spec.frame_shape:
            problem = "env.name gives frames, and nothing puts them into words"
            raise BadInput(f"{problem}. Set labeller.inputs to image, or set env.describe.", field="env.describe")
        usual = describe_minigrid_view if self.flattener.is_minigrid else describe_numbers
        return [usual(self.flattener.unflatten(row)) for row in observations]

    def require_scenes_from_observations(self, episodes: Iterable[tuple[int, Sequence[int]]]) -> None:
        """Refuse a `describe` that reads the game's state in any of these episodes, each a seed and its actions."""
        for seed, actions in episodes:
            self._describer.compare_with_live(seed, actions)

    @functools.cached_property
    def _frame(self) -> jax.ShapeDtypeStruct:
        with closing(Instance(self._game)) as instance:
            instance.reset(0)
            return jax.ShapeDtypeStruct(_small_frame(instance).shape, np.uint8)


def _on_host(function: Callable[[list[Any]], list[Any]], shapes: Any, *arguments: jax.Array) -> Any:
    """Call `function` from compiled code. It takes a list of each world's arguments, and gives a list of results."""
    wanted, structure = jax.tree.flatten(shapes)

    def call(*batched: Any) -> Any:
        arrays = [np.asarray(array) for array in batched]
        batch_shape = arrays[0].shape  # empty outside `vmap`
        with hosting.called_back():
            results = function([[array[slot] for array in arrays] for slot in np.ndindex(batch_shape)])
        stacked = [
            np.array(parts, like.dtype).reshape(*batch_shape, *like.shape)
            for parts, like in zip(zip(*results, strict=True), wanted, strict=True)
        ]
        return jax.tree.unflatten(structure, stacked)

    return jax.pure_callback(call, shapes, *arguments, vmap_method="broadcast_all")


def _without_time_limit(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
    """Take Gymnasium's `TimeLimit` out from among the wrappers, so that `env.time_limit` can be longer."""
    if isinstance(env, gymnasium.wrappers.TimeLimit):
        return _without_time_limit(env.env)
    if isinstance(env, gymnasium.Wrapper):
        env.env = _without_time_limit(env.env)
    return env


def _small_frame(instance: Instance) -> np.ndarray:
    frame = Image.fromarray(instance.render())
    frame.thumbnail((FRAME_SIDE, FRAME_SIDE))
    return np.asarray(frame)


class _LiveWorlds:
    """The open instances, by seed and actions. Each episode gets a new one, so that nothing carries over."""

    def __init__(self, game: Game, observation_size: int, time_limit: int) -> None:
        self._game, self._time_limit = game, time_limit
        self._idle_step = Step(np.zeros(observation_size), 0, False, False)  # nobody reads it
        # The least recently used come first. A key has a list, since two slots can play alike.
        self._open: OrderedDict[tuple[int, bytes], list[Instance]] = OrderedDict()
        hosting.hosts.add(self)

    def reset(self, worlds: list[Any]) -> list[tuple[np.ndarray]]:
        observations = []
        for [seed] in worlds:
            instance = Instance(self._game)
            self._keep(instance, seed, _NO_ACTIONS)
            observations.append((instance.reset(int(seed)),))
        return observations

    def step(self, worlds: list[Any]) -> list[Step]:
        steps = [
            self._idle_step if is_over else self._step_one(seed, actions[:count], action)
            for seed, count, actions, is_over, action in worlds
        ]
        self._close_all_but(len(worlds))  # any others were given up before their end
        return steps

    def draw(self, worlds: list[Any]) -> list[tuple[np.ndarray]]:
        frames = []
        for seed, count, actions in worlds:
            instance = self._take(seed, actions[:count])
            self._keep(instance, seed, actions[:count])
            frames.append((_small_frame(instance),))
        return frames

    def close(self) -> None:
        self._close_all_but(0)

    def _step_one(self, seed: int, earlier_actions: np.ndarray, action: int) -> Step:
        instance = self._take(seed, earlier_actions)
        step = instance.step(int(action))
        if len(earlier_actions) + 1 == self._time_limit:
            step = step._replace(truncated=True)
        if step.terminated or step.truncated:
            instance.close()
        else:
            self._keep(instance, seed, np.append(earlier_actions, action))
        return step

    def _take(self, seed: int, actions: np.ndarray) -> Instance:
        key = _key(seed, actions)
        if key in self._open:
            return self._pop(key)
        instance = Instance(self._game)
        instance.reset(int(seed))
        for action in actions.tolist():
            instance.step(action)
        return instance

    def _keep(self, instance: Instance, seed: int, actions: np.ndarray) -> None:
        key = _key(seed, actions)
        self._open.setdefault(key, []).append(instance)
        self._open.move_to_end(key)

    def _pop(self, key: tuple[int, bytes]) -> Instance:
        instance = self._open[key].pop()
        if not self._open[key]:
            del self._open[key]
        return instance

    def _close_all_but(self, count: int) -> None:
        for _ in range(sum(map(len, self._open.values())) - count):
            self._pop(next(iter(self._open))).close()


def _key(seed: int, actions: np.ndarray) -> tuple[int, bytes]:
    return int(seed), actions.astype(np.uint32).tobytes()


class _Describer:
    """The game's own `describe` method.

    Scenes are made from stored observations, long after their episodes. So one instance that has been reset describes
    them all, and the method must give what the instance that showed the observation would have.
    """

    def __init__(self, game: Game, flattener: Flattener) -> None:
        self._game, self._flattener = game, flattener
        self._instance: Instance | None = None
        self._has_passed_trial = False
        hosting.hosts.add(self)

    def describe(self, row: np.ndarray) -> Any:
        if not self._has_passed_trial:
            for seed, actions in zip(TRIAL_SEEDS, self._game.trial_actions, strict=True):
                self.compare_with_live(seed, actions)
            self._has_passed_trial = True
        return self._scene(self._bystander(), row)

    def compare_with_live(self, seed: int, actions: Sequence[int]) -> None:
        with closing(Instance(self._game)) as live:
            self._require_same_scene(live, live.reset(seed))
            for action in actions:
                step = live.step(int(action))
                if step.terminated or step.truncated:
                    return
                self._require_same_scene(live, step.observation)

    def close(self) -> None:
        instance, self._instance = self._instance, None
        if instance:
            instance.close()

    def _bystander(self) -> Instance:
        if self._instance is None:
            self._instance = Instance(self._game)
            self._instance.reset(0)
        return self._instance

    def _scene(self, instance: Instance, row: np.ndarray) -> Any:
        observation = self._flattener.unflatten(row)
        with blaming_the_game("in describe"):
            return instance.env.get_wrapper_attr("describe")(observation)

    def _require_same_scene(self, live: Instance, row: np.ndarray) -> None:
        in_play, afterwards = (_content(self._scene(instance, row)) for instance in (live, self._bystander()))
        if in_play != afterwards:
            raise BadInput(
                f"env.name: its describe method gave both {in_play:.100} and {afterwards:.100} for one observation, so "
                "it reads the game's state. Scenes are made from stored observations alone. Put what it needs, such "
                "as the goal, in the observation, and read it from there.",
                field="env.name",
            )


def _content(scene: Any) -> str:
    """Put a scene of any type in a form that can be compared."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(getattr(scene, "__dict__", scene)))
