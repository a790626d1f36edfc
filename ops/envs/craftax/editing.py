"""Editing a symbolic observation by name: `health=1`, `direction=left`, `zombie=left`, `water=2,-1` or `cow=none`."""

import math
import re
from collections.abc import Sequence

import numpy as np

from ops.envs.craftax.layout import AHEAD, DIRECTIONS, Layout, Value
from ops.settings import nearest
from resources.errors import BadInput

_FLAGS = {"true": 1.0, "false": 0.0}
_MOST = 99  # of any count in the game


def edited(observation: np.ndarray, edits: Sequence[str], layout: Layout) -> np.ndarray:
    """A copy. Columns past the layout's are left as they are."""
    result = observation.astype(np.float32)
    tiles = result[: layout.map_size].reshape(layout.tiles, layout.tile_size)
    values = {value.name: (layout.map_size + n, value) for n, value in enumerate(layout.values)}
    numbers = [name for name in values if name not in DIRECTIONS]
    things = (*layout.blocks, *layout.items, *layout.creatures)
    for edit in edits:
        name, _, word = (part.strip().lower() for part in edit.partition("="))
        if name == "direction":
            if word not in DIRECTIONS:
                raise _refuse(edit, f"a direction is one of {', '.join(DIRECTIONS)}")
            result[[values[way][0] for way in DIRECTIONS]] = [way == word for way in DIRECTIONS]
        elif name in numbers and not (name in things and (word in AHEAD or "," in word)):  # stone is both
            result[values[name][0]] = _stored(edit, word, values[name][1])
        elif name in layout.creatures and word == "none":
            tiles[:, things.index(name)] = 0
        elif name in things:
            _put(tiles[_tile(edit, word, layout)], things.index(name), layout)
        else:
            guess = nearest(name, [*numbers, "direction", *things])
            raise _refuse(edit, f"the game has no {name}. Did you mean {guess}? Write NAME=VALUE")
    return result


def _stored(edit: str, word: str, value: Value) -> float:
    try:
        number = _FLAGS[word] if word in _FLAGS else float(word)
    except ValueError:
        number = math.nan
    most = 1 if value.kind == "flag" or value.name == "light_level" else _MOST
    if not 0 <= number <= most or (value.kind != "real" and not number.is_integer()):
        raise _refuse(edit, f"{value.name} takes a {'' if value.kind == 'real' else 'whole '}number from 0 to {most}")
    return number ** (1 / value.power) / value.scale


def _tile(edit: str, word: str, layout: Layout) -> int:
    found = re.fullmatch(r"([+-]?[0-9]{1,3}) *, *([+-]?[0-9]{1,3})", word)
    place = (int(found[1]), int(found[2])) if found else AHEAD.get(word)
    if place is None or place == (0, 0) or place not in layout.places:
        reach = f"{layout.rows // 2} rows and {layout.cols // 2} columns"
        raise _refuse(edit, f"a place is {', '.join(DIRECTIONS)}, or ROW,COLUMN from the player, within {reach}")
    return layout.places.index(place)


def _put(tile: np.ndarray, bit: int, layout: Layout) -> None:
    """A tile has one block, one item and one creature at most."""
    ends = np.cumsum([0, len(layout.blocks), len(layout.items), len(layout.creatures)])
    group = np.searchsorted(ends, bit, side="right")
    if layout.has_light and not tile[-1]:  # the dark hides what is there, so it is lit, as a bare path
        tile[[layout.blocks.index("path"), ends[1], -1]] = 1
    tile[ends[group - 1] : ends[group]] = 0
    tile[bit] = 1


def _refuse(edit: str, problem: str) -> BadInput:
    return BadInput(f"--edit {edit}: {problem}.", field="edit")
