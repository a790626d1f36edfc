"""A sketch draws a symbolic Craftax observation with the game's textures, for episodes that can't be replayed.

The dataset viewer uses it for imported episodes, which lack the random key that a replay needs. A `Layout` says what
each column of an observation means.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ops.envs.craftax.constants import game_constants
from ops.envs.craftax.decoder import Decoded, decode
from ops.envs.craftax.layout import DIRECTIONS, Layout, layout_of

_TILE = 16  # pixels along a tile's side
_ASLEEP = -1  # the player's last sprite
# The full game's observations have these groups of creatures. Mobs' and the player's projectiles look the same.
_CREATURE_GROUPS = ("melee_mob", "passive_mob", "ranged_mob", "projectile", "projectile")


class _Sprites(NamedTuple):
    """Each sprite is (_TILE, _TILE, 4), with colours up to 255 and an opacity up to 1."""

    blocks: list[np.ndarray]
    items: list[np.ndarray]
    creatures: list[np.ndarray]
    player: list[np.ndarray]  # by direction, then asleep


def sketch(observations: np.ndarray, environment: str) -> np.ndarray:
    """Draw (N, size) symbolic observations as (N, H, W, 3) uint8 frames.

    Unlit tiles are black. There is no night, and no inventory bar.
    """
    layout = layout_of(environment)
    sprites = _load_sprites(environment)
    decoded = decode(observations, layout)
    count = len(decoded)

    tiles = np.zeros((count, layout.tiles, _TILE, _TILE, 3), np.float32)
    _paint(tiles, sprites.blocks, decoded.blocks.as_masks(count, len(layout.blocks), layout.tiles))
    _paint(tiles, sprites.items, decoded.items.as_masks(count, len(layout.items), layout.tiles))
    _paint(tiles, sprites.creatures, decoded.creatures.as_masks(count, len(layout.creatures), layout.tiles))
    _paint(tiles, sprites.player, _player_masks(decoded, len(sprites.player), layout.tiles))

    grid = tiles.reshape(-1, layout.rows, layout.cols, _TILE, _TILE, 3).swapaxes(2, 3)
    return grid.reshape(-1, layout.rows * _TILE, layout.cols * _TILE, 3).round().astype(np.uint8)


def _paint(tiles: np.ndarray, sprites: list[np.ndarray], masks: np.ndarray) -> None:
    """Blend each sprite, in place, over the tiles that `masks` marks for it. The masks are (N, sprites, tiles)."""
    for kind, sprite in enumerate(sprites):
        is_here = masks[:, kind]
        colours = sprite[..., :3]
        opacity = sprite[..., 3:]
        tiles[is_here] += opacity * (colours - tiles[is_here])


def _player_masks(decoded: Decoded, sprite_count: int, tile_count: int) -> np.ndarray:
    """Return (N, sprites, tiles) masks that put the player on the middle tile, asleep or facing its direction."""
    masks = np.zeros((len(decoded), sprite_count, tile_count), bool)
    for row in range(len(decoded)):
        status = decoded.status(row)
        sprite = _ASLEEP if status["is_sleeping"] else DIRECTIONS.index(status["direction"] or "down")
        masks[row, sprite, tile_count // 2] = True
    return masks


@functools.cache
def _load_sprites(environment: str) -> _Sprites:
    layout = layout_of(environment)
    textures = game_constants(environment).load_all_textures_given_size(_TILE)

    blocks = _with_opacity(textures["block_textures"], np.ones(textures["block_textures"].shape))
    player = _with_opacity(
        _middle_tile(textures["full_map_player_textures"], layout),
        _middle_tile(textures["full_map_player_textures_alpha"], layout),
    )

    if not layout.items:  # Craftax-Classic, which has a texture for each creature by name
        creatures = [
            _with_opacity(textures[f"{name}_texture"], textures[f"{name}_texture_alpha"]) for name in layout.creatures
        ]
        return _Sprites(list(blocks), [], creatures, list(player))

    item_textures = _middle_tile(textures["full_map_item_textures"], layout)
    items = _with_opacity(item_textures[..., :3], item_textures[..., 3:] > 0)
    return _Sprites(list(blocks), list(items), _full_game_creatures(textures, layout), list(player))


def _full_game_creatures(textures: Mapping[str, Any], layout: Layout) -> list[np.ndarray]:
    """Return a sprite for each of the layout's creatures. Groups are equally long, so some end with blank sprites."""
    group_size = len(layout.creatures) // len(_CREATURE_GROUPS)
    sprites = np.zeros((len(_CREATURE_GROUPS), group_size, _TILE, _TILE, 4), np.float32)
    for number, group in enumerate(_CREATURE_GROUPS):
        group_sprites = _with_opacity(textures[f"{group}_textures"], textures[f"{group}_texture_alphas"])
        sprites[number, : len(group_sprites)] = group_sprites
    return list(np.concatenate(sprites))


def _with_opacity(colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Append the first channel of `alpha` to (..., 3) colours."""
    return np.concatenate([np.asarray(colours), np.asarray(alpha)[..., :1]], axis=-1).astype(np.float32)


def _middle_tile(full_maps: np.ndarray, layout: Layout) -> np.ndarray:
    """Cut the middle tile out of each texture that is as large as the whole view."""
    top = layout.rows // 2 * _TILE
    left = layout.cols // 2 * _TILE
    return np.asarray(full_maps)[:, top : top + _TILE, left : left + _TILE]
