"""Words for what is on the map, for a whole block of observations at once."""

from collections.abc import Sequence

import numpy as np

from ops.text.decoder import Decoded


def words(name: str) -> str:
    return name.replace("_", " ")


def full_map(decoded: Decoded) -> list[str]:
    """Every tile, without loss: the commonest block is named once, and all else is listed by place."""
    layout, rows = decoded.layout, np.arange(len(decoded))
    places = np.array([f" ({row},{col})" for row, col in layout.places], object)
    unlit = ~decoded.blocks.any(axis=1, keepdims=True)
    ground, ground_names = np.concatenate([decoded.blocks, unlit], axis=1), (*layout.blocks, "unlit")
    commonest = ground.sum(axis=2).argmax(axis=1)
    ground[rows, commonest] = False

    blocks = _listings(ground, ground_names, places)
    creatures = _listings(decoded.creatures, layout.creatures, places)
    items = _listings(decoded.items, layout.items, places)
    return [
        f"Creatures: {creatures[row] or 'none'}.\n"
        + (f"Items: {items[row] or 'none'}.\n" if layout.items else "")
        + f"Blocks: {blocks[row]}{', all else' if blocks[row] else 'all'} {words(ground_names[commonest[row]])}."
        for row in rows
    ]


def nearest_things(decoded: Decoded) -> list[str]:
    """The nearest of each kind of creature, item and block, leaving out the commonest block."""
    layout = decoded.layout
    by_distance = np.argsort([abs(row) + abs(col) for row, col in layout.places], kind="stable")
    places = np.array([_directions(*layout.places[tile]) for tile in by_distance], object)
    blocks = decoded.blocks.copy()
    blocks[np.arange(len(decoded)), blocks.sum(axis=2).argmax(axis=1)] = False
    things = np.concatenate([decoded.creatures, decoded.items, blocks], axis=1)[:, :, by_distance]
    nearest = things & (np.arange(layout.tiles) == things.argmax(axis=2)[..., None])
    listings = _listings(nearest, (*layout.creatures, *layout.items, *layout.blocks), places)
    return [f"Nearest: {listing or 'nothing'}." for listing in listings]


def _directions(row: int, col: int) -> str:
    vertical = f" {abs(row)} {'up' if row < 0 else 'down'}" if row else ""
    horizontal = f" {abs(col)} {'left' if col < 0 else 'right'}" if col else ""
    return vertical + horizontal or " here"


def _listings(present: np.ndarray, names: Sequence[str], places: np.ndarray) -> list[str]:
    """For each row of a (N, kinds, tiles) mask, text like `tree (0,1) (2,3), cow (1,1)`."""
    rows, kinds, tiles = np.nonzero(present)
    starts_kind = np.diff(rows * len(names) + kinds, prepend=-1) != 0
    pieces = places[tiles]
    headings = np.array([f", {words(name)}" for name in names], object)
    pieces[starts_kind] = headings[kinds[starts_kind]] + pieces[starts_kind]
    flat, bounds = pieces.tolist(), np.searchsorted(rows, np.arange(len(present) + 1)).tolist()
    return ["".join(flat[bounds[row] : bounds[row + 1]]).removeprefix(", ") for row in range(len(present))]
