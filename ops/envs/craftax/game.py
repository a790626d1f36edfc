"""Craftax and Craftax-Classic behind the `Environment` protocol."""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.craftax.layout import game_constants, layout_of, names_of
from ops.envs.craftax.scenes import Scene, describe
from ops.envs.environment import EnvSpec, Outcome, State, as_bytes
from ops.envs.settings import CLASSIC, FULL, GAMES
from resources.errors import BadInput
from resources.jax_runtime import import_craftax
from resources.store.observations import LEVELS

# Craftax's own pixel renderer, as its Pixels environments use it.


@functools.cache
def pixel_renderer(env_name: str, *, for_people: bool = False) -> Callable[[State], jax.Array]:
    """From a game state to (H, W, 3) floats between 0 and 255."""
    constants = game_constants(env_name)
    size = constants.BLOCK_PIXEL_SIZE_IMG if for_people else constants.BLOCK_PIXEL_SIZE_AGENT
    # Craftax would prepare three sizes and pickle them inside its own package, which is slow, fails on a
    # read-only install, and races when jobs start together.
    textures = {size: constants.load_all_textures_given_size(size)}
    # Its renderer takes no textures as an argument, so they go into a copy of its module that nobody else sees.
    spec = importlib.util.find_spec(constants.__name__.replace(".constants", ".renderer"))
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(renderer := importlib.util.module_from_spec(spec))
    vars(renderer)["load_all_textures"] = lambda: textures
    return renderer.make_craftax_pixel_renderer(size)


BEST_RETURNS = {FULL: 226.0, CLASSIC: 22.0}
FLOORS = ("dungeon", "gnomish_mines", "sewers", "vault", "troll_mines", "fire_realm", "ice_realm", "graveyard")


class CraftaxGame:
    def __init__(self, name: str) -> None:
        # The auto-resetting variant replaces an episode's last observation with the next one's first.
        self._game = import_craftax("craftax_env").make_craftax_env_from_name(name, auto_reset=False)
        self._name, self._params = name, self._game.default_params
        self._layout = layout_of(name)
        self.spec = EnvSpec(
            observation_size=self._layout.size,
            action_count=self._game.num_actions,
            binary_size=self._layout.map_size,
            achievements=names_of(game_constants(name).Achievement),
            best_return=BEST_RETURNS[name],
            has_score=name == CLASSIC,
            action_names=names_of(game_constants(name).Action),
            free_actions=("noop", "left", "right", "up", "down", "do"),
            floors=FLOORS if name == FULL else (),
        )

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]:
        return self._game.reset_env(key, self._params)

    def step(self, key: jax.Array, state: State, action: jax.Array) -> Outcome:
        observation, state, reward, done, _ = self._game.step_env(key, state, action, self._params)
        # `done` also covers the time limit. Would the game be over with the clock turned back?
        terminated = self._game.is_terminal(state.replace(timestep=0), self._params)
        return Outcome(observation, state, reward, terminated, done & ~terminated)

    def observe(self, state: State) -> jax.Array:
        return self._game.get_obs(state)

    def achieved(self, state: State) -> jax.Array:
        return state.achievements

    def render(self, state: State, *, for_people: bool = False) -> jax.Array:
        with jax.ensure_compile_time_eval():  # the textures are made with real arrays, even under jit
            draw = pixel_renderer(self._name, for_people=for_people)
        return draw(state)

    def picture(self, state: State) -> jax.Array:
        return self.render(state, for_people=True)

    def describe(self, observations: np.ndarray) -> Sequence[Scene]:
        return describe(observations, self._layout)


class PixelGame(CraftaxGame):
    """The same worlds, observed as frames from 0 to 1. They are rounded to 256 levels, so that a byte holds each."""

    def __init__(self, name: str) -> None:
        super().__init__(GAMES[name].symbolic)
        shape = GAMES[name].shape
        self.spec = replace(
            self.spec, observation_size=math.prod(shape), binary_size=0, frame_shape=shape, is_bytes=True
        )

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]:
        _, state = super().reset(key)
        return self._observe(state), state

    def step(self, key: jax.Array, state: State, action: jax.Array) -> Outcome:
        outcome = super().step(key, state, action)
        return outcome._replace(observation=self._observe(outcome.state))

    def describe(self, observations: np.ndarray) -> Sequence[Scene]:
        raise BadInput("Frames can't be turned into text. Set labeller.inputs to image.", field="labeller.inputs")

    def _observe(self, state: State) -> jax.Array:
        # Looked up, since a compiled division can be off in its last bit.
        return jnp.asarray(LEVELS)[as_bytes(self.render(state)).ravel()]
