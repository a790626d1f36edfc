"""Craftax's own pixel renderer, as its Pixels environments use it."""

import functools
import importlib
from collections.abc import Callable
from unittest import mock

import jax

from ops.envs.craftax.layout import game_constants
from ops.envs.environment import State


@functools.cache
def pixel_renderer(env_name: str, *, for_people: bool = False) -> Callable[[State], jax.Array]:
    """From a game state to (H, W, 3) floats between 0 and 255."""
    constants = game_constants(env_name)
    renderer = importlib.import_module(constants.__name__.replace(".constants", ".renderer"))
    size = constants.BLOCK_PIXEL_SIZE_IMG if for_people else constants.BLOCK_PIXEL_SIZE_AGENT
    # Craftax would prepare three sizes and pickle them inside its own package, which is slow, fails on a
    # read-only install, and races when jobs start together.
    textures = {size: constants.load_all_textures_given_size(size)}
    with mock.patch.object(renderer, "load_all_textures", return_value=textures):
        return renderer.make_craftax_pixel_renderer(size)
