"""A symbolic observation can be edited by name, to see what a policy or a labeller makes of the change.

Edits look like `health=1`, `direction=left`, `zombie=left`, `water=2,-1` or `cow=none`. They are parsed here for
`state_editing.py` too, which makes them in a real game.

A *labeller* is the language model that reads a description of the observation. A `Layout` says what each column means:
first some bits for each tile in view, and then the player's values, such as health.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ops.envs.craftax.layout import AHEAD, DIRECTIONS, Layout, ValueColumn
from ops.settings import closest_match
from resources.errors import BadInput

_COMMAND_LINE_FIELD = "edit"  # errors name it as `--edit`
_FLAGS = {"true": 1.0, "false": 0.0}
_LARGEST_COUNT = 99  # of anything in the game
_ROW_AND_COLUMN = re.compile(r"([+-]?[0-9]{1,3}) *, *([+-]?[0-9]{1,3})")


@dataclass(frozen=True)
class SetValue:
    """`SetValue` gives one of the player's values a number in the game's own units, as `health=1` does."""

    text: str  # as the user wrote it, here and in the other edits
    name: str
    number: float


@dataclass(frozen=True)
class Turn:
    """`Turn` makes the player face a direction, as `direction=left` does."""

    text: str
    direction: str


@dataclass(frozen=True)
class Put:
    """`Put` puts a block, an item or a creature on a tile in view, as `water=2,-1` does."""

    text: str
    name: str
    place: tuple[int, int]  # (row, col), counted from the player


@dataclass(frozen=True)
class Remove:
    """`Remove` takes away every creature of one kind that is in view, as `cow=none` does."""

    text: str
    name: str


Edit = SetValue | Turn | Put | Remove


def parse_edits(edits: Sequence[str], layout: Layout, field: str) -> list[Edit]:
    """Read `NAME=VALUE` edits. A bad one is blamed on `field`, which is a setting, or `edit` for the flag `--edit`."""
    return [_parse_edit(text, layout, field) for text in edits]


def bad_edit(text: str, problem: str, field: str) -> BadInput:
    """Return the error for an edit that can't be made."""
    source = "--edit" if field == _COMMAND_LINE_FIELD else f"{field} has"
    return BadInput(f"{source} {text}: {problem}.", field=field)


def edit_observation(observation: np.ndarray, edits: Sequence[str], layout: Layout) -> np.ndarray:
    """Return a float32 copy of one observation with `NAME=VALUE` edits made. Columns past the layout's are kept."""
    result = observation.astype(np.float32)
    for edit in parse_edits(edits, layout, _COMMAND_LINE_FIELD):
        _apply_edit(result, edit, layout)
    return result


def _parse_edit(text: str, layout: Layout, field: str) -> Edit:
    name, _, argument = text.partition("=")
    name = name.strip().lower()
    argument = argument.strip().lower()

    numbers = {value.name: value for value in layout.values if value.name not in DIRECTIONS}
    things = (*layout.blocks, *layout.items, *layout.creatures)
    # A name such as `stone` is both a number and a thing, so the argument tells which is meant.
    is_placing_a_thing = name in things and (argument in AHEAD or "," in argument)

    if name == "direction":
        if argument not in DIRECTIONS:
            raise bad_edit(text, f"a direction is one of {', '.join(DIRECTIONS)}", field)
        return Turn(text, argument)
    if name in numbers and not is_placing_a_thing:
        return SetValue(text, name, _parse_number(text, argument, numbers[name], field))
    if name in layout.creatures and argument == "none":
        return Remove(text, name)
    if name in things:
        return Put(text, name, _parse_place(text, argument, layout, field))

    guess = closest_match(name, [*numbers, "direction", *things])
    raise bad_edit(text, f"the game has no {name}. Did you mean {guess}? Write NAME=VALUE", field)


def _parse_number(text: str, argument: str, value: ValueColumn, field: str) -> float:
    """Read a number in the game's own units, and refuse one that an observation can't hold."""
    try:
        number = _FLAGS[argument] if argument in _FLAGS else float(argument)
    except ValueError:
        number = math.nan  # which is in no range

    largest = 1 if value.kind == "flag" or value.name == "light_level" else _LARGEST_COUNT
    must_be_whole = value.kind != "real"
    if not 0 <= number <= largest or (must_be_whole and not number.is_integer()):
        kind = "whole number" if must_be_whole else "number"
        raise bad_edit(text, f"{value.name} takes a {kind} from 0 to {largest}", field)
    return number


def _parse_place(text: str, argument: str, layout: Layout, field: str) -> tuple[int, int]:
    """Read a direction or `ROW,COLUMN` as a place in view. The player's own tile is refused."""
    match = _ROW_AND_COLUMN.fullmatch(argument)
    place = (int(match[1]), int(match[2])) if match else AHEAD.get(argument)
    if place is None or place == (0, 0) or place not in layout.places:
        reach = f"{layout.rows // 2} rows and {layout.cols // 2} columns"
        problem = f"a place is {', '.join(DIRECTIONS)}, or ROW,COLUMN from the player, within {reach}"
        raise bad_edit(text, problem, field)
    return place


def _apply_edit(observation: np.ndarray, edit: Edit, layout: Layout) -> None:
    tiles = observation[: layout.map_size].reshape(layout.tiles, layout.tile_size)
    values = observation[layout.map_size :]
    columns = {value.name: column for column, value in enumerate(layout.values)}

    if isinstance(edit, Turn):
        for direction in DIRECTIONS:
            values[columns[direction]] = direction == edit.direction
    elif isinstance(edit, SetValue):
        value = layout.values[columns[edit.name]]
        values[columns[edit.name]] = edit.number ** (1 / value.power) / value.scale
    elif isinstance(edit, Remove):
        tiles[:, layout.channels.index(edit.name)] = 0
    else:
        _put_on_tile(tiles[layout.places.index(edit.place)], layout.channels.index(edit.name), layout)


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
