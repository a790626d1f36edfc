"""`load_environment` turns the `env` settings into an `Environment` that has been checked and is ready to run.

An `Environment` is one *world*, a single copy of a game, as pure JAX functions. A *scene* is what a prompt template is
given about one observation. The name of a user's code is *pinned*, which ties it to the content of its source, and
`locations` says where that source is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.environment import Environment, EnvState, Outcome, as_bytes
from ops.envs.forage import Forage
from ops.envs.from_gymnasium import GymnasiumEnvironment
from ops.envs.gymnasium_env import Registration, gymnasium_factory, registration_of
from ops.envs.instances import blaming_the_game
from ops.envs.settings import BUILT_IN_GAMES, CRAFTAX_GAMES, FORAGE, INSTRUCTION_GAMES, PIXEL_GAMES, EnvSettings, is_jax
from ops.envs.spaces import Flattener
from resources import plugins
from resources.errors import BadInput, one_line
from resources.jax_runtime import prepare_jax

Describe = Callable[[Any], Any]
"""It is a user's `env.describe`, which turns one observation into its scene."""

_MOST_STEPS = np.iinfo(np.int32).max  # that a state can count

_loaded_versions: dict[str, int] = {}  # `env.version`, by the pinned name of a user's game


def load_environment(settings: EnvSettings, locations: plugins.Locations, device: str = "auto") -> "LoadedEnvironment":
    """Return the environment that the settings name.

    The same settings give the same object, so that what JAX compiled for it is reused.
    """
    prepare_jax(device)
    factory = _find_factory(settings, locations)
    describe = plugins.load(settings.describe, locations, "env.describe") if settings.describe else None
    prepare_jax(device)  # again, since a user's module may have set JAX's options
    return _make_environment(settings, factory, describe)


def _find_factory(settings: EnvSettings, locations: plugins.Locations) -> Any:
    """Return the class or function that makes the game, or else its `Registration`. Craftax's games need neither."""
    if settings.name == FORAGE:
        return Forage
    if settings.name in BUILT_IN_GAMES:
        return None
    if not is_jax(settings.name):
        return registration_of(settings, locations)

    loaded_version = _loaded_versions.get(settings.name)
    if loaded_version is not None and loaded_version != settings.version:
        plugins.forget_modules()  # what has changed may be something that a module read as it was imported
    _loaded_versions[settings.name] = settings.version
    return plugins.load(settings.name, locations, "env.name")


@functools.cache
def _make_environment(settings: EnvSettings, factory: Any, describe: Describe | None) -> "LoadedEnvironment":
    if settings.name in CRAFTAX_GAMES:
        from ops.envs.craftax.game import CraftaxGame, PixelGame

        game = PixelGame(settings.name) if settings.name in PIXEL_GAMES else CraftaxGame(settings.name)
        return LoadedEnvironment(game, settings.time_limit, describe)

    if settings.name in INSTRUCTION_GAMES:
        from ops.envs.craftax.instructions import InstructionGame

        return LoadedEnvironment(InstructionGame(settings), settings.time_limit, describe)

    if isinstance(factory, Registration):
        factory = gymnasium_factory(factory.id_or_spec, settings.time_limit)
    return _make_from_factory(settings, factory, describe)


def _make_from_factory(
    settings: EnvSettings, factory: Callable[[], Any], describe: Describe | None
) -> "LoadedEnvironment":
    """Call a factory of either a Gymnasium game or an `Environment`, and refuse a game that doesn't work."""
    try:
        game = factory()
        if isinstance(game, gymnasium.Env):
            game.close()
            game = GymnasiumEnvironment(factory, settings.time_limit)
        env = LoadedEnvironment(game, settings.time_limit, describe)
        _check_shapes(env)
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        if is_jax(settings.name):
            advice = (
                "It must return a Gymnasium environment, or an object that follows ops.envs.environment.Environment"
            )
        else:
            advice = "Choose another"
        raise BadInput(
            f"env.name: {settings.name} does not work as an environment ({one_line(error)}). {advice}.",
            field="env.name",
        ) from error
    return env


def _check_shapes(env: Environment) -> None:
    """Trace an environment without running it, and raise `ValueError` if its shapes or types don't fit its spec."""
    spec = env.spec
    key = jax.random.PRNGKey(0)
    first_observation, state = jax.eval_shape(env.reset, key)
    outcome = jax.eval_shape(env.step, key, state, jnp.int32(0))

    for observation in (first_observation, outcome.observation):
        if observation.shape != (spec.observation_size,) or observation.dtype != np.float32:
            raise ValueError(
                f"an observation is {observation.dtype} {observation.shape}, "
                f"but the spec says float32 ({spec.observation_size},)"
            )
    if outcome.state != state:
        raise ValueError("step changes the shapes or types in the state")
    if jax.eval_shape(env.achieved, state).shape != (len(spec.achievements),):
        raise ValueError("achieved must give one flag for each name in spec.achievements")


class TimedState(NamedTuple):
    """A `TimedState` is a game's state, with a count of the steps that its episode has taken."""

    world: EnvState
    steps: jax.Array


class LoadedEnvironment:
    """`LoadedEnvironment` wraps every loaded game, to add the time limit and the `describe` of the `env` settings.

    It also settles the types that a game may leave loose, and stands in for the methods that a game may leave out.
    """

    def __init__(self, game: Environment, time_limit: int | None, describe: Describe | None = None) -> None:
        self._game = game
        self._describe = describe
        self._truncate_at = min(time_limit or _MOST_STEPS, _MOST_STEPS)

        self.spec = game.spec
        self.can_draw = hasattr(game, "render")
        self.time_limit = time_limit

        # These three are only for a Gymnasium game.
        self.gymnasium_game: GymnasiumEnvironment | None = None
        self.flattener: Flattener | None = None
        self.describes_itself = False  # whether the scenes come from the game's `describe` method
        if isinstance(game, GymnasiumEnvironment):
            self.gymnasium_game = game
            self.flattener = game.flattener
            self.describes_itself = describe is None and game.has_describe
            self.time_limit = game.time_limit

    def reset(self, key: jax.Array) -> tuple[jax.Array, EnvState]:
        """Make a new world, and return its first observation and its `TimedState`."""
        observation, world = self._game.reset(key)
        return observation, _without_weak_types(TimedState(world, jnp.int32(0)))

    def step(self, key: jax.Array, state: EnvState, action: jax.Array) -> Outcome:
        """Take one action, truncating at the time limit. An episode that ends both ways counts as terminated."""
        outcome = self._game.step(key, state.world, action)
        steps = state.steps + 1
        terminated = _as_scalar(outcome.terminated, bool, "terminated")
        truncated = _as_scalar(outcome.truncated, bool, "truncated") | (steps >= self._truncate_at)
        return Outcome(
            observation=outcome.observation,
            state=_without_weak_types(TimedState(outcome.state, steps)),
            reward=_as_scalar(outcome.reward, jnp.float32, "reward"),
            terminated=terminated,
            truncated=truncated & ~terminated,
        )

    def achieved(self, state: EnvState) -> jax.Array:
        """Return a flag for each of `spec.achievements`, set if the episode has earned it."""
        if not self.spec.achievements:
            return jnp.zeros(0, bool)
        return jnp.asarray(self._game.achieved(state.world), bool)

    def render(self, state: EnvState) -> jax.Array:
        """Draw a state as a model is shown it, as (H, W, 3) uint8."""
        if not self.can_draw:
            raise BadInput(
                "labeller.inputs asks for frames, but the environment has no render method. Add one, or use text.",
                field="labeller.inputs",
            )
        return as_bytes(self._game.render(state.world))

    def picture(self, state: EnvState) -> jax.Array:
        """Draw a state for people, as (H, W, 3) uint8, with the game's larger `picture` if it has one."""
        render = getattr(self._game, "render", None)
        draw = getattr(self._game, "picture", render)
        if draw is None:
            raise BadInput("A video needs frames, but the environment has no render method. Add one.", field="env.name")
        return as_bytes(draw(state.world))

    def describe(self, observations: np.ndarray) -> Sequence[Any]:
        """Return a scene for each of N observations, from `env.describe` if it is set, and else from the game."""
        field = "env.describe" if self._describe else "env.name"
        with blaming_the_game("to describe an observation", field):
            scenes = self._make_scenes(observations)

        if isinstance(scenes, str) or len(scenes) != len(observations):
            problem = f"describe was given {len(observations)} observations, and must return a list of as many scenes"
            raise BadInput(f"{field}: {problem}.", field=field)
        if any(scene is None for scene in scenes):
            raise BadInput(f"{field}: describe gave None for an observation. Make it return the scene.", field=field)
        return scenes

    def events(self, before: np.ndarray, actions: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Return (N, len(spec.events)) flags for what happened between N pairs of observations."""
        shape = (len(actions), len(self.spec.events))
        if not self.spec.events:
            return np.zeros(shape, bool)

        with blaming_the_game("to tell a step's events", "env.name"):
            flags = np.asarray(self._game.events(before, actions, after), bool)
        if flags.shape != shape:
            problem = (
                f"events gave the shape {flags.shape} for {len(actions)} steps. Make it {shape}, as spec.events asks"
            )
            raise BadInput(f"env.name: {problem}.", field="env.name")
        return flags

    def edit(self, state: EnvState, edits: Sequence[str], field: str) -> tuple[np.ndarray, EnvState]:
        """Make edits such as `wood=3` in one world of a Craftax game, and return its observation and its state."""
        observation, world = self._game.edit(state.world, edits, field)  # type: ignore[attr-defined]
        return observation, TimedState(world, state.steps)

    def _make_scenes(self, observations: np.ndarray) -> Sequence[Any]:
        observations = observations.copy()  # a user's function may change what it is given
        if self._describe is None:
            return self._game.describe(observations)
        if self.flattener is None:
            return [self._describe(row) for row in observations]
        return [self._describe(self.flattener.unflatten(row)) for row in observations]


def _as_scalar(value: Any, dtype: Any, name: str) -> jax.Array:
    """Convert a reward or a flag to a scalar of `dtype`. An array with one entry counts as that entry."""
    array = jnp.asarray(value, dtype)
    if array.size != 1:
        raise ValueError(f"step gives {name} the shape {array.shape}, and it must be one number")
    return array.reshape(())


def _without_weak_types(state: EnvState) -> EnvState:
    """Give each leaf a firm type. JAX's weak ones would compile every function twice, and not survive a checkpoint."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
