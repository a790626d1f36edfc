"""Decoding a block of symbolic observations at once."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ops.text.layout import DIRECTIONS, Layout
from resources.errors import BadInput


@dataclass(frozen=True)
class Decoded:
    """Masks are (N, kinds, tiles). An unlit tile has no block, which differs from the block `darkness`."""

    layout: Layout
    blocks: np.ndarray
    items: np.ndarray  # never the item `none`
    creatures: np.ndarray
    values: np.ndarray  # (N, values) float64, in the game's own units

    def __len__(self) -> int:
        return len(self.values)

    def inventory(self, row: int) -> dict[str, int]:
        pairs = zip(self.layout.values, self.values[row].tolist(), strict=True)
        return {value.name: int(number) for value, number in pairs if value.group == "inventory"}

    def status(self, row: int) -> dict[str, Any]:
        types = {"whole": int, "real": float, "flag": bool}
        pairs = list(zip(self.layout.values, self.values[row].tolist(), strict=True))
        status: dict[str, Any] = {v.name: types[v.kind](number) for v, number in pairs if v.group == "status"}
        facing = [value.name for value, number in pairs if value.name in DIRECTIONS and number]
        return status | {"direction": facing[0] if facing else None}


def decode(observations: np.ndarray, layout: Layout) -> Decoded:
    """(N, layout.size), in any float type."""
    tiles = observations[:, : layout.map_size].reshape(-1, layout.tiles, layout.tile_size)
    bits = tiles == 1
    if np.count_nonzero(bits) != np.count_nonzero(tiles):
        raise _not_craftax((~bits & (tiles != 0)).any(axis=(1, 2)), "its map holds a value other than 0 and 1")
    ends = np.cumsum([len(layout.blocks), len(layout.items), len(layout.creatures)])
    blocks, items, creatures, _ = np.split(np.ascontiguousarray(bits.transpose(0, 2, 1)), ends, axis=1)
    if (crowded := (blocks.sum(axis=1) > 1).any(axis=1)).any():
        raise _not_craftax(crowded, "a tile holds two blocks")
    items[:, :1] = False

    stored = observations[:, layout.map_size :].astype(np.float64)
    if (wild := ~(np.abs(stored) < 1e4).all(axis=1)).any():
        raise _not_craftax(wild, "an inventory or status value is not finite or is far too large")
    scales, powers = np.array([(value.scale, value.power) for value in layout.values]).T
    numbers = (stored * scales) ** powers
    is_real = [value.kind == "real" for value in layout.values]
    # Square roots and float16 leave counts a little off.
    return Decoded(layout, blocks, items, creatures, np.where(is_real, numbers.round(4), numbers.round()))


def _not_craftax(is_bad: np.ndarray | np.bool, problem: str) -> BadInput:
    return BadInput(
        f"Observation {is_bad.argmax()} is not from Craftax: {problem}. "
        "Give observations as the environment returns them, without normalising."
    )
