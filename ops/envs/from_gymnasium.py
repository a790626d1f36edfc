"""`GymnasiumEnvironment` makes a Gymnasium game an `Environment`, so that all that plays a JAX game can play it too.

To JAX, a world's state is only its seed and its actions so far. Compiled code calls back to Python, which keeps a live
instance for each world in play. Any other world is played again from its seed, as when training resumes.

An `Environment` is one *world*, a single copy of a game, as pure JAX functions. An *instance* is a `gymnasium.Env`
whose results are checked, and the *host* is Python, outside compiled code. A *scene* is what a prompt template is given
about one observation.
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

from ops.envs.descriptions import describe_minigrid_view, describe_numbers
from ops.envs.environment import EnvSpec, Outcome
from ops.envs.hosting import inside_callback, register_host
from ops.envs.instances import TRIAL_SEEDS, CheckedGame, GameStep, Instance, MakeEnv, blaming_the_game
from ops.envs.spaces import Flattener, action_count_of
from resources.errors import BadInput

_DEFAULT_TIME_LIMIT = 10_000  # for a game that states none, since a state's size is fixed
_LONGEST_TIME_LIMIT = 200_000
_LONGEST_FRAME_SIDE = 224  # as a model is shown it


class ActionHistory(NamedTuple):
    """An `ActionHistory` is a Gymnasium world's state as JAX holds it, which is all that it takes to replay it."""

    seed: jax.Array
    steps: jax.Array  # how many of `actions` have been taken
    actions: jax.Array  # (time limit,)
    is_over: jax.Array


class GymnasiumEnvironment:
    """A `GymnasiumEnvironment` is an `Environment` that plays a Gymnasium game with discrete actions."""

    def __init__(self, make: MakeEnv, time_limit: int | None) -> None:
        """Read the game's spaces, and check it on trial episodes. `time_limit`, if given, replaces the game's own."""
        with closing(make()) as example:
            self.flattener = Flattener(example.observation_space)
            action_count = action_count_of(example.action_space)
            action_names = _minigrid_action_names(example, action_count) if self.flattener.is_minigrid else ()
            self.time_limit = time_limit or _stated_time_limit(example) or _DEFAULT_TIME_LIMIT
            self.has_describe = example.has_wrapper_attr("describe")

        if self.time_limit > _LONGEST_TIME_LIMIT:
            raise BadInput(
                f"Episodes of env.name may last {self.time_limit:,} steps, and each world holds all its actions. "
                f"Set env.time_limit to {_LONGEST_TIME_LIMIT:,} or less.",
                field="env.time_limit",
            )

        codec = self.flattener.codec
        self.spec = EnvSpec(
            observation_size=codec.size,
            action_count=action_count,
            binary_size=codec.binary_size,
            action_names=action_names,
            frame_shape=codec.frame_shape,
            is_bytes=codec.is_bytes,
        )
        self._observation_shape = jax.ShapeDtypeStruct((codec.size,), np.float32)

        def make_instance() -> gymnasium.Env[Any, Any]:
            return _without_time_limit(make()) if time_limit else make()

        # BabyAI prints each level that it rejects.
        self._game = CheckedGame(make_instance, self.flattener.flatten, is_quiet=self.flattener.is_minigrid)
        self._worlds = _LiveWorlds(self._game, codec.size, self.time_limit)
        self._describer = _Describer(self._game, self.flattener)

    def reset(self, key: jax.Array) -> tuple[jax.Array, ActionHistory]:
        """Start an episode with a seed drawn from `key`, and return its first observation and its state."""
        seed = jax.random.bits(key) >> 1
        state = ActionHistory(
            seed=seed,
            steps=jnp.int32(0),
            actions=jnp.zeros(self.time_limit, np.min_scalar_type(self.spec.action_count)),
            is_over=jnp.bool(False),
        )
        return _call_on_host(self._worlds.reset, self._observation_shape, seed), state

    def step(self, key: jax.Array, state: ActionHistory, action: jax.Array) -> Outcome:
        """Take one action. `key` is not used, since all of an episode's randomness comes from its seed."""
        number = jax.ShapeDtypeStruct((), np.float32)
        flag = jax.ShapeDtypeStruct((), bool)
        result_shapes = (self._observation_shape, number, flag, flag)
        actions = state.actions.at[state.steps].set(action.astype(state.actions.dtype), mode="drop")
        history = state._replace(actions=actions)
        observation, reward, terminated, truncated = _call_on_host(self._worlds.step, result_shapes, *history)

        next_state = ActionHistory(
            seed=state.seed,
            steps=jnp.where(state.is_over, state.steps, state.steps + 1),
            actions=actions,
            is_over=state.is_over | terminated | truncated,
        )
        return Outcome(observation, next_state, reward, terminated, truncated)

    def achieved(self, state: ActionHistory) -> jax.Array:
        """Return no flags, since a Gymnasium game has no achievements."""
        return jnp.zeros(0, bool)

    def render(self, state: ActionHistory) -> jax.Array:
        """Draw a state as (H, W, 3) uint8, scaled down if it is larger than a model needs."""
        return _call_on_host(self._worlds.draw, self._frame_shape, state.seed, state.steps, state.actions)

    def describe(self, observations: np.ndarray) -> Sequence[Any]:
        """Return a scene for each observation, from the game's `describe` method if it has one."""
        if self.has_describe:
            return [self._describer.describe(row) for row in observations]
        if self.spec.frame_shape:
            raise BadInput(
                "env.name gives frames, and nothing puts them into words. "
                "Set labeller.inputs to image, or set env.describe.",
                field="env.describe",
            )

        describe = describe_minigrid_view if self.flattener.is_minigrid else describe_numbers
        return [describe(self.flattener.unflatten(row)) for row in observations]

    def require_scenes_from_observations(self, episodes: Iterable[tuple[int, Sequence[int]]]) -> None:
        """Refuse a `describe` that reads the game's state in any of these episodes, each a seed and its actions."""
        for seed, actions in episodes:
            self._describer.compare_with_live(seed, actions)

    @functools.cached_property
    def _frame_shape(self) -> jax.ShapeDtypeStruct:
        with closing(Instance(self._game)) as instance:
            instance.reset(0)
            return jax.ShapeDtypeStruct(_small_frame(instance).shape, np.uint8)


def _stated_time_limit(env: gymnasium.Env[Any, Any]) -> int | None:
    return env.spec.max_episode_steps if env.spec else None


def _minigrid_action_names(env: gymnasium.Env[Any, Any], action_count: int) -> tuple[str, ...]:
    """Return the names of MiniGrid's actions, or none if a wrapper has changed how many there are."""
    actions = getattr(env.unwrapped, "actions", ())
    if len(actions) != action_count:
        return ()
    return tuple(action.name for action in actions)


def _without_time_limit(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
    """Take Gymnasium's `TimeLimit` out from among the wrappers, so that `env.time_limit` can be longer."""
    if isinstance(env, gymnasium.wrappers.TimeLimit):
        return _without_time_limit(env.env)
    if isinstance(env, gymnasium.Wrapper):
        env.env = _without_time_limit(env.env)
    return env


def _small_frame(instance: Instance) -> np.ndarray:
    return shrink_frame(instance.render())


def shrink_frame(frame: np.ndarray) -> np.ndarray:
    """Scale a game's (H, W, 3) uint8 drawing down to the size that a model is shown, unless it is that small."""
    image = Image.fromarray(frame)
    image.thumbnail((_LONGEST_FRAME_SIDE, _LONGEST_FRAME_SIDE))
    return np.asarray(image)


def _call_on_host(function: Callable[[list[Any]], list[Any]], result_shapes: Any, *arguments: jax.Array) -> Any:
    """Call a Python function from compiled code, once for all the worlds of a `vmap`.

    `function` takes a list with each world's arguments, and returns a list with each world's tuple of results.
    `result_shapes` and `arguments` are those of one world, and the first argument must be a scalar.
    """
    shapes, structure = jax.tree.flatten(result_shapes)

    def callback(*batched_arguments: Any) -> Any:
        arrays = [np.asarray(argument) for argument in batched_arguments]
        batch_shape = arrays[0].shape  # empty outside `vmap`
        values_by_argument = []
        for array in arrays:
            by_world = array.reshape(-1, *array.shape[len(batch_shape) :])
            if by_world.ndim == 1:  # Python's numbers are quicker to use than NumPy's scalars
                values_by_argument.append(by_world.tolist())
            else:
                values_by_argument.append(by_world)
        arguments_by_world = list(zip(*values_by_argument, strict=True))

        with inside_callback():
            results_by_world = function(arguments_by_world)

        batched_results = []
        for values, shape in zip(zip(*results_by_world, strict=True), shapes, strict=True):
            batched_results.append(np.array(values, shape.dtype).reshape(*batch_shape, *shape.shape))
        return jax.tree.unflatten(structure, batched_results)

    return jax.pure_callback(callback, result_shapes, *arguments, vmap_method="broadcast_all")


_WorldKey = tuple[int, bytes]
"""It holds a world's seed, and the bytes of its actions so far."""


def _world_key(seed: int, actions: np.ndarray) -> _WorldKey:
    return seed, actions.tobytes()


class _LiveWorlds:
    """`_LiveWorlds` keeps the open instances, each under its seed and its actions so far.

    Each episode gets a new instance, so that nothing carries over. `_call_on_host` calls `reset`, `step` and `draw`.
    """

    def __init__(self, game: CheckedGame, observation_size: int, time_limit: int) -> None:
        self._game = game
        self._time_limit = time_limit
        self._step_after_end = GameStep(np.zeros(observation_size), 0, False, False)  # nobody reads it
        # The least recently used come first. A key has a list, since two slots can play alike.
        self._instances: OrderedDict[_WorldKey, list[Instance]] = OrderedDict()
        register_host(self)

    def reset(self, worlds: list[Any]) -> list[tuple[np.ndarray]]:
        """Start an episode for each world's `[seed]`, and return its first observation."""
        observations = []
        for [seed] in worlds:
            instance = Instance(self._game)
            self._keep(instance, (seed, b""))  # it has taken no actions
            observations.append((instance.reset(seed),))
        return observations

    def step(self, worlds: list[Any]) -> list[GameStep]:
        """Step each world, which is given as the fields of its `ActionHistory`, with the next action written in."""
        results = []
        for seed, steps, actions, is_over in worlds:
            if is_over:
                results.append(self._step_after_end)
            else:
                results.append(self._step_one(seed, actions[: steps + 1]))

        self._close_all_but(len(worlds))  # any others were given up before their end
        return results

    def draw(self, worlds: list[Any]) -> list[tuple[np.ndarray]]:
        """Draw each world, which is given as its `[seed, steps, actions]`."""
        frames = []
        for seed, steps, actions in worlds:
            instance = self._take_or_replay(seed, actions[:steps])
            self._keep(instance, _world_key(seed, actions[:steps]))
            frames.append((_small_frame(instance),))
        return frames

    def close(self) -> None:
        """Close every instance."""
        self._close_all_but(0)

    def _step_one(self, seed: int, actions: np.ndarray) -> GameStep:
        """Take the last of `actions`, in the world that has played those before it."""
        instance = self._take_or_replay(seed, actions[:-1])
        result = instance.step(actions.item(-1))
        if len(actions) == self._time_limit:
            result = result._replace(truncated=True)

        if result.terminated or result.truncated:
            instance.close()
        else:
            self._keep(instance, _world_key(seed, actions))
        return result

    def _take_or_replay(self, seed: int, actions: np.ndarray) -> Instance:
        """Return an instance that has played `actions` from `seed`. The caller must keep it again, or close it."""
        key = _world_key(seed, actions)
        if key in self._instances:
            return self._take(key)

        instance = Instance(self._game)
        instance.reset(seed)
        for action in actions.tolist():
            instance.step(action)
        return instance

    def _keep(self, instance: Instance, key: _WorldKey) -> None:
        self._instances.setdefault(key, []).append(instance)
        self._instances.move_to_end(key)

    def _take(self, key: _WorldKey) -> Instance:
        alike = self._instances[key]
        instance = alike.pop()
        if not alike:
            del self._instances[key]
        return instance

    def _close_all_but(self, count: int) -> None:
        """Close instances until only the `count` most recently used are open."""
        open_count = sum(map(len, self._instances.values()))
        for _ in range(open_count - count):
            oldest_key = next(iter(self._instances))
            self._take(oldest_key).close()


class _Describer:
    """A `_Describer` calls a game's `describe` method, and checks that it reads nothing but the observation.

    Scenes are made from stored observations, long after their episodes. So one instance that has only been reset, the
    bystander, describes them all. It must give what the instance that showed the observation would have.
    """

    def __init__(self, game: CheckedGame, flattener: Flattener) -> None:
        self._game = game
        self._flattener = flattener
        self._bystander: Instance | None = None
        self._has_passed_trial = False
        register_host(self)

    def describe(self, row: np.ndarray) -> Any:
        """Return the scene of a flat observation. The first call checks the method on a few trial episodes."""
        if not self._has_passed_trial:
            for seed, actions in zip(TRIAL_SEEDS, self._game.trial_actions, strict=True):
                self.compare_with_live(seed, actions)
            self._has_passed_trial = True
        return self._scene(self._open_bystander(), row)

    def compare_with_live(self, seed: int, actions: Sequence[int]) -> None:
        """Play an episode, and refuse the game if its instance and the bystander describe any step differently."""
        with closing(Instance(self._game)) as live:
            self._require_same_scene(live, live.reset(seed))
            for action in actions:
                result = live.step(int(action))
                if result.terminated or result.truncated:
                    return
                self._require_same_scene(live, result.observation)

    def close(self) -> None:
        """Close the bystander, which is opened again if it is needed."""
        bystander = self._bystander
        self._bystander = None
        if bystander is not None:
            bystander.close()

    def _open_bystander(self) -> Instance:
        if self._bystander is None:
            self._bystander = Instance(self._game)
            self._bystander.reset(0)
        return self._bystander

    def _scene(self, instance: Instance, row: np.ndarray) -> Any:
        observation = self._flattener.unflatten(row)
        with blaming_the_game("in describe"):
            return instance.env.get_wrapper_attr("describe")(observation)

    def _require_same_scene(self, live: Instance, row: np.ndarray) -> None:
        bystander = self._open_bystander()
        live_scene = _comparable_text(self._scene(live, row))
        bystander_scene = _comparable_text(self._scene(bystander, row))
        if live_scene != bystander_scene:
            raise BadInput(
                f"env.name: its describe method gave both {live_scene:.100} and {bystander_scene:.100} for one "
                "observation, so it reads the game's state. Scenes are made from stored observations alone. Put what "
                "it needs, such as the goal, in the observation, and read it from there.",
                field="env.name",
            )


def _comparable_text(scene: Any) -> str:
    """Put a scene of any type into text, without the memory addresses that would make equal scenes differ."""
    content = getattr(scene, "__dict__", scene)
    return re.sub(r" at 0x[0-9a-f]+", "", repr(content))
