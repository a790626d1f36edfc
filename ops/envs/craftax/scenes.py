"""The `scene` that a prompt template gets: one observation, as text and as data."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

import numpy as np

from ops.envs.craftax.decoder import Decoded, Found, decode
from ops.envs.craftax.layout import ARMOUR, Layout, game_constants, layout_of, names_of

# Words for what is on the map, for a whole block of observations at once.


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


# Words for the player's status, inventory and equipment.


# Few levels, so that scenes which differ only in the time of day are mostly labelled once.
LIGHT_LEVELS = ("night", "twilight", "day")

_TOOL_MATERIALS = {1: "wood", 2: "stone", 3: "iron", 4: "diamond"}
_MATERIALS = {
    "pickaxe": _TOOL_MATERIALS,
    "sword": _TOOL_MATERIALS,
    "bow": {1: ""},
    **{piece: {1: "iron", 2: "diamond"} for piece in ARMOUR},
}
_ENCHANTMENTS = {1: "fire", 2: "ice"}


def player_lines(decoded: Decoded) -> list[str]:
    """Each distinct combination of values is put into words once."""
    light_column = [value.name for value in decoded.layout.values].index("light_level")
    coarse = decoded.values.copy()
    coarse[:, light_column] = _light_level(coarse[:, light_column])
    columns = decoded.layout.columns_of
    statuses = _through_cache(
        coarse[:, columns["status"] + columns["direction"]], lambda row: status_line(decoded.status(row))
    )
    belongings = _through_cache(coarse[:, columns["inventory"]], lambda row: belongings_line(decoded.inventory(row)))
    return [f"{status}\n{carried}" for status, carried in zip(statuses, belongings, strict=True)]


def _through_cache(values: np.ndarray, line_of: Callable[[int], str]) -> list[str]:
    keys = np.ascontiguousarray(values).view(f"V{values.shape[1] * values.itemsize}").ravel().tolist()
    lines = {key: line_of(row) for key, row in dict(zip(keys, range(len(keys)), strict=True)).items()}
    return [lines[key] for key in keys]


def _light_level(light: Any) -> Any:
    """Of a number, or of an array."""
    return 1 * (light >= 1 / 3) + (light >= 2 / 3)


def status_line(status: dict[str, Any]) -> str:
    parts = []
    for name, value in status.items():
        if name == "light_level":
            parts.append(LIGHT_LEVELS[int(_light_level(value))])
        elif name == "direction":
            parts.append(f"facing {value or 'nowhere'}")
        elif not isinstance(value, bool):
            parts.append(f"{name} {value:g}")
        elif value:
            parts.append(words(name.removeprefix("is_")))
    return f"Status: {', '.join(parts)}."


def belongings_line(inventory: dict[str, int]) -> str:
    carried, equipment = [], []
    for name, amount in inventory.items():
        if name in _MATERIALS:
            enchantment = inventory.get(f"{name}_enchantment", 0)
            piece = f"{_MATERIALS[name].get(amount, f'level {amount}')} {name}".strip() if amount else f"no {name}"
            if enchantment:
                equipment.append(f"{piece} with {_ENCHANTMENTS.get(enchantment, enchantment)} enchantment")
            elif amount:
                equipment.append(piece)
        elif amount and not name.endswith("_enchantment"):
            carried.append(f"{words(name)} {amount}")
    text = f"Inventory: {', '.join(carried) or 'empty'}."
    return f"{text}\nEquipment: {', '.join(equipment)}." if equipment else text


# What changed for the player over some steps, in a few words. It is read from observations and actions alone.


# By a value's name, and whether it rose. Food, drink and energy fall all the time, so that is left out.
_STATUS = {
    ("health", False): "lost health",
    ("health", True): "regained health",
    ("food", True): "ate food",
    ("drink", True): "drank water",
    ("is_sleeping", False): "woke up rested",
    ("floor", True): "went down a floor",
    ("floor", False): "went up a floor",
}
_DEEDS = {"place": "placed", "make": "made"}


def describe_changes(env_name: str, observations: np.ndarray, actions: np.ndarray) -> str:
    """As in `gained wood, lost health`. Each change is named once, and in one order, so that many texts are equal."""
    layout, action_names = layout_of(env_name), names_of(game_constants(env_name).Action)

    def phrases(action: str, differences: np.ndarray) -> Iterator[str]:
        verb, _, thing = action.partition("_")
        for column in np.flatnonzero(differences):
            value, has_risen = layout.values[column], bool(differences[column] > 0)
            if value.group == "inventory" and verb in _DEEDS:
                yield f"{_DEEDS[verb]} a {words(thing)}"
            elif value.group == "inventory":
                yield f"{'gained' if has_risen else 'used'} {words(value.name)}"
            elif phrase := _STATUS.get((value.name, has_risen)):
                yield phrase

    steps = zip(actions, np.diff(decode(observations, layout).values, axis=0), strict=False)
    found = {phrase for action, differences in steps for phrase in phrases(action_names[action], differences)}
    return ", ".join(sorted(found)) or "did nothing"


class Thing(TypedDict):
    name: str
    row: int  # from the player, growing downward
    col: int  # growing to the right


@dataclass
class _Block:
    """Text for many scenes, made together when the first of them asks."""

    decoded: Decoded

    @cached_property
    def player(self) -> list[str]:
        return player_lines(self.decoded)

    @cached_property
    def full_map(self) -> list[str]:
        return full_map(self.decoded)

    @cached_property
    def nearest(self) -> list[str]:
        return nearest_things(self.decoded)


class Scene:
    def __init__(self, block: _Block, row: int) -> None:
        self._block, self._decoded, self._row = block, block.decoded, row

    def __str__(self) -> str:
        return self.text

    @property
    def text(self) -> str:
        """Everything that the observation holds, with light in three levels."""
        return f"{self._block.player[self._row]}\n{self._block.full_map[self._row]}"

    @property
    def brief(self) -> str:
        """The player, and only the nearest of each kind of thing."""
        return f"{self._block.player[self._row]}\n{self._block.nearest[self._row]}"

    @property
    def blocks(self) -> list[Thing]:
        return self._things(self._decoded.blocks, self._decoded.layout.blocks)

    @property
    def items(self) -> list[Thing]:
        return self._things(self._decoded.items, self._decoded.layout.items)

    @property
    def creatures(self) -> list[Thing]:
        return self._things(self._decoded.creatures, self._decoded.layout.creatures)

    @property
    def inventory(self) -> dict[str, int]:
        return self._decoded.inventory(self._row)

    @property
    def status(self) -> dict[str, Any]:
        return self._decoded.status(self._row)

    def as_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("text", "blocks", "items", "creatures", "inventory", "status")}

    def _things(self, found: Found, names: Sequence[str]) -> list[Thing]:
        own = slice(*np.searchsorted(found.rows, np.array([self._row, self._row + 1], found.rows.dtype)))
        places = self._decoded.layout.places
        return [
            Thing(name=names[kind], row=places[tile][0], col=places[tile][1])
            for tile, kind in zip(found.tiles[own].tolist(), found.kinds[own].tolist(), strict=True)
        ]


def describe(observations: np.ndarray, layout: Layout) -> list[Scene]:
    block = _Block(decode(observations, layout))
    return [Scene(block, row) for row in range(len(observations))]
