"""Where each thing sits in a symbolic observation. Craftax's `renderer.py` is the specification."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, NamedTuple

from ops.envs.settings import CLASSIC
from resources.jax_runtime import import_craftax

AHEAD = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}  # as (row, col) from the player
DIRECTIONS = tuple(AHEAD)
ARMOUR = ("helmet", "chestplate", "leggings", "boots")
POTIONS = ("red", "green", "blue", "pink", "cyan", "yellow")

# Craftax has no enum for these. The names are those of its text renderer.
_MELEE = ("zombie", "gnome_warrior", "orc_soldier", "lizard", "knight", "troll", "pigman", "frost_troll")
_PASSIVE = ("cow", "bat", "snail", *(f"unused_passive_{slot}" for slot in range(3, 8)))
_RANGED = (
    *("skeleton", "gnome_archer", "orc_mage", "kobold"),
    *("archer", "deep_thing", "fire_elemental", "ice_elemental"),
)


class Value(NamedTuple):
    """One column after the map. The game's number is `(column * scale) ** power`."""

    name: str
    group: Literal["inventory", "status", "direction"]
    scale: float = 1
    power: int = 1
    kind: Literal["whole", "real", "flag"] = "whole"


@dataclass(frozen=True)
class Layout:
    """Row-major tiles, then `values`. A tile's bits are: block, item, creatures, lit."""

    rows: int
    cols: int
    blocks: tuple[str, ...]
    items: tuple[str, ...]
    creatures: tuple[str, ...]
    has_light: bool
    values: tuple[Value, ...]

    @property
    def tiles(self) -> int:
        return self.rows * self.cols

    @property
    def tile_size(self) -> int:
        return len(self.blocks) + len(self.items) + len(self.creatures) + self.has_light

    @property
    def map_size(self) -> int:
        return self.tiles * self.tile_size

    @property
    def size(self) -> int:
        return self.map_size + len(self.values)

    @functools.cached_property
    def columns_of(self) -> dict[str, list[int]]:
        """For each group, its positions in `values`."""
        groups = {value.group for value in self.values}
        return {group: [n for n, value in enumerate(self.values) if value.group == group] for group in groups}

    @functools.cached_property
    def places(self) -> list[tuple[int, int]]:
        """Each tile's (row, col) from the player, who is in the middle."""
        return [(tile // self.cols - self.rows // 2, tile % self.cols - self.cols // 2) for tile in range(self.tiles)]


def is_hostile(creature: str) -> bool:
    """Monsters, and the projectiles that are not the player's."""
    return creature not in _PASSIVE and not creature.endswith("_player")


def game_constants(env_name: str) -> Any:
    return import_craftax(f"{'craftax_classic' if env_name == CLASSIC else 'craftax'}.constants")


@functools.cache
def layout_of(env_name: str) -> Layout:
    constants = game_constants(env_name)
    rows, cols = constants.OBS_DIM
    blocks = names_of(constants.BlockType)
    if env_name == CLASSIC:
        return Layout(rows, cols, blocks, (), ("zombie", "cow", "skeleton", "arrow"), False, _classic_values())
    projectiles = names_of(constants.ProjectileType)
    creatures = (*_MELEE, *_PASSIVE, *_RANGED, *projectiles, *(f"{name}_player" for name in projectiles))
    return Layout(rows, cols, blocks, names_of(constants.ItemType), creatures, True, _full_values())


def names_of(enum: Iterable[Enum]) -> tuple[str, ...]:
    return tuple(member.name.lower() for member in sorted(enum, key=lambda member: member.value))


def _classic_values() -> tuple[Value, ...]:
    tools = [f"{material}_{tool}" for tool in ("pickaxe", "sword") for material in ("wood", "stone", "iron")]
    return (
        *(Value(name, "inventory", 10) for name in ("wood", "stone", "coal", "iron", "diamond", "sapling", *tools)),
        *(Value(name, "status", 10) for name in ("health", "food", "drink", "energy")),
        *(Value(name, "direction") for name in DIRECTIONS),
        Value("light_level", "status", kind="real"),
        Value("is_sleeping", "status", kind="flag"),
    )


def _full_values() -> tuple[Value, ...]:
    counted = ("wood", "stone", "coal", "iron", "diamond", "sapphire", "ruby", "sapling", "torches", "arrows")
    intrinsics = ("food", "drink", "energy", "mana", "xp", "dexterity", "strength", "intelligence")
    flags = ("is_sleeping", "is_resting", "learned_fireball", "learned_iceball")
    return (
        *(Value(name, "inventory", 10, power=2) for name in counted),
        Value("books", "inventory", 2),
        *(Value(name, "inventory", 4) for name in ("pickaxe", "sword")),
        *(Value(name, "inventory") for name in ("sword_enchantment", "bow_enchantment", "bow")),
        *(Value(f"potion_{colour}", "inventory", 10, power=2) for colour in POTIONS),
        Value("health", "status", 10, kind="real"),
        *(Value(name, "status", 10) for name in intrinsics),
        *(Value(name, "direction") for name in DIRECTIONS),
        *(Value(piece, "inventory", 2) for piece in ARMOUR),
        *(Value(f"{piece}_enchantment", "inventory") for piece in ARMOUR),
        Value("light_level", "status", kind="real"),
        *(Value(name, "status", kind="flag") for name in flags),
        Value("floor", "status", 10),
        *(Value(name, "status", kind="flag") for name in ("ladder_open", "boss_vulnerable")),
    )
