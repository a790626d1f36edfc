"""Craftax's encoder turns a symbolic observation into features that a small network learns from far sooner.

The raw map says the same thing in many ways: a tree two steps ahead sets another column for each way that the player
may face. So the features are *turned*, as if the player always faced up, and the four moves are renumbered to match.
The map itself is left out. In its place come the tiles nearby, and for each kind of tile, how close the nearest is and
which move leads there.

Everything is computed from one observation alone, with `xp`, which is NumPy or `jax.numpy`. A *channel* is one of a
tile's bits, such as `tree` or `zombie`. Checkpoints hold weights for these very columns, so none may change or move.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ops.envs.craftax.layout import AHEAD, DIRECTIONS, PROJECTILES, Layout, is_hostile

Array = Any  # NumPy's or JAX's

_FIRST_MOVE = 1  # the game's actions from this one on are the moves, in the order of `DIRECTIONS`
_AHEAD_MOVE = DIRECTIONS.index("up")  # once the moves are turned

_COUNT_THRESHOLDS = np.array([1, 2, 4, 7], np.float32)
_WINDOW_RADIUS = 2
_FACED_TILE_WEIGHT = 2

# A path's closeness starts at 1, and each tile that it crosses multiplies it. Any other block ends the path.
_WALKED_BLOCKS = ("grass", "path", "sand", "fire_grass", "ice_grass", "gravel")
_WALKING_FACTOR = 0.8
_DUG_BLOCKS = ("stone", "tree", "coal")
_DIGGING_FACTOR = 0.5
_MOST_TILES_CROSSED = 8
_TIE = 0.999  # equal paths differ by rounding, and unequal ones by over 2%

_UNINFORMATIVE_CHANNELS = ("invalid", "wood", "darkness", "none", "lit")


@dataclass(frozen=True)
class CraftaxFeatures:
    """`CraftaxFeatures` encodes (N, size) observations of one symbolic game."""

    layout: Layout
    action_count: int

    def __call__(self, observations: Array, xp: Any) -> Array:
        """Return the (N, features) that take the observations' place."""
        layout = self.layout
        count = len(observations)
        tiles = observations[:, : layout.map_size].reshape(count, layout.tiles, layout.tile_size)
        values = observations[:, layout.map_size :]
        channels = tiles[:, :, self._informative_channels]
        facing = self._facing(observations)
        game_moves = xp.asarray(_game_moves())[facing]  # (N, 4): the game's number for each turned move

        def turned(by_move: Array) -> Array:
            return xp.take_along_axis(by_move, game_moves[:, :, None], axis=1)

        neighbours = turned(channels[:, self._tiles_at(list(AHEAD.values()))])
        closeness = turned(self._closeness(tiles, channels, xp))
        best_closeness = closeness.max(axis=1, keepdims=True)
        is_best_move = (closeness > 0) & (closeness >= _TIE * best_closeness)

        parts = [
            values,
            self._count_flags(values, xp),
            channels[:, self._player_tile],
            _FACED_TILE_WEIGHT * neighbours[:, _AHEAD_MOVE],
            neighbours,
            channels[:, self._tiles_at(_square(radius=1))].max(axis=1),  # a table or furnace works from any of these
            self._window(tiles, facing, xp),
            is_best_move,
            best_closeness,
            best_closeness > 0,
        ]
        flat_parts = [part.reshape(count, math.prod(part.shape[1:])).astype(np.float32) for part in parts]
        return xp.concatenate(flat_parts, axis=1)

    def action_numbers(self, observations: Array, xp: Any) -> Array:
        """Return, as (N, actions), the network's number for each of the game's actions. Only the moves' differ."""
        numbers_by_facing = np.tile(np.arange(self.action_count, dtype=np.int32), (len(DIRECTIONS), 1))
        moves = slice(_FIRST_MOVE, _FIRST_MOVE + len(DIRECTIONS))
        numbers_by_facing[:, moves] = _FIRST_MOVE + _game_moves().argsort(axis=1)
        return xp.asarray(numbers_by_facing)[self._facing(observations)]

    def _facing(self, observations: Array) -> Array:
        """Return the (N,) positions in `DIRECTIONS` of the way that the player faces."""
        columns = self.layout.map_size + np.array(self.layout.columns_of["direction"])
        return observations[:, columns].argmax(axis=1)

    def _count_flags(self, values: Array, xp: Any) -> Array:
        """Return (N, counts, thresholds) flags, for whether each item or need is at least each threshold."""
        columns = {number: value for number, value in enumerate(self.layout.values) if value.scale > 1}
        scales = np.array([value.scale for value in columns.values()], np.float32)
        is_squared = np.array([value.power == 2 for value in columns.values()])

        scaled = values[:, np.array(list(columns))] * scales
        counts = xp.where(is_squared, scaled * scaled, scaled)
        # The allowance is for rounding. It is not a half, which health can be, so that NumPy and JAX always agree.
        return counts[:, :, None] > _COUNT_THRESHOLDS - 0.45

    def _window(self, tiles: Array, facing: Array, xp: Any) -> Array:
        """Return (N, tiles, 4) for the turned square around the player: is it open, a monster, a shot or an animal."""
        square = _square(_WINDOW_RADIUS)
        near_tiles = tiles[:, self._tiles_at(square)]
        kinds_by_tile = near_tiles.reshape(-1, self.layout.tile_size) @ self._kinds
        kinds = kinds_by_tile.reshape(len(tiles), len(square), 4)

        order_by_facing = [[square.index(_in_the_game(place, way)) for place in square] for way in DIRECTIONS]
        order = xp.asarray(order_by_facing)[facing]
        return xp.take_along_axis(kinds, order[:, :, None], axis=1)

    def _closeness(self, tiles: Array, channels: Array, xp: Any) -> Array:
        """Return (N, moves, channels): how close each channel's nearest tile is, by paths that start with each move.

        The tile that the move leads to has closeness 1, and one that no path reaches has 0.
        """
        layout = self.layout
        count = len(tiles)
        factors = tiles.reshape(-1, layout.tile_size) @ self._crossing_factors
        # The batch comes last, so that each operation runs along it, and not along a row of the small map.
        factors = factors.reshape(count, layout.tiles).T
        is_players_tile = np.arange(layout.tiles) == self._player_tile
        factors = xp.where(is_players_tile[:, None], 0, factors)  # no path leads back through the player
        factors = factors.reshape(layout.rows, layout.cols, 1, count)

        first_tiles = np.eye(layout.tiles, dtype=np.float32)[:, self._tiles_at(list(AHEAD.values()))]
        shape = (layout.rows, layout.cols, len(AHEAD), count)
        closeness = xp.broadcast_to(first_tiles.reshape(*shape[:-1], 1), shape)
        for _ in range(_MOST_TILES_CROSSED):
            onward = xp.pad(closeness * factors, ((1, 1), (1, 1), (0, 0), (0, 0)))
            along_columns = xp.maximum(onward[:-2, 1:-1], onward[2:, 1:-1])
            along_rows = xp.maximum(onward[1:-1, :-2], onward[1:-1, 2:])
            closeness = xp.maximum(closeness, xp.maximum(along_columns, along_rows))

        closeness_by_tile = closeness.reshape(layout.tiles, len(AHEAD), count).transpose(0, 2, 1)  # (tiles, N, moves)
        channels_by_tile = channels.transpose(1, 0, 2)  # (tiles, N, channels)
        closeness_where_set = closeness_by_tile[:, :, :, None] * channels_by_tile[:, :, None, :]
        return closeness_where_set.max(axis=0)

    @property
    def _player_tile(self) -> int:
        return self.layout.places.index((0, 0))

    def _tiles_at(self, places: list[tuple[int, int]]) -> np.ndarray:
        return np.array([self.layout.places.index(place) for place in places])

    @functools.cached_property
    def _informative_channels(self) -> np.ndarray:
        """These are the positions in a tile of the channels that the game uses, less the player's own shots."""
        positions = []
        for position, name in enumerate(self.layout.channels):
            if name not in _UNINFORMATIVE_CHANNELS and not name.startswith("unused") and not name.endswith("_player"):
                positions.append(position)
        return np.array(positions)

    @functools.cached_property
    def _crossing_factors(self) -> np.ndarray:
        """A tile's bits times these (tile_size,) numbers give the factor by which crossing it lowers closeness."""
        is_walked = np.isin(self.layout.channels, _WALKED_BLOCKS)
        is_dug = np.isin(self.layout.channels, _DUG_BLOCKS)
        return np.select([is_walked, is_dug], [_WALKING_FACTOR, _DIGGING_FACTOR]).astype(np.float32)

    @functools.cached_property
    def _kinds(self) -> np.ndarray:
        """A tile's bits times this (tile_size, 4) matrix say whether it is open, or has a monster, shot or animal."""
        creatures = [name for name in self.layout.creatures if not name.endswith("_player")]
        monsters = [name for name in creatures if is_hostile(name) and name not in PROJECTILES]
        animals = [name for name in creatures if not is_hostile(name)]
        groups = (_WALKED_BLOCKS, monsters, PROJECTILES, animals)
        return np.column_stack([np.isin(self.layout.channels, group) for group in groups]).astype(np.float32)


def _square(radius: int) -> list[tuple[int, int]]:
    """List the places within so many rows and columns of the player."""
    offsets = range(-radius, radius + 1)
    return [(row, col) for row in offsets for col in offsets]


def _in_the_game(place: tuple[int, int], facing: str) -> tuple[int, int]:
    """Return where a place of the turned map, whose top is ahead, lies in the game's map."""
    row, col = place
    ahead_row, ahead_col = AHEAD[facing]
    right_row, right_col = ahead_col, -ahead_row
    return (-row * ahead_row + col * right_row, -row * ahead_col + col * right_col)


@functools.cache
def _game_moves() -> np.ndarray:
    """Return, as (facings, moves), which of the game's moves each turned one is."""
    steps = list(AHEAD.values())
    return np.array([[steps.index(_in_the_game(step, facing)) for step in steps] for facing in DIRECTIONS], np.int32)
