"""A `Layout` says where each thing sits in a symbolic observation. Craftax's `renderer.py` is the specification."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ops.envs.settings import CLASSIC

AHEAD = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}  # the next tile, as (row, col), by direction
DIRECTIONS = tuple(AHEAD)
ARMOUR = ("helmet", "chestplate", "leggings", "boots")
_POTIONS = ("red", "green", "blue", "pink", "cyan", "yellow")

# These repeat Craftax's enums, since importing it starts JAX, which a torch policy does without.
_CLASSIC_BLOCKS = (
    *("invalid", "out_of_bounds", "grass", "water", "stone", "tree", "wood", "path", "coal", "iron", "diamond"),
    *("crafting_table", "furnace", "sand", "lava", "plant", "ripe_plant"),
)
_FULL_BLOCKS = (
    *_CLASSIC_BLOCKS,
    *("wall", "darkness", "wall_moss", "stalagmite", "sapphire", "ruby", "chest", "fountain", "fire_grass"),
    *("ice_grass", "gravel", "fire_tree", "ice_shrub", "enchantment_table_fire", "enchantment_table_ice"),
    *("necromancer", "grave", "grave2", "grave3", "necromancer_vulnerable"),
)
_ITEMS = ("none", "torch", "ladder_down", "ladder_up", "ladder_down_blocked")
PROJECTILES = ("arrow", "dagger", "fireball", "iceball", "arrow2", "slimeball", "fireball2", "iceball2")

# Craftax has no enum for its creatures. These are the names in its text renderer, with eight slots for each class.
_MELEE = ("zombie", "gnome_warrior", "orc_soldier", "lizard", "knight", "troll", "pigman", "frost_troll")
_PASSIVE = ("cow", "bat", "snail", *(f"unused_passive_{slot}" for slot in range(3, 8)))
_RANGED = ("skeleton", "gnome_archer", "orc_mage", "kobold", "archer", "deep_thing", "fire_elemental", "ice_elemental")
_CLASSIC_CREATURES = ("zombie", "cow", "skeleton", "arrow")


class ValueColumn(NamedTuple):
    """A `ValueColumn` describes one column after the map. The game's own number is `(column * scale) ** power`."""

    name: str
    group: Literal["inventory", "status", "direction"]
    scale: float = 1
    power: int = 1
    kind: Literal["whole", "real", "flag"] = "whole"


@dataclass(frozen=True)
class Layout:
    """A `Layout` describes an observation, which is the map's tiles, row by row, and then the player's `values`.

    A tile is a bit for each of `blocks`, then of `items`, then of `creatures`, and last, with `has_light`, a bit that
    says whether it is lit.
    """

    rows: int
    cols: int
    blocks: tuple[str, ...]
    items: tuple[str, ...]
    creatures: tuple[str, ...]
    has_light: bool
    values: tuple[ValueColumn, ...]

    @property
    def tiles(self) -> int:
        """The map in view has this many tiles."""
        return self.rows * self.cols

    @functools.cached_property
    def channels(self) -> tuple[str, ...]:
        """A tile's bits have these names, in order."""
        light = ("lit",) if self.has_light else ()
        return (*self.blocks, *self.items, *self.creatures, *light)

    @property
    def tile_size(self) -> int:
        """Each tile takes this many columns of an observation."""
        return len(self.channels)

    @property
    def map_size(self) -> int:
        """The map takes this many columns, at the start of an observation."""
        return self.tiles * self.tile_size

    @property
    def size(self) -> int:
        """An observation has this many columns in all."""
        return self.map_size + len(self.values)

    @functools.cached_property
    def columns_of(self) -> dict[str, list[int]]:
        """Each group of values, such as `inventory`, has these positions in `values`."""
        columns: dict[str, list[int]] = {}
        for column, value in enumerate(self.values):
            columns.setdefault(value.group, []).append(column)
        return columns

    @functools.cached_property
    def places(self) -> list[tuple[int, int]]:
        """Each tile has a place, which is its (row, col) counted from the player, who is in the middle."""
        return [(row - self.rows // 2, col - self.cols // 2) for row in range(self.rows) for col in range(self.cols)]


def is_hostile(creature: str) -> bool:
    """Return whether a creature is a monster, or a projectile that is not the player's."""
    return creature not in _PASSIVE and not creature.endswith("_player")


@functools.cache
def layout_of(env_name: str) -> Layout:
    """Return the layout of the observations of Craftax's or Craftax-Classic's symbolic environment."""
    if env_name == CLASSIC:
        return Layout(
            rows=7,
            cols=9,
            blocks=_CLASSIC_BLOCKS,
            items=(),
            creatures=_CLASSIC_CREATURES,
            has_light=False,
            values=_classic_values(),
        )

    players_projectiles = [f"{name}_player" for name in PROJECTILES]
    creatures = (*_MELEE, *_PASSIVE, *_RANGED, *PROJECTILES, *players_projectiles)
    return Layout(
        rows=9, cols=11, blocks=_FULL_BLOCKS, items=_ITEMS, creatures=creatures, has_light=True, values=_full_values()
    )


def _classic_values() -> tuple[ValueColumn, ...]:
    materials = ("wood", "stone", "coal", "iron", "diamond", "sapling")
    tools = ("wood_pickaxe", "stone_pickaxe", "iron_pickaxe", "wood_sword", "stone_sword", "iron_sword")
    return (
        *(ValueColumn(name, "inventory", scale=10) for name in (*materials, *tools)),
        *(ValueColumn(name, "status", scale=10) for name in ("health", "food", "drink", "energy")),
        *(ValueColumn(name, "direction") for name in DIRECTIONS),
        ValueColumn("light_level", "status", kind="real"),
        ValueColumn("is_sleeping", "status", kind="flag"),
    )


def _full_values() -> tuple[ValueColumn, ...]:
    materials = ("wood", "stone", "coal", "iron", "diamond", "sapphire", "ruby", "sapling", "torches", "arrows")
    intrinsics = ("food", "drink", "energy", "mana", "xp", "dexterity", "strength", "intelligence")
    flags = ("is_sleeping", "is_resting", "learned_fireball", "learned_iceball")
    return (
        *(ValueColumn(name, "inventory", scale=10, power=2) for name in materials),
        ValueColumn("books", "inventory", scale=2),
        *(ValueColumn(name, "inventory", scale=4) for name in ("pickaxe", "sword")),
        *(ValueColumn(name, "inventory") for name in ("sword_enchantment", "bow_enchantment", "bow")),
        *(ValueColumn(f"potion_{colour}", "inventory", scale=10, power=2) for colour in _POTIONS),
        ValueColumn("health", "status", scale=10, kind="real"),
        *(ValueColumn(name, "status", scale=10) for name in intrinsics),
        *(ValueColumn(name, "direction") for name in DIRECTIONS),
        *(ValueColumn(piece, "inventory", scale=2) for piece in ARMOUR),
        *(ValueColumn(f"{piece}_enchantment", "inventory") for piece in ARMOUR),
        ValueColumn("light_level", "status", kind="real"),
        *(ValueColumn(name, "status", kind="flag") for name in flags),
        ValueColumn("floor", "status", scale=10),
        *(ValueColumn(name, "status", kind="flag") for name in ("ladder_open", "boss_vulnerable")),
    )
