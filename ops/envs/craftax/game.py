"""Craftax and Craftax-Classic follow the `Environment` protocol here, with symbolic observations or with frames.

That protocol describes one *world*, a single copy of the game, as pure JAX functions. A `Scene` is an observation
decoded into named things and text, for a language model's prompt.
"""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.craftax.constants import enum_names, game_constants
from ops.envs.craftax.events import event_names, find_events
from ops.envs.craftax.layout import layout_of
from ops.envs.craftax.scenes import Scene, describe
from ops.envs.craftax.state_editing import edit_state
from ops.envs.environment import EnvSpec, EnvState, Outcome, as_bytes
from ops.envs.settings import CLASSIC, CRAFTAX_GAMES, FULL
from resources.errors import BadInput
from resources.jax_runtime import import_craftax
from resources.store.observations import LEVELS

_BEST_RETURNS = {FULL: 226.0, CLASSIC: 22.0}
_FLOORS = ("dungeon", "gnomish_mines", "sewers", "vault", "troll_mines", "fire_realm", "ice_realm", "graveyard")


class CraftaxGame:
    """A `CraftaxGame` is the `Environment` of Craftax or Craftax-Classic, with symbolic observations."""

    def __init__(self, name: str) -> None:
        # The auto-resetting variant replaces an episode's last observation with the next one's first.
        self._game = import_craftax("craftax_env").make_craftax_env_from_name(name, auto_reset=False)
        self._params = self._game.default_params
        self._name = name
        self._layout = layout_of(name)

        constants = game_constants(name)
        action_names = enum_names(constants.Action)
        self.spec = EnvSpec(
            observation_size=self._layout.size,
            action_count=self._game.num_actions,
            binary_size=self._layout.map_size,
            achievements=enum_names(constants.Achievement),
            best_return=_BEST_RETURNS[name],
            has_score=name == CLASSIC,
            action_names=action_names,
            free_actions=("noop", "left", "right", "up", "down", "do"),
            floors=_FLOORS if name == FULL else (),
            events=event_names(self._layout, action_names),
        )

    def reset(self, key: jax.Array) -> tuple[jax.Array, EnvState]:
        """Generate a new world, and return its first observation and its state."""
        return self._game.reset_env(key, self._params)

    def step(self, key: jax.Array, state: EnvState, action: jax.Array) -> Outcome:
        """Take one action, and tell the game's real end from its time limit."""
        observation, next_state, reward, done, _ = self._game.step_env(key, state, action, self._params)
        # `done` also covers the time limit. The episode is terminated if it would be over with the clock turned back.
        terminated = self._game.is_terminal(next_state.replace(timestep=0), self._params)
        return Outcome(observation, next_state, reward, terminated, truncated=done & ~terminated)

    def observe(self, state: EnvState) -> jax.Array:
        """Return the symbolic observation of a state."""
        return self._game.get_obs(state)

    def achieved(self, state: EnvState) -> jax.Array:
        """Return a flag for each of `spec.achievements`, set if the episode has earned it."""
        return state.achievements

    def render(self, state: EnvState) -> jax.Array:
        """Draw a state as Craftax's pixel games show it to an agent, as (H, W, 3) floats from 0 to 255."""
        return self._draw(state, for_people=False)

    def picture(self, state: EnvState) -> jax.Array:
        """Draw a state with larger tiles, for people to look at, as (H, W, 3) floats from 0 to 255."""
        return self._draw(state, for_people=True)

    def describe(self, observations: np.ndarray) -> Sequence[Scene]:
        """Decode each of N observations into a `Scene`."""
        return describe(observations, self._layout)

    def events(self, before: np.ndarray, actions: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Return (N, events) flags for what the player did or suffered in N steps."""
        return find_events(self._layout, self.spec.action_names, before, actions, after)

    def edit(self, state: EnvState, edits: Sequence[str], field: str) -> tuple[np.ndarray, EnvState]:
        """Make edits such as `wood=3` in a world, and return its observation and its state."""
        edited = edit_state(state, edits, self._name, field)
        return np.asarray(self._compiled_observation(edited)), edited

    @functools.cached_property
    def _compiled_observation(self) -> Callable[[EnvState], jax.Array]:
        return jax.jit(self.observe)

    def _draw(self, state: EnvState, *, for_people: bool) -> jax.Array:
        with jax.ensure_compile_time_eval():  # the textures are made with real arrays, even under jit
            draw = _pixel_renderer(self._name, for_people=for_people)
        return draw(state)


class PixelGame(CraftaxGame):
    """A `PixelGame` has the worlds of a `CraftaxGame`, and observes each as a flattened frame with values from 0 to 1.

    The values are rounded to 256 levels, so that a byte holds each.
    """

    def __init__(self, name: str) -> None:
        super().__init__(CRAFTAX_GAMES[name].symbolic)
        shape = CRAFTAX_GAMES[name].shape
        self.spec = replace(
            self.spec, observation_size=math.prod(shape), binary_size=0, frame_shape=shape, is_bytes=True, events=()
        )

    def reset(self, key: jax.Array) -> tuple[jax.Array, EnvState]:
        """Generate a new world, and return its first frame and its state."""
        _, state = super().reset(key)
        return self._flat_frame(state), state

    def step(self, key: jax.Array, state: EnvState, action: jax.Array) -> Outcome:
        """Take one action, and observe the frame that it leads to."""
        outcome = super().step(key, state, action)
        return outcome._replace(observation=self._flat_frame(outcome.state))

    def describe(self, observations: np.ndarray) -> Sequence[Scene]:
        """Raise an error, since a frame can't be decoded into a scene."""
        raise BadInput("Frames can't be turned into text. Set labeller.inputs to image.", field="labeller.inputs")

    @functools.cached_property
    def _compiled_observation(self) -> Callable[[EnvState], jax.Array]:
        return jax.jit(self._flat_frame)

    def _flat_frame(self, state: EnvState) -> jax.Array:
        # The levels are looked up, since a compiled division by 255 can be off in its last bit.
        return jnp.asarray(LEVELS)[as_bytes(self.render(state)).ravel()]


@functools.cache
def _pixel_renderer(env_name: str, *, for_people: bool) -> Callable[[EnvState], jax.Array]:
    """Return Craftax's renderer, as its pixel games use it, from a state to (H, W, 3) floats between 0 and 255."""
    constants = game_constants(env_name)
    tile_pixels = constants.BLOCK_PIXEL_SIZE_IMG if for_people else constants.BLOCK_PIXEL_SIZE_AGENT
    # Craftax would prepare three sizes and pickle them inside its own package, which is slow, fails on a
    # read-only install, and races when jobs start together.
    textures = {tile_pixels: constants.load_all_textures_given_size(tile_pixels)}

    # Its renderer takes no textures as an argument, so they go into a copy of its module that nobody else sees.
    module_spec = importlib.util.find_spec(constants.__name__.replace(".constants", ".renderer"))
    assert module_spec is not None
    assert module_spec.loader is not None
    renderer = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(renderer)
    vars(renderer)["load_all_textures"] = lambda: textures
    return renderer.make_craftax_pixel_renderer(tile_pixels)
