"""From `env` settings to an environment that is ready to run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.environment import Environment, Outcome, State, as_bytes
from ops.envs.forage import Forage
from ops.envs.from_gymnasium import GymnasiumEnvironment
from ops.envs.gymnasium_env import Registration, factory_of, registration_of
from ops.envs.instances import blaming_the_game
from ops.envs.settings import FORAGE, GAMES, INSTRUCTION_GAMES, OWN_GAMES, PIXEL_GAMES, EnvSettings, is_jax
from resources import plugins
from resources.errors import BadInput, one_line
from resources.jax_runtime import prepare_jax

_loaded_versions: dict[str, int] = {}  # `env.version`, by the pinned name of a user's game


def load_environment(settings: EnvSettings, locations: plugins.Locations, device: str = "auto") -> "Timed":
    """The same object for the same settings, so that what was compiled for it is reused."""
    prepare_jax(device)
    factory = _factory(settings, locations)
    describe = plugins.load(settings.describe, locations, "env.describe") if settings.describe else None
    prepare_jax(device)  # again, since a user's module may have set JAX's options
    return _make(settings, factory, describe)


def _factory(settings: EnvSettings, locations: plugins.Locations) -> Any:
    """Give the class or function that makes the game, or else its `Registration`. Craftax's games need neither."""
    if settings.name in OWN_GAMES:
        return Forage if settings.name == FORAGE else None
    if not is_jax(settings.name):
        return registration_of(settings, locations)
    if _loaded_versions.get(settings.name, settings.version) != settings.version:
        plugins.forget_modules()  # what has changed may be something that a module read as it was imported
    _loaded_versions[settings.name] = settings.version
    return plugins.load(settings.name, locations, "env.name")


@functools.cache
def _make(settings: EnvSettings, factory: Any, describe: Any) -> "Timed":
    name, limit = settings.name, settings.time_limit
    if name in GAMES:
        from ops.envs.craftax.game import CraftaxGame, PixelGame

        return Timed((PixelGame if name in PIXEL_GAMES else CraftaxGame)(name), limit, describe)
    if name in INSTRUCTION_GAMES:
        from ops.envs.craftax.instructions import Instructions

        return Timed(Instructions(settings), limit, describe)
    if isinstance(factory, Registration):
        factory = factory_of(factory.id_or_spec, limit)
    try:
        if isinstance(made := factory(), gymnasium.Env):
            made.close()
            made = GymnasiumEnvironment(factory, limit)
        _try_out(env := Timed(made, limit, describe))
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        advice = "It must return a Gymnasium environment, or an object that follows ops.envs.environment.Environment"
        raise BadInput(
            f"env.name: {name} does not work as an environment ({one_line(error)}). "
            f"{advice if is_jax(name) else 'Choose another'}.",
            field="env.name",
        ) from error
    return env


def _try_out(env: Environment) -> None:
    key, spec = jax.random.PRNGKey(0), env.spec
    first, state = jax.eval_shape(env.reset, key)
    outcome = jax.eval_shape(env.step, key, state, jnp.int32(0))
    for observation in (first, outcome.observation):
        if (observation.shape, observation.dtype) != ((spec.observation_size,), np.float32):
            raise ValueError(
                f"an observation is {observation.dtype} {observation.shape}, "
                f"but the spec says float32 ({spec.observation_size},)"
            )
    if outcome.state != state:
        raise ValueError("step changes the shapes or types in the state")
    if jax.eval_shape(env.achieved, state).shape != (len(spec.achievements),):
        raise ValueError("achieved must give one flag for each name in spec.achievements")


class TimedState(NamedTuple):
    world: State
    steps: jax.Array


class Timed:
    """Adds the `env` settings' time limit and `describe`, and settles the types that an environment may leave loose."""

    def __init__(self, inner: Environment, limit: int | None, describe: Callable[[Any], Any] | None = None) -> None:
        self._inner, self._describe = inner, describe
        self.hosted = inner if isinstance(inner, GymnasiumEnvironment) else None
        # Whether a Gymnasium game's own method gives the scenes.
        self.describes_itself = describe is None and self.hosted is not None and self.hosted.has_describe
        self.flattener = self.hosted.flattener if self.hosted else None
        self.time_limit = self.hosted.time_limit if self.hosted else limit
        self._limit = min(limit or np.iinfo(np.int32).max, np.iinfo(np.int32).max)
        self.spec, self.can_draw = inner.spec, hasattr(inner, "render")

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]:
        observation, world = self._inner.reset(key)
        return observation, _firmly_typed(TimedState(world, jnp.int32(0)))

    def step(self, key: jax.Array, state: State, action: jax.Array) -> Outcome:
        outcome = self._inner.step(key, state.world, action)
        steps = state.steps + 1
        terminated = _scalar(outcome.terminated, bool, "terminated")
        truncated = _scalar(outcome.truncated, bool, "truncated") | (steps >= self._limit)
        return Outcome(
            observation=outcome.observation,
            state=_firmly_typed(TimedState(outcome.state, steps)),
            reward=_scalar(outcome.reward, jnp.float32, "reward"),
            terminated=terminated,
            truncated=truncated & ~terminated,
        )

    def achieved(self, state: State) -> jax.Array:
        if not self.spec.achievements:
            return jnp.zeros(0, bool)
        return jnp.asarray(self._inner.achieved(state.world), bool)

    def render(self, state: State) -> jax.Array:
        if not self.can_draw:
            raise BadInput(
                "labeller.inputs asks for frames, but the environment has no render method. Add one, or use text.",
                field="labeller.inputs",
            )
        return as_bytes(self._inner.render(state.world))

    def picture(self, state: State) -> jax.Array:
        """For people: larger than `render`'s frame, if the environment has one."""
        if (draw := getattr(self._inner, "picture", getattr(self._inner, "render", None))) is None:
            raise BadInput("A video needs frames, but the environment has no render method. Add one.", field="env.name")
        return as_bytes(draw(state.world))

    def describe(self, observations: np.ndarray) -> Sequence[Any]:
        field = "env.describe" if self._describe else "env.name"
        with blaming_the_game("to describe an observation", field):
            scenes = self._scenes(observations)
        if isinstance(scenes, str) or len(scenes) != len(observations):
            problem = f"describe was given {len(observations)} observations, and must return a list of as many scenes"
            raise BadInput(f"{field}: {problem}.", field=field)
        if any(scene is None for scene in scenes):
            raise BadInput(f"{field}: describe gave None for an observation. Make it return the scene.", field=field)
        return scenes

    def _scenes(self, observations: np.ndarray) -> Sequence[Any]:
        observations = observations.copy()  # a user's function may change what it is given
        if self._describe is None:
            return self._inner.describe(observations)
        rows = map(self.flattener.unflatten, observations) if self.flattener else observations
        return list(map(self._describe, rows))


def _scalar(value: Any, kind: Any, name: str) -> jax.Array:
    """An array with one entry counts as that entry."""
    array = jnp.asarray(value, kind)
    if array.size != 1:
        raise ValueError(f"step gives {name} the shape {array.shape}, and it must be one number")
    return array.reshape(())


def _firmly_typed(state: State) -> State:
    """Weakly typed leaves would compile every function twice, and wouldn't survive a checkpoint."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
