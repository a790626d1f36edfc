"""Decoding a block of symbolic observations at once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ops.envs.craftax.layout import Layout
from resources.errors import BadInput

ROWS_AT_ONCE = 64  # few enough to stay in the processor's cache
_TYPES: dict[str, type] = {"whole": int, "real": float, "flag": bool}


class Found(NamedTuple):
    """One entry for each thing on the map, in order of observation and tile."""

    rows: np.ndarray
    tiles: np.ndarray
    kinds: np.ndarray

    def where(self, chosen: np.ndarray) -> "Found":
        positions = np.flatnonzero(chosen)
        return Found(*(column[positions] for column in self))

    def as_masks(self, rows: int, kinds: int, tiles: int) -> np.ndarray:
        masks = np.zeros((rows, kinds, tiles), bool)
        masks[self.rows, self.kinds, self.tiles] = True
        return masks


@dataclass(frozen=True)
class Decoded:
    layout: Layout
    ground: np.ndarray  # (N, tiles): the block, or `len(layout.blocks)` if unlit, which is not the block `darkness`
    items: Found  # never the item `none`
    creatures: Found
    values: np.ndarray  # (N, values) float64, in the game's own units

    @cached_property
    def blocks(self) -> Found:
        """Those of the lit tiles."""
        return self.ground_where(self.ground < len(self.layout.blocks))

    def ground_where(self, chosen: np.ndarray) -> Found:
        positions = np.flatnonzero(chosen).astype(np.int32)
        return Found(*np.divmod(positions, np.int32(self.layout.tiles)), self.ground.ravel()[positions])

    def __len__(self) -> int:
        return len(self.values)

    def inventory(self, row: int) -> dict[str, int]:
        return self._group(row, "inventory")

    def status(self, row: int) -> dict[str, Any]:
        facing = next((name for name, is_set in self._group(row, "direction").items() if is_set), None)
        return self._group(row, "status") | {"direction": facing}

    def _group(self, row: int, group: str) -> dict[str, Any]:
        numbers, values = self.values[row].tolist(), self.layout.values
        return {values[n].name: _TYPES[values[n].kind](numbers[n]) for n in self.layout.columns_of[group]}


def decode(observations: np.ndarray, layout: Layout) -> Decoded:
    """(N, layout.size), in any float type."""
    ground = np.full((len(observations), layout.tiles), len(layout.blocks), np.int32)
    starts = range(0, max(len(observations), 1), ROWS_AT_ONCE)
    parts = [_read_map(observations[start : start + ROWS_AT_ONCE], start, layout, ground) for start in starts]
    things = Found(*map(np.concatenate, zip(*parts, strict=True)))
    is_item = things.kinds < len(layout.items)
    creatures = things._replace(kinds=things.kinds - len(layout.items)).where(~is_item)

    stored = observations[:, layout.map_size :].astype(np.float64)
    if (wild := ~(np.abs(stored) < 1e4).all(axis=1)).any():
        raise _not_craftax(int(wild.argmax()), "an inventory or status value is not finite or is far too large")
    scales, powers = np.array([(value.scale, value.power) for value in layout.values]).T
    numbers = (stored * scales) ** powers
    is_real = [value.kind == "real" for value in layout.values]
    # Square roots and float16 leave counts a little off.
    values = np.where(is_real, numbers.round(4), numbers.round())
    return Decoded(layout, ground, things.where(is_item), creatures, values)


def _read_map(observations: np.ndarray, first_row: int, layout: Layout, ground: np.ndarray) -> Found:
    """Fills in these rows of `ground`, and returns the items and creatures, numbered in that order."""
    is_set = observations[:, : layout.map_size] != 0
    if (is_odd := is_set != (observations[:, : layout.map_size] == 1)).any():
        raise _not_craftax(first_row + is_odd.any(axis=1).argmax(), "its map holds a value other than 0 and 1")
    bits = is_set.reshape(-1, layout.tile_size)
    if layout.has_light:
        bits[:, -1] = False
    if layout.items:
        bits[:, len(layout.blocks)] = False
    cells, kinds = np.divmod(np.flatnonzero(bits).astype(np.int32), np.int32(layout.tile_size))
    cells += first_row * layout.tiles
    is_block = kinds < len(layout.blocks)
    with_block = cells[is_block]
    if len(crowded := with_block[1:][with_block[1:] == with_block[:-1]]):
        raise _not_craftax(crowded[0] // layout.tiles, "a tile holds two blocks")
    ground.ravel()[with_block] = kinds[is_block]
    return Found(*np.divmod(cells[~is_block], np.int32(layout.tiles)), kinds[~is_block] - len(layout.blocks))


def _not_craftax(row: int, problem: str) -> BadInput:
    return BadInput(
        f"Observation {row} is not from Craftax: {problem}. "
        "Give observations as the environment returns them, without normalising."
    )
