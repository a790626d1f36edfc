"""Words for the player's status, inventory and equipment."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ops.envs.craftax.decoder import Decoded
from ops.envs.craftax.layout import ARMOUR
from ops.envs.craftax.map_text import words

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
