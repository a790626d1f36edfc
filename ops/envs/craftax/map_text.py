"""Words for what is on the map, for a whole block of observations at once."""

import functools
import itertools

import numpy as np

from ops.envs.craftax.decoder import Decoded, Found


def words(name: str) -> str:
    return name.replace("_", " ")


def full_map(decoded: Decoded) -> list[str]:
    """Every tile, without loss: the commonest block is named once, and all else is listed by place."""
    layout = decoded.layout
    places = tuple(f" ({row},{col})" for row, col in layout.places)
    ground_names = (*layout.blocks, "unlit")
    commonest = _ground_counts(decoded).argmax(axis=1)
    blocks = _listings(decoded.ground_where(decoded.ground != commonest[:, None]), len(decoded), ground_names, places)
    creatures = _listings(decoded.creatures, len(decoded), layout.creatures, places)
    items = _listings(decoded.items, len(decoded), layout.items, places)
    return [
        f"Creatures: {creatures[row] or 'none'}.\n"
        + (f"Items: {items[row] or 'none'}.\n" if layout.items else "")
        + f"Blocks: {blocks[row]}{', all else' if blocks[row] else 'all'} {words(ground_names[ground])}."
        for row, ground in enumerate(commonest.tolist())
    ]


def nearest_things(decoded: Decoded) -> list[str]:
    """The nearest of each kind of creature, item and block, leaving out the commonest block."""
    layout = decoded.layout
    by_distance = np.argsort([abs(row) + abs(col) for row, col in layout.places], kind="stable")
    places = tuple(_directions(*layout.places[tile]) for tile in by_distance)
    names = (*layout.creatures, *layout.items, *layout.blocks)
    commonest = _ground_counts(decoded)[:, :-1].argmax(axis=1)
    blocks = decoded.ground_where((decoded.ground != commonest[:, None]) & (decoded.ground < len(layout.blocks)))
    ranks = np.argsort(by_distance)
    nearest = np.full((len(decoded), len(names)), layout.tiles)
    firsts = (0, len(layout.creatures), len(layout.creatures) + len(layout.items))
    for found, first in zip((decoded.creatures, decoded.items, blocks), firsts, strict=True):
        np.minimum.at(nearest.ravel(), found.rows * len(names) + found.kinds + first, ranks[found.tiles])
    rows, kinds = np.nonzero(nearest < layout.tiles)
    listings = _listings(Found(rows, nearest[rows, kinds], kinds), len(decoded), names, places)
    return [f"Nearest: {listing or 'nothing'}." for listing in listings]


def _directions(row: int, col: int) -> str:
    vertical = f" {abs(row)} {'up' if row < 0 else 'down'}" if row else ""
    horizontal = f" {abs(col)} {'left' if col < 0 else 'right'}" if col else ""
    return vertical + horizontal or " here"


def _ground_counts(decoded: Decoded) -> np.ndarray:
    """(N, blocks + 1): how many tiles have each block, and how many are unlit."""
    kinds = len(decoded.layout.blocks) + 1
    bins = decoded.ground + kinds * np.arange(len(decoded))[:, None]
    return np.bincount(bins.ravel(), minlength=kinds * len(decoded)).reshape(-1, kinds)


def _listings(found: Found, count: int, names: tuple[str, ...], places: tuple[str, ...]) -> list[str]:
    """For each of `count` observations, text like `tree (0,1) (2,3), cow (1,1)`."""
    size = len(names) * len(places)
    entries = np.sort(found.rows.astype(np.int64) * size + found.kinds * len(places) + found.tiles)
    starts_kind = np.diff(entries // len(places), prepend=-1) != 0
    pieces = _pieces(names, places)[entries % size + size * starts_kind].tolist()
    bounds = np.searchsorted(entries, np.arange(count + 1) * size).tolist()
    return ["".join(pieces[start:stop])[2:] for start, stop in itertools.pairwise(bounds)]


@functools.cache
def _pieces(names: tuple[str, ...], places: tuple[str, ...]) -> np.ndarray:
    """For each kind and place, the place alone; and then all again, as the first of its kind."""
    return np.array([*places * len(names), *(f", {words(name)}{place}" for name in names for place in places)], object)
