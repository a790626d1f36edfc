"""A symbolic observation drawn with the game's textures, for episodes that can't be replayed."""

import functools
from typing import NamedTuple

import numpy as np

from ops.envs.craftax.decoder import decode
from ops.envs.craftax.layout import DIRECTIONS, game_constants, layout_of

TILE = 16


class _Sprites(NamedTuple):
    """Each is (TILE, TILE, 4), with colours to 255 and opacity to 1."""

    blocks: list[np.ndarray]
    items: list[np.ndarray]
    creatures: list[np.ndarray]
    player: list[np.ndarray]  # by direction, then asleep


def sketch(observations: np.ndarray, environment: str) -> np.ndarray:
    """(N, H, W, 3) uint8. Unlit tiles are black. There is no night, and no inventory bar."""
    layout, sprites = layout_of(environment), _sprites(environment)
    decoded = decode(observations, layout)
    tiles = np.zeros((len(decoded), layout.tiles, TILE, TILE, 3), np.float32)
    player = np.zeros((len(decoded), len(sprites.player), layout.tiles), bool)
    for row, status in enumerate(map(decoded.status, range(len(decoded)))):
        facing = DIRECTIONS.index(status["direction"] or "down")
        player[row, -1 if status["is_sleeping"] else facing, layout.tiles // 2] = True
    things = ((decoded.blocks, layout.blocks), (decoded.items, layout.items), (decoded.creatures, layout.creatures))
    layers = [found.as_masks(len(decoded), len(names), layout.tiles) for found, names in things]
    for masks, kinds in zip((*layers, player), sprites, strict=True):
        for kind, sprite in enumerate(kinds):
            tiles[masks[:, kind]] += sprite[..., 3:] * (sprite[..., :3] - tiles[masks[:, kind]])
    grid = tiles.reshape(-1, layout.rows, layout.cols, TILE, TILE, 3).swapaxes(2, 3)
    return grid.reshape(-1, layout.rows * TILE, layout.cols * TILE, 3).round().astype(np.uint8)


@functools.cache
def _sprites(environment: str) -> _Sprites:
    layout = layout_of(environment)
    textures = game_constants(environment).load_all_textures_given_size(TILE)

    def with_alpha(colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        return np.concatenate([np.asarray(colours), np.asarray(alpha)[..., :1]], axis=-1).astype(np.float32)

    def tile(maps: np.ndarray) -> np.ndarray:
        top, left = layout.rows // 2 * TILE, layout.cols // 2 * TILE
        return np.asarray(maps)[:, top : top + TILE, left : left + TILE]

    blocks = with_alpha(textures["block_textures"], np.ones(textures["block_textures"].shape))
    player = with_alpha(tile(textures["full_map_player_textures"]), tile(textures["full_map_player_textures_alpha"]))
    if not layout.items:
        pairs = [(textures[f"{name}_texture"], textures[f"{name}_texture_alpha"]) for name in layout.creatures]
        return _Sprites(list(blocks), [], [with_alpha(*pair) for pair in pairs], list(player))
    creatures = np.zeros((5, len(layout.creatures) // 5, TILE, TILE, 4), np.float32)
    for slots, group in zip(
        creatures, ("melee_mob", "passive_mob", "ranged_mob", "projectile", "projectile"), strict=True
    ):
        drawn = with_alpha(textures[f"{group}_textures"], textures[f"{group}_texture_alphas"])
        slots[: len(drawn)] = drawn
    items = tile(textures["full_map_item_textures"])
    return _Sprites(
        list(blocks),
        list(with_alpha(items[..., :3], items[..., 3:] > 0)),
        list(np.concatenate(creatures)),
        list(player),
    )
