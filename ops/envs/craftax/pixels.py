"""Craftax's own pixel renderer, as its Pixels environments use it."""

import functools
import importlib.util
from collections.abc import Callable

import jax

from ops.envs.craftax.layout import game_constants
from ops.envs.environment import State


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
