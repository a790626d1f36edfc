"""A `Scene` is one Craftax observation as text and as data, and is what a prompt template gets as `scene`.

A dataset has millions of scenes. So the text of a whole batch is made at once, with arrays, when the first of its
scenes asks.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

import numpy as np

from ops.envs.craftax.constants import enum_names, game_constants
from ops.envs.craftax.decoder import Decoded, MapThings, decode
from ops.envs.craftax.layout import ARMOUR, Layout, ValueColumn, layout_of

# Light has few levels, so that scenes which differ only in the time of day are mostly labelled once.
_LIGHT_LEVELS = ("night", "twilight", "day")
_LIGHT_THRESHOLDS = (1 / 3, 2 / 3)  # at which twilight and day begin

_TOOL_MATERIALS = {1: "wood", 2: "stone", 3: "iron", 4: "diamond"}
_ARMOUR_MATERIALS = {1: "iron", 2: "diamond"}
_EQUIPMENT_MATERIALS = {  # by the piece of equipment, and then by its level
    "pickaxe": _TOOL_MATERIALS,
    "sword": _TOOL_MATERIALS,
    "bow": {1: ""},
    **dict.fromkeys(ARMOUR, _ARMOUR_MATERIALS),
}
_ENCHANTMENTS = {1: "fire", 2: "ice"}

# Food, drink and energy fall all the time, so that is left out.
_STATUS_RISES = {"health": "regained health", "food": "ate food", "drink": "drank water", "floor": "went down a floor"}
_STATUS_FALLS = {"health": "lost health", "is_sleeping": "woke up rested", "floor": "went up a floor"}
_PAST_TENSES = {"place": "placed", "make": "made"}

_KIND_SEPARATOR = ", "  # in a listing such as `tree (0,1) (2,3), cow (1,1)`


class Thing(TypedDict):
    """A `Thing` is a block, an item or a creature, at its place on the map."""

    name: str
    row: int  # from the player, growing downward
    col: int  # growing to the right


class Scene:
    """A `Scene` is one observation of a decoded batch. Users' templates read its public attributes."""

    def __init__(self, texts: "_BatchTexts", row: int) -> None:
        self._texts = texts
        self._decoded = texts.decoded
        self._row = row

    def __str__(self) -> str:
        return self.text

    @property
    def text(self) -> str:
        """The text gives everything that the observation holds, with light in three levels."""
        return f"{self._texts.player[self._row]}\n{self._texts.full_map[self._row]}"

    @property
    def brief(self) -> str:
        """The brief text gives the player's values, and only the nearest of each kind of thing."""
        return f"{self._texts.player[self._row]}\n{self._texts.nearest[self._row]}"

    @property
    def blocks(self) -> list[Thing]:
        """Every lit tile has a block, such as grass or a tree."""
        return self._things(self._decoded.blocks, self._decoded.layout.blocks)

    @property
    def items(self) -> list[Thing]:
        """Items are the torches and ladders in view. Craftax-Classic has none."""
        return self._things(self._decoded.items, self._decoded.layout.items)

    @property
    def creatures(self) -> list[Thing]:
        """Creatures are the animals, monsters and projectiles in view."""
        return self._things(self._decoded.creatures, self._decoded.layout.creatures)

    @property
    def inventory(self) -> dict[str, int]:
        """The inventory gives the amount or the level of each thing that the player can hold, zeros included."""
        return self._decoded.inventory(self._row)

    @property
    def status(self) -> dict[str, Any]:
        """The status gives the player's health, food and so on, and the `direction` that it faces."""
        return self._decoded.status(self._row)

    def as_json(self) -> dict[str, Any]:
        """Return the scene's full text and all its data, as plain JSON."""
        return {key: getattr(self, key) for key in ("text", "blocks", "items", "creatures", "inventory", "status")}

    def _things(self, batch_things: MapThings, names: Sequence[str]) -> list[Thing]:
        """Pick this scene's things out of the batch's, which are in order of row."""
        this_row_and_next = np.array([self._row, self._row + 1], batch_things.rows.dtype)
        start, stop = np.searchsorted(batch_things.rows, this_row_and_next)
        tiles = batch_things.tiles[start:stop].tolist()
        kinds = batch_things.kinds[start:stop].tolist()

        places = self._decoded.layout.places
        return [
            Thing(name=names[kind], row=places[tile][0], col=places[tile][1])
            for tile, kind in zip(tiles, kinds, strict=True)
        ]


def describe(observations: np.ndarray, layout: Layout) -> list[Scene]:
    """Decode (N, layout.size) observations into a scene each."""
    texts = _BatchTexts(decode(observations, layout))
    return [Scene(texts, row) for row in range(len(observations))]


def with_spaces(name: str) -> str:
    """Write one of the game's names with spaces, so that `wood_sword` becomes `wood sword`."""
    return name.replace("_", " ")


@dataclass
class _BatchTexts:
    """`_BatchTexts` holds the three parts of scenes' texts. Each is made for the whole batch when it is first read."""

    decoded: Decoded

    @cached_property
    def player(self) -> list[str]:
        return _player_texts(self.decoded)

    @cached_property
    def full_map(self) -> list[str]:
        return _full_map_texts(self.decoded)

    @cached_property
    def nearest(self) -> list[str]:
        return _nearest_texts(self.decoded)


def _player_texts(decoded: Decoded) -> list[str]:
    """Write the player's status, inventory and equipment, for each observation."""
    light_column = [value.name for value in decoded.layout.values].index("light_level")
    values = decoded.values.copy()
    values[:, light_column] = np.digitize(values[:, light_column], _LIGHT_THRESHOLDS)  # all that the text tells of it

    columns = decoded.layout.columns_of
    status_values = values[:, columns["status"] + columns["direction"]]
    inventory_values = values[:, columns["inventory"]]
    statuses = _write_once_per_distinct_row(status_values, lambda row: status_line(decoded.status(row)))
    belongings = _write_once_per_distinct_row(inventory_values, lambda row: inventory_text(decoded.inventory(row)))
    return [f"{status}\n{carried}" for status, carried in zip(statuses, belongings, strict=True)]


def _write_once_per_distinct_row(values: np.ndarray, write_row: Callable[[int], str]) -> list[str]:
    """Return a text for each row of (N, columns) values, calling `write_row` for only one of any that are equal."""
    row_as_bytes = f"V{values.shape[1] * values.itemsize}"
    keys = np.ascontiguousarray(values).view(row_as_bytes).ravel().tolist()
    row_of_key = dict(zip(keys, range(len(keys)), strict=True))
    text_of_key = {key: write_row(row) for key, row in row_of_key.items()}
    return [text_of_key[key] for key in keys]


def status_line(status: dict[str, Any]) -> str:
    """Write a status as in `Status: health 9, food 7, day, sleeping, facing left.`, leaving out false flags."""
    parts = []
    for name, value in status.items():
        if name == "light_level":
            parts.append(_LIGHT_LEVELS[bisect.bisect_right(_LIGHT_THRESHOLDS, value)])
        elif name == "direction":
            parts.append(f"facing {value or 'nowhere'}")
        elif not isinstance(value, bool):
            parts.append(f"{name} {value:g}")
        elif value:
            parts.append(with_spaces(name.removeprefix("is_")))
    return f"Status: {', '.join(parts)}."


def inventory_text(inventory: dict[str, int]) -> str:
    """Write an inventory as in `Inventory: wood 2.`, leaving out zeros, with a second line for any equipment."""
    carried = []
    equipment = []
    for name, amount in inventory.items():
        if name in _EQUIPMENT_MATERIALS:
            enchantment = inventory.get(f"{name}_enchantment", 0)
            if amount or enchantment:
                equipment.append(_equipment_words(name, amount, enchantment))
        elif amount and not name.endswith("_enchantment"):
            carried.append(f"{with_spaces(name)} {amount}")

    text = f"Inventory: {', '.join(carried) or 'empty'}."
    if equipment:
        text += f"\nEquipment: {', '.join(equipment)}."
    return text


def _equipment_words(name: str, level: int, enchantment: int) -> str:
    """Write a piece of equipment as in `iron sword with fire enchantment`."""
    if level:
        material = _EQUIPMENT_MATERIALS[name].get(level, f"level {level}")
        piece = f"{material} {name}".strip()
    else:
        piece = f"no {name}"

    if enchantment:
        return f"{piece} with {_ENCHANTMENTS.get(enchantment, enchantment)} enchantment"
    return piece


def _full_map_texts(decoded: Decoded) -> list[str]:
    """Write each observation's map without loss: the commonest ground is named once, and the rest by place."""
    layout = decoded.layout
    places = tuple(f" ({row},{col})" for row, col in layout.places)
    ground_names = (*layout.blocks, "unlit")
    commonest_ground = _count_ground(decoded).argmax(axis=1)
    other_ground = decoded.ground_where(decoded.ground != commonest_ground[:, None])

    blocks = _listings(other_ground, len(decoded), ground_names, places)
    creatures = _listings(decoded.creatures, len(decoded), layout.creatures, places)
    items = _listings(decoded.items, len(decoded), layout.items, places)

    texts = []
    for row, commonest in enumerate(commonest_ground.tolist()):
        items_line = f"Items: {items[row] or 'none'}.\n" if layout.items else ""
        the_rest = ", all else" if blocks[row] else "all"
        texts.append(
            f"Creatures: {creatures[row] or 'none'}.\n"
            f"{items_line}"
            f"Blocks: {blocks[row]}{the_rest} {with_spaces(ground_names[commonest])}."
        )
    return texts


def _nearest_texts(decoded: Decoded) -> list[str]:
    """Write where the nearest of each kind of creature, item and block is, leaving out the commonest block."""
    layout = decoded.layout
    tiles_by_distance = np.argsort([abs(row) + abs(col) for row, col in layout.places], kind="stable")
    rank_of_tile = np.argsort(tiles_by_distance)
    places_by_rank = tuple(_way_to(*layout.places[tile]) for tile in tiles_by_distance)

    commonest_block = _count_ground(decoded)[:, :-1].argmax(axis=1)
    is_lit = decoded.ground < len(layout.blocks)
    other_blocks = decoded.ground_where(is_lit & (decoded.ground != commonest_block[:, None]))

    # Creatures, items and blocks share one numbering of kinds here, in that order.
    names = (*layout.creatures, *layout.items, *layout.blocks)
    first_item = len(layout.creatures)
    first_block = first_item + len(layout.items)
    absent = layout.tiles  # a rank beyond every tile's
    nearest_rank = np.full((len(decoded), len(names)), absent)
    for things, first_kind in ((decoded.creatures, 0), (decoded.items, first_item), (other_blocks, first_block)):
        flat_positions = things.rows * len(names) + things.kinds + first_kind
        np.minimum.at(nearest_rank.ravel(), flat_positions, rank_of_tile[things.tiles])

    rows, kinds = np.nonzero(nearest_rank < absent)
    nearest = MapThings(rows, tiles=nearest_rank[rows, kinds], kinds=kinds)
    return [f"Nearest: {listing or 'nothing'}." for listing in _listings(nearest, len(decoded), names, places_by_rank)]


def _way_to(row: int, col: int) -> str:
    """Write a place as in ` 2 up 1 left`, with a space in front."""
    vertical = ""
    if row:
        vertical = f" {abs(row)} {'up' if row < 0 else 'down'}"
    horizontal = ""
    if col:
        horizontal = f" {abs(col)} {'left' if col < 0 else 'right'}"
    return (vertical + horizontal) or " here"


def _count_ground(decoded: Decoded) -> np.ndarray:
    """Count each observation's tiles of each block and, last, its unlit tiles, as (N, blocks + 1)."""
    kind_count = len(decoded.layout.blocks) + 1
    bins = decoded.ground + kind_count * np.arange(len(decoded))[:, None]  # each observation has its own bins
    return np.bincount(bins.ravel(), minlength=kind_count * len(decoded)).reshape(-1, kind_count)


def _listings(things: MapThings, row_count: int, names: tuple[str, ...], places: tuple[str, ...]) -> list[str]:
    """List each observation's things by kind and then by place, as in `tree (0,1) (2,3), cow (1,1)`.

    `names` has the word for each of `things.kinds`, and `places` the words for each of `things.tiles`.
    """
    # Each thing becomes one number, whose digits are its row, kind and tile, so that one sort orders them all.
    codes_per_row = len(names) * len(places)
    codes = np.sort(things.rows.astype(np.int64) * codes_per_row + things.kinds * len(places) + things.tiles)
    is_first_of_kind = np.diff(codes // len(places), prepend=-1) != 0

    positions = codes % codes_per_row
    positions[is_first_of_kind] += codes_per_row
    fragments = _fragment_table(names, places)[positions].tolist()

    row_bounds = np.searchsorted(codes, np.arange(row_count + 1) * codes_per_row).tolist()
    return [
        "".join(fragments[start:stop]).removeprefix(_KIND_SEPARATOR) for start, stop in itertools.pairwise(row_bounds)
    ]


@functools.cache
def _fragment_table(names: tuple[str, ...], places: tuple[str, ...]) -> np.ndarray:
    """Return every fragment of text that a listing can have, as (2 * kinds * places,) strings.

    The first half has the place alone, for each kind and place. The second half has the same with the kind's name in
    front, for the first thing of its kind.
    """
    unnamed = [place for _ in names for place in places]
    named = [f"{_KIND_SEPARATOR}{with_spaces(name)}{place}" for name in names for place in places]
    return np.array(unnamed + named, object)


def describe_changes(env_name: str, observations: np.ndarray, actions: np.ndarray) -> str:
    """Say what changed for the player over some steps, as in `gained wood, lost health`.

    It is read from observations and actions alone. Each change is named once, and in alphabetical order, so that many
    texts are equal.
    """
    layout = layout_of(env_name)
    action_names = enum_names(game_constants(env_name).Action)
    differences_by_step = np.diff(decode(observations, layout).values, axis=0)

    phrases = set()
    for action, differences in zip(actions, differences_by_step, strict=False):
        action_name = action_names[action]
        for column in np.flatnonzero(differences):
            phrase = _phrase_for_change(layout.values[column], differences[column] > 0, action_name)
            if phrase:
                phrases.add(phrase)
    return ", ".join(sorted(phrases)) or "did nothing"


def _phrase_for_change(value: ValueColumn, has_risen: bool, action_name: str) -> str | None:
    """Put one step's change of one value into words, or return None if it is not worth naming."""
    if value.group != "inventory":
        phrases = _STATUS_RISES if has_risen else _STATUS_FALLS
        return phrases.get(value.name)

    verb, _, thing = action_name.partition("_")
    if verb in _PAST_TENSES:
        return f"{_PAST_TENSES[verb]} a {with_spaces(thing)}"
    return f"{'gained' if has_risen else 'used'} {with_spaces(value.name)}"
