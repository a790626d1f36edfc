"""A symbolic observation can be edited by name, to see what a policy or a labeller makes of the change.

Edits look like `health=1`, `direction=left`, `zombie=left`, `water=2,-1` or `cow=none`.

A *labeller* is the language model that reads a description of the observation. A `Layout` says what each column means:
first some bits for each tile in view, and then the player's values, such as health.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from ops.envs.craftax.layout import AHEAD, DIRECTIONS, Layout, ValueColumn
from ops.settings import closest_match
from resources.errors import BadInput

_FLAGS = {"true": 1.0, "false": 0.0}
_LARGEST_COUNT = 99  # of anything in the game
_ROW_AND_COLUMN = re.compile(r"([+-]?[0-9]{1,3}) *, *([+-]?[0-9]{1,3})")


def edit_observation(observation: np.ndarray, edits: Sequence[str], layout: Layout) -> np.ndarray:
    """Return a float32 copy of one observation with `NAME=VALUE` edits made. Columns past the layout's are kept."""
    result = observation.astype(np.float32)
    for edit in edits:
        _apply_edit(result, edit, layout)
    return result


def _apply_edit(observation: np.ndarray, edit: str, layout: Layout) -> None:
    name, _, argument = edit.partition("=")
    name = name.strip().lower()
    argument = argument.strip().lower()

    tiles = observation[: layout.map_size].reshape(layout.tiles, layout.tile_size)
    columns = {value.name: column for column, value in enumerate(layout.values, start=layout.map_size)}
    numbers = {value.name: value for value in layout.values if value.name not in DIRECTIONS}
    things = (*layout.blocks, *layout.items, *layout.creatures)  # in the order of a tile's bits
    # A name such as `stone` is both a number and a thing, so the argument tells which is meant.
    is_placing_a_thing = name in things and (argument in AHEAD or "," in argument)

    if name == "direction":
        if argument not in DIRECTIONS:
            raise _bad_edit(edit, f"a direction is one of {', '.join(DIRECTIONS)}")
        for direction in DIRECTIONS:
            observation[columns[direction]] = direction == argument
    elif name in numbers and not is_placing_a_thing:
        observation[columns[name]] = _parse_value(edit, argument, numbers[name])
    elif name in layout.creatures and argument == "none":
        tiles[:, things.index(name)] = 0
    elif name in things:
        _put_on_tile(tiles[_parse_tile(edit, argument, layout)], things.index(name), layout)
    else:
        guess = closest_match(name, [*numbers, "direction", *things])
        raise _bad_edit(edit, f"the game has no {name}. Did you mean {guess}? Write NAME=VALUE")


def _parse_value(edit: str, argument: str, value: ValueColumn) -> float:
    """Read a number in the game's own units, and return it as an observation stores it."""
    try:
        number = _FLAGS[argument] if argument in _FLAGS else float(argument)
    except ValueError:
        number = math.nan  # which is in no range

    largest = 1 if value.kind == "flag" or value.name == "light_level" else _LARGEST_COUNT
    must_be_whole = value.kind != "real"
    if not 0 <= number <= largest or (must_be_whole and not number.is_integer()):
        kind = "whole number" if must_be_whole else "number"
        raise _bad_edit(edit, f"{value.name} takes a {kind} from 0 to {largest}")
    return number ** (1 / value.power) / value.scale


def _parse_tile(edit: str, argument: str, layout: Layout) -> int:
    """Read a direction or `ROW,COLUMN`, and return the number of that tile. The player's own tile is refused."""
    match = _ROW_AND_COLUMN.fullmatch(argument)
    place = (int(match[1]), int(match[2])) if match else AHEAD.get(argument)
    if place is None or place == (0, 0) or place not in layout.places:
        reach = f"{layout.rows // 2} rows and {layout.cols // 2} columns"
        raise _bad_edit(edit, f"a place is {', '.join(DIRECTIONS)}, or ROW,COLUMN from the player, within {reach}")
    return layout.places.index(place)


def _put_on_tile(tile: np.ndarray, bit: int, layout: Layout) -> None:
    """Set a tile's bit and clear the rest of its group, since a tile has at most one block, item and creature."""
    first_item = len(layout.blocks)
    first_creature = first_item + len(layout.items)

    if layout.has_light and not tile[-1]:  # the dark hides what is there, so the tile is lit, as a bare path
        tile[layout.blocks.index("path")] = 1
        tile[first_item] = 1  # the item `none`
        tile[-1] = 1

    if bit < first_item:
        tile[:first_item] = 0
    elif bit < first_creature:
        tile[first_item:first_creature] = 0
    else:
        tile[first_creature : first_creature + len(layout.creatures)] = 0
    tile[bit] = 1


def _bad_edit(edit: str, problem: str) -> BadInput:
    return BadInput(f"--edit {edit}: {problem}.", field="edit")
