"""`decode` reads many symbolic Craftax observations at once, into what is on each map and the player's values.

A symbolic observation is a flat row: some bits for each tile in view, and then the player's *values*, such as health
and the inventory. A `Layout` says what each column means.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ops.envs.craftax.layout import Layout
from resources.errors import BadInput

_ROWS_AT_ONCE = 64  # few enough to stay in the processor's cache
_LARGEST_STORED_VALUE = 1e4  # far above any that the game gives
_PYTHON_TYPES: dict[str, type] = {"whole": int, "real": float, "flag": bool}  # by `Value.kind`


class MapThings(NamedTuple):
    """`MapThings` lists what is on many maps, as three arrays with an entry for each thing, by row and then tile."""

    rows: np.ndarray  # which observation it is in
    tiles: np.ndarray  # where it is, as a position in `Layout.places`
    kinds: np.ndarray  # what it is, as a position in the layout's `blocks`, `items` or `creatures`

    def where(self, mask: np.ndarray) -> "MapThings":
        """Return the things that `mask` selects."""
        positions = np.flatnonzero(mask)
        return MapThings(self.rows[positions], self.tiles[positions], self.kinds[positions])

    def as_masks(self, rows: int, kinds: int, tiles: int) -> np.ndarray:
        """Return a (rows, kinds, tiles) array of flags, set wherever there is a thing."""
        masks = np.zeros((rows, kinds, tiles), bool)
        masks[self.rows, self.kinds, self.tiles] = True
        return masks


@dataclass(frozen=True)
class Decoded:
    """`Decoded` holds the maps and the player's values of N observations."""

    layout: Layout
    ground: np.ndarray  # (N, tiles): the block, or `len(layout.blocks)` if unlit, which is not the block `darkness`
    items: MapThings  # never the item `none`
    creatures: MapThings
    values: np.ndarray  # (N, values) float64, in the game's own units

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def blocks(self) -> MapThings:
        """The blocks are the ground of every tile that is lit."""
        return self.ground_where(self.ground < len(self.layout.blocks))

    def ground_where(self, mask: np.ndarray) -> MapThings:
        """Return the ground of the tiles that an (N, tiles) mask selects."""
        positions = np.flatnonzero(mask).astype(np.int32)
        rows, tiles = np.divmod(positions, np.int32(self.layout.tiles))
        return MapThings(rows, tiles, self.ground.ravel()[positions])

    def inventory(self, row: int) -> dict[str, int]:
        """Return the amount of each thing that the player can hold, in one observation."""
        return self._values_in_group(row, "inventory")

    def status(self, row: int) -> dict[str, Any]:
        """Return the player's health, food and so on in one observation, and the `direction` that it faces, if any."""
        direction_flags = self._values_in_group(row, "direction")
        status = self._values_in_group(row, "status")
        status["direction"] = next((name for name, is_set in direction_flags.items() if is_set), None)
        return status

    def _values_in_group(self, row: int, group: str) -> dict[str, Any]:
        numbers = self.values[row].tolist()
        by_name = {}
        for column in self.layout.columns_of[group]:
            value = self.layout.values[column]
            by_name[value.name] = _PYTHON_TYPES[value.kind](numbers[column])
        return by_name


def decode(observations: np.ndarray, layout: Layout) -> Decoded:
    """Decode (N, layout.size) observations of any float type, and refuse any that can't be Craftax's."""
    unlit = len(layout.blocks)
    ground = np.full((len(observations), layout.tiles), unlit, np.int32)
    parts = []
    for start in range(0, max(len(observations), 1), _ROWS_AT_ONCE):  # at least once, so that there is a part to join
        parts.append(_read_maps(observations[start : start + _ROWS_AT_ONCE], start, layout, ground))
    things = MapThings(
        rows=np.concatenate([part.rows for part in parts]),
        tiles=np.concatenate([part.tiles for part in parts]),
        kinds=np.concatenate([part.kinds for part in parts]),
    )

    is_item = things.kinds < len(layout.items)
    items = things.where(is_item)
    creatures = things._replace(kinds=things.kinds - len(layout.items)).where(~is_item)
    return Decoded(layout, ground, items, creatures, _read_values(observations, layout))


def _read_maps(observations: np.ndarray, first_row: int, layout: Layout, ground: np.ndarray) -> MapThings:
    """Fill in the blocks of these observations in `ground`, from `first_row` on, and return their other things.

    In the result, items and creatures share one numbering of kinds, with the items first.
    """
    maps = observations[:, : layout.map_size]
    is_set = maps != 0
    is_not_a_bit = is_set != (maps == 1)
    if is_not_a_bit.any():
        raise _not_craftax(first_row + is_not_a_bit.any(axis=1).argmax(), "its map holds a value other than 0 and 1")

    bits = is_set.reshape(-1, layout.tile_size)
    if layout.has_light:
        bits[:, -1] = False  # a lit tile is known by its block
    if layout.items:
        bits[:, len(layout.blocks)] = False  # the item `none`

    # A cell is a tile of one observation, numbered across all of them.
    cells, kinds = np.divmod(np.flatnonzero(bits).astype(np.int32), np.int32(layout.tile_size))
    cells += first_row * layout.tiles
    is_block = kinds < len(layout.blocks)

    block_cells = cells[is_block]
    repeated_cells = block_cells[1:][block_cells[1:] == block_cells[:-1]]
    if len(repeated_cells):
        raise _not_craftax(repeated_cells[0] // layout.tiles, "a tile holds two blocks")
    ground.ravel()[block_cells] = kinds[is_block]

    rows, tiles = np.divmod(cells[~is_block], np.int32(layout.tiles))
    return MapThings(rows, tiles, kinds[~is_block] - len(layout.blocks))


def _read_values(observations: np.ndarray, layout: Layout) -> np.ndarray:
    """Return the columns after the map in the game's own units, as (N, values) float64."""
    stored = observations[:, layout.map_size :].astype(np.float64)
    is_plausible = (np.abs(stored) < _LARGEST_STORED_VALUE).all(axis=1)
    if not is_plausible.all():
        raise _not_craftax(int(is_plausible.argmin()), "an inventory or status value is not finite or is far too large")

    scales, powers = np.array([(value.scale, value.power) for value in layout.values]).T
    numbers = (stored * scales) ** powers

    # Square roots and float16 leave counts a little off.
    is_real = [value.kind == "real" for value in layout.values]
    return np.where(is_real, numbers.round(4), numbers.round())


def _not_craftax(row: int, problem: str) -> BadInput:
    return BadInput(
        f"Observation {row} is not from Craftax: {problem}. "
        "Give observations as the environment returns them, without normalising."
    )
