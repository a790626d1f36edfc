"""`edit_state` makes `NAME=VALUE` edits in a real Craftax world, so that an episode can start from a chosen situation.

The edits are those of `editing.py`. Here they must also leave a game that plays on properly:

- `floor=N` is made first, and the others in order. A later edit wins where two can't both hold.
- A place beyond the map's edge can hold nothing, so an edit of it is left out.
- A creature or an item gets a path under it, or a `deep_thing` water, where it couldn't otherwise be. A block removes a
  creature that couldn't stand on it.
- A new creature has full health and is ready to attack. A dark tile is lit when something is put on it.
- `light_level` sets the game's clock to the time of the first evening that has the nearest light.
- Achievements that the game would grant for the edits alone are marked as earned, so that they pay nothing.

A world has a few *slots* for each *class* of creature, such as the melee monsters, and a few for growing plants.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ops.envs.craftax.constants import enum_names, game_constants
from ops.envs.craftax.editing import Edit, Put, Remove, SetValue, Turn, bad_edit, parse_edits
from ops.envs.craftax.layout import ARMOUR, Layout, layout_of
from ops.envs.environment import EnvState
from ops.envs.settings import CLASSIC
from resources.jax_runtime import import_craftax

Tile = tuple[int, int]  # (row, col) on the map

_CLASSIC_LARGEST_COUNT = 9
_RIPE_AGE = 600  # steps
_DARKEST_VISIBLE_LIGHT = 0.05  # a tile needs more than this
_TYPES_PER_CLASS = 8  # in the full game's observations
_PROJECTILE_FIELDS = ("arrows", "mob_projectiles", "player_projectiles")  # of the state, in either game
_PLANTS = ("plant", "ripe_plant")
_ATTRIBUTES = ("dexterity", "strength", "intelligence")
_TOOL_MATERIALS = ("wood", "stone", "iron", "diamond")  # by level, from 1

_LARGEST_EQUIPMENT_LEVELS = {
    "pickaxe": 4,
    "sword": 4,
    "bow": 1,
    **dict.fromkeys(ARMOUR, 2),
    **{f"{equipment}_enchantment": 2 for equipment in ("sword", "bow", *ARMOUR)},
}
# In the full game, an attribute decides how much of each of these the player can have, as (attribute, base, per level).
_CAPACITIES = {
    "health": ("strength", 8, 1),
    "food": ("dexterity", 7, 2),
    "drink": ("dexterity", 7, 2),
    "energy": ("dexterity", 7, 2),
    "mana": ("intelligence", 6, 3),
}
# Each of these counts the steps to a value's next change. It starts again, or the first step might undo the edit.
_COUNTERS = {
    "health": "player_recover",
    "food": "player_hunger",
    "drink": "player_thirst",
    "energy": "player_fatigue",
    "mana": "player_recover_mana",
}
_RESTORED_BY = {"is_sleeping": "energy", "is_resting": "health"}

# The full game grants each of these achievements at every step in which the inventory has any of the thing.
_ACHIEVEMENTS_FOR_HOLDING = {
    **{name: f"collect_{name}" for name in ("wood", "stone", "coal", "iron", "diamond", "sapphire", "ruby", "sapling")},
    "bow": "find_bow",
    "arrows": "make_arrow",
    "torches": "make_torch",
}

_WHY_IT_IS_REFUSED = {
    "boss_vulnerable": "the game works that out from the fight on the last floor. Write floor=8 to start that fight",
    "necromancer_vulnerable": "that is only how the game draws a necromancer at times. Write necromancer=PLACE",
    "ladder_down_blocked": "that is only how the game draws a closed ladder. Write ladder_down=PLACE and ladder_open=0",
    "invalid": "no map has such a block. Write stone=PLACE to block the way",
    "out_of_bounds": "no map has such a block. Write stone=PLACE to block the way",
}


@dataclass(frozen=True)
class _Creature:
    """A `_Creature` is a kind of animal, monster or projectile, and says how the game keeps it."""

    field: str  # of the state, which has the slots of its class
    type_id: int = 0  # within its class
    slots: int = 0
    health: float = 0  # when it appears, and 0 for one that can't be put on a tile
    ground: tuple[str, ...] = ()  # the blocks that it can stand on
    floors: tuple[int, ...] = (0,)  # on which it appears by itself


@dataclass(frozen=True)
class _Rules:
    """`_Rules` holds what edits need to know of one game, in plain Python and NumPy."""

    is_classic: bool
    layout: Layout
    constants: Any  # Craftax's module of them
    params: Any
    static_params: Any
    creatures: dict[str, _Creature]
    achievements: tuple[str, ...]
    light_by_step: np.ndarray  # (steps in a day,)


def edit_state(state: EnvState, edits: Sequence[str], env_name: str, field: str) -> EnvState:
    """Return one world's state with `NAME=VALUE` edits made. Its leaves keep their shapes and types.

    `env_name` is a symbolic game's, and a bad edit is blamed on the setting `field`. This can't be traced by JAX.
    """
    checked_edits = check_edits(edits, env_name, field)
    if not checked_edits:
        return state

    world = _World(state, _rules_of(env_name))
    numbers = _numbers_set_by(checked_edits)
    if "floor" in numbers:
        _go_to_floor(world, int(numbers["floor"]))

    for edit in checked_edits:
        if isinstance(edit, Turn):
            world["player_direction"][...] = world.rules.constants.Action[edit.direction.upper()].value
        elif isinstance(edit, Remove):
            _remove_in_view(world, world.rules.creatures[edit.name])
        elif isinstance(edit, Put):
            _put(world, edit)
        elif edit.name != "floor":
            _set_value(world, edit.name, edit.number)

    _move_new_creatures_to_last_slots(world)
    if numbers.keys() & {"is_sleeping", "energy"} and world["is_sleeping"]:
        world.mark_as_earned("wake_up")
    if not world.rules.is_classic:
        _fit_values_to_attributes(world)
        _mark_achievements_for_holding(world)
    return world.edited_state()


def check_edits(edits: Sequence[str], env_name: str, field: str) -> list[Edit]:
    """Parse edits, and refuse any that the game can't hold. Those that pass can be made in every state.

    So limits are those of a new player on floor 0, unless the edits also set an attribute or the floor.
    """
    rules = _rules_of(env_name)
    parsed_edits = parse_edits(edits, rules.layout, field)
    numbers = _numbers_set_by(parsed_edits)
    values = [edit for edit in parsed_edits if isinstance(edit, SetValue)]

    # Other limits depend on the attributes and the floor, so a mistake in those is reported first.
    for value in sorted(values, key=lambda edit: edit.name not in (*_ATTRIBUTES, "floor")):
        problem = _problem_with_value(value, numbers, rules)
        if problem:
            raise bad_edit(value.text, problem, field)

    floor = int(numbers.get("floor", 0))
    creatures: dict[tuple[int, int], str] = {}  # that the edits so far have put, by place
    plants: set[tuple[int, int]] = set()
    for edit in parsed_edits:
        if isinstance(edit, Remove):
            creatures = {place: name for place, name in creatures.items() if name != edit.name}
        if not isinstance(edit, Put):
            continue

        if edit.name in rules.creatures:
            creatures[edit.place] = edit.name
            problem = _problem_with_creature(edit.name, list(creatures.values()), floor, rules)
        elif edit.name in _PLANTS:
            plants.add(edit.place)
            problem = _problem_with_plants(len(plants), floor, rules)
        else:
            problem = _WHY_IT_IS_REFUSED.get(edit.name)
        if problem:
            raise bad_edit(edit.text, problem, field)
    return parsed_edits


def _numbers_set_by(edits: Sequence[Edit]) -> dict[str, float]:
    """Return the last number that the edits give to each value."""
    return {edit.name: edit.number for edit in edits if isinstance(edit, SetValue)}


def _problem_with_value(edit: SetValue, numbers: dict[str, float], rules: _Rules) -> str | None:
    """Say why the game can't hold a value, beside the other `numbers` that are set, or return None if it can."""
    if edit.name in _WHY_IT_IS_REFUSED:
        return _WHY_IT_IS_REFUSED[edit.name]
    if edit.name == "health" and edit.number == 0:
        return "the player would be dead. Write health=1 or more"
    if edit.name in _ATTRIBUTES and edit.number == 0:
        return f"{edit.name} is at least 1"

    if edit.name in _RESTORED_BY and edit.number:
        restored = _RESTORED_BY[edit.name]
        if restored not in numbers or numbers[restored] >= _largest(restored, numbers, rules):
            return f"that ends at once at full {restored}. Also write a lower {restored}, such as {restored}=3"

    largest = _largest(edit.name, numbers, rules)
    if edit.number <= largest:
        return None
    if edit.name in _CAPACITIES and not rules.is_classic:
        attribute, _, _ = _CAPACITIES[edit.name]
        level = numbers.get(attribute, 1)
        problem = f"{edit.name} is at most {largest:g} with {attribute}={level:g}"
        if level < rules.params.max_attribute:
            problem += f". Lower it, or also write a higher {attribute}"
        return problem
    return f"{edit.name} is at most {largest:g} in this game"


def _largest(name: str, numbers: dict[str, float], rules: _Rules) -> float:
    """Return the most that the game allows of a value, or infinity if it allows all that can be parsed."""
    if rules.is_classic:
        return _CLASSIC_LARGEST_COUNT
    if name == "floor":
        return rules.static_params.num_levels - 1
    if name in _ATTRIBUTES:
        return rules.params.max_attribute
    if name in _CAPACITIES:
        attribute, base, per_level = _CAPACITIES[name]
        return base + per_level * numbers.get(attribute, 1)
    return _LARGEST_EQUIPMENT_LEVELS.get(name, np.inf)


def _problem_with_creature(name: str, all_names: Sequence[str], floor: int, rules: _Rules) -> str | None:
    """Say why a creature can't be put on a floor, as the last of `all_names`, or return None if it can."""
    creature = rules.creatures[name]
    if creature.field in _PROJECTILE_FIELDS:
        return "a projectile needs a direction, which an edit can't give. Write skeleton=0,4 for a monster that shoots"
    if not creature.health:
        return "the game never has such a creature. Write cow, bat or snail"

    classmates = [other for other in all_names if rules.creatures[other].field == creature.field]
    listing = ", ".join(classmates)
    if len(classmates) > creature.slots:
        return f"the game has room for only {creature.slots} of {listing}. Leave one out"

    # When all slots of a class are taken, the game turns the first into the kind that belongs on the floor.
    is_any_at_home = any(floor in rules.creatures[other].floors for other in classmates)
    if len(classmates) == creature.slots and not is_any_at_home:
        return f"the game would turn one of {listing} into a creature of floor {floor}. Leave one out"
    return None


def _problem_with_plants(count: int, floor: int, rules: _Rules) -> str | None:
    """Say why a number of plants can't grow on a floor, or return None if they can."""
    if floor:
        return "plants grow on floor 0 only. Write snail=PLACE for something to eat"
    if count > rules.static_params.max_growing_plants:
        return f"the game grows only {rules.static_params.max_growing_plants} plants. Leave one out"
    return None


@functools.cache
def _rules_of(env_name: str) -> _Rules:
    is_classic = env_name == CLASSIC
    layout = layout_of(env_name)
    constants = game_constants(env_name)
    logic = import_craftax("craftax_classic.game_logic" if is_classic else "craftax.game_logic")
    params = logic.EnvParams()
    static_params = logic.StaticEnvParams()

    solid_blocks = {layout.blocks[block] for block in np.asarray(constants.SOLID_BLOCKS)}
    land = tuple(block for block in layout.blocks if block not in {*solid_blocks, "water", "lava"})
    if is_classic:
        creatures = {"arrow": _Creature("arrows")}
        for name in ("zombie", "cow", "skeleton"):
            slots = getattr(static_params, f"max_{name}s")
            creatures[name] = _Creature(f"{name}s", slots=slots, health=getattr(params, f"{name}_health"), ground=land)
    else:
        creatures = _creatures_of_the_full_game(layout, constants, static_params, land)

    return _Rules(
        is_classic=is_classic,
        layout=layout,
        constants=constants,
        params=params,
        static_params=static_params,
        creatures=creatures,
        achievements=enum_names(constants.Achievement),
        light_by_step=np.asarray(logic.calculate_light_level(np.arange(params.day_length), params)),
    )


def _creatures_of_the_full_game(
    layout: Layout, constants: Any, static_params: Any, land: tuple[str, ...]
) -> dict[str, _Creature]:
    """Look each of the full game's creatures up in Craftax's tables."""
    fields = ("melee_mobs", "passive_mobs", "ranged_mobs", "mob_projectiles", "player_projectiles")  # as in the layout
    healths = np.asarray(constants.MOB_TYPE_HEALTH_MAPPING)  # (types, classes)
    collisions = np.asarray(constants.MOB_TYPE_COLLISION_MAPPING)  # (types, classes, 3): with land, water and lava
    types_by_floor = np.asarray(constants.FLOOR_MOB_MAPPING)  # (floors, classes)

    creatures = {}
    for position, name in enumerate(layout.creatures):
        field = fields[position // _TYPES_PER_CLASS]
        type_id = position % _TYPES_PER_CLASS
        if field in _PROJECTILE_FIELDS or name.startswith("unused_"):
            creatures[name] = _Creature(field, type_id)
            continue

        mob_class = constants.MobType[field.removesuffix("_mobs").upper()].value
        ground: list[str] = []
        for blocks, collides in zip((land, ["water"], ["lava"]), collisions[type_id, mob_class], strict=True):
            if not collides:
                ground.extend(blocks)
        creatures[name] = _Creature(
            field,
            type_id,
            slots=getattr(static_params, f"max_{field}"),
            health=float(healths[type_id, mob_class]),
            ground=tuple(ground),
            floors=tuple(np.flatnonzero(types_by_floor[:, mob_class] == type_id).tolist()),
        )
    return creatures


class _World:
    """A `_World` is a state that is being edited. `world[name]` is a NumPy copy of a field, to be changed in place."""

    def __init__(self, state: EnvState, rules: _Rules) -> None:
        self.rules = rules
        self.new_creatures: dict[Tile, _Creature] = {}  # that edits have put, and that are still there
        self.new_plants: set[Tile] = set()
        self._state = state
        self._copies: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._copies:
            self._copies[name] = jax.tree.map(np.array, getattr(self._state, name))
        return self._copies[name]

    @property
    def floor(self) -> int:
        """The player is on this floor, which in Classic is always 0."""
        return 0 if self.rules.is_classic else int(self["player_level"])

    def on_floor(self, name: str) -> Any:
        """Return a view of the part of a map, or of a class of creatures, that is on the player's floor."""
        if self.rules.is_classic:
            return self[name]
        return jax.tree.map(lambda leaf: leaf[self.floor], self[name])

    def block_at(self, tile: Tile) -> str:
        """Return the name of the block on a tile of the player's floor."""
        return self.rules.layout.blocks[self.on_floor("map")[tile]]

    def mark_as_earned(self, achievement: str) -> None:
        """Set an achievement's flag, so that the game won't pay for it."""
        self["achievements"][self.rules.achievements.index(achievement)] = True

    def edited_state(self) -> EnvState:
        """Return the state with all that has been changed."""
        return self._state.replace(**self._copies)


def _go_to_floor(world: _World, floor: int) -> None:
    """Put the player at a floor's up ladder, as if it had cleared each floor above and climbed down."""
    constants = world.rules.constants
    achievements_by_floor = np.asarray(constants.LEVEL_ACHIEVEMENT_MAP)
    for achievement in achievements_by_floor[1 : floor + 1]:
        if not world["achievements"][achievement]:
            world["achievements"][achievement] = True
            world["player_xp"][...] += 1
    kills_above = world["monsters_killed"][:floor]
    kills_above[:] = np.maximum(kills_above, constants.MONSTERS_KILLED_TO_CLEAR_LEVEL)

    if floor > 0:
        world["player_position"][:] = world["up_ladders"][floor]
    elif world.floor > 0:  # the overworld has no up ladder, so the player arrives as it would from below
        world["player_position"][:] = world["down_ladders"][0]
    world["player_level"][...] = floor
    _clear_tile(world, _as_tile(world["player_position"]))


def _set_value(world: _World, name: str, number: float) -> None:
    """Set one of the player's values, wherever the state keeps it."""
    if name == "light_level":
        _set_time_of_day(world, number)
    elif name == "ladder_open":
        kills_needed = world.rules.constants.MONSTERS_KILLED_TO_CLEAR_LEVEL
        world["monsters_killed"][world.floor] = kills_needed if number else 0
    elif name.startswith("potion_"):
        potions = [value.name for value in world.rules.layout.values if value.name.startswith("potion_")]
        world["inventory"].potions[potions.index(name)] = number
    elif name.startswith("learned_"):
        world["learned_spells"][("learned_fireball", "learned_iceball").index(name)] = number
    elif name in ARMOUR:
        world["inventory"].armour[ARMOUR.index(name)] = number
    elif name.removesuffix("_enchantment") in ARMOUR:
        world["armour_enchantments"][ARMOUR.index(name.removesuffix("_enchantment"))] = number
    elif name in ("sword_enchantment", "bow_enchantment", "is_sleeping", "is_resting"):
        world[name][...] = number
    elif hasattr(world["inventory"], name):
        getattr(world["inventory"], name)[...] = number
    else:
        world[f"player_{name}"][...] = number

    if name in _COUNTERS:
        world[_COUNTERS[name]][...] = 0


def _set_time_of_day(world: _World, light_level: float) -> None:
    """Set the clock to the step between noon and midnight whose light is nearest, since the clock decides the light."""
    light_by_step = world.rules.light_by_step
    noon = light_by_step.argmax()
    midnight = light_by_step.argmin()
    step = noon + np.abs(light_by_step[noon : midnight + 1] - light_level).argmin()
    world["timestep"][...] = step
    world["light_level"][...] = light_by_step[step]


def _fit_values_to_attributes(world: _World) -> None:
    """Lower what a lowered attribute has left too high. The first step would do so, and charge for the health."""
    for name, (attribute, base, per_level) in _CAPACITIES.items():
        capacity = base + per_level * world[f"player_{attribute}"]
        amount = world[f"player_{name}"]
        amount[...] = np.minimum(amount, capacity)


def _mark_achievements_for_holding(world: _World) -> None:
    """Mark the achievements that the full game would grant for what is in the inventory."""
    inventory = world["inventory"]
    for name, achievement in _ACHIEVEMENTS_FOR_HOLDING.items():
        if getattr(inventory, name) > 0:
            world.mark_as_earned(achievement)
    for tool in ("pickaxe", "sword"):
        level = int(getattr(inventory, tool))
        for material in _TOOL_MATERIALS[:level]:
            world.mark_as_earned(f"make_{material}_{tool}")


def _put(world: _World, edit: Put) -> None:
    """Put a block, an item or a creature on its tile, unless that is beyond the map's edge."""
    tile = _as_tile(world["player_position"] + edit.place)
    rows, cols = world.on_floor("map").shape
    if not (0 <= tile[0] < rows and 0 <= tile[1] < cols):
        return

    if edit.name in world.rules.layout.blocks:
        _put_block(world, edit.name, tile)
    elif edit.name in world.rules.layout.items:
        _put_item(world, edit.name, tile)
    else:
        _put_creature(world, world.rules.creatures[edit.name], tile)

    if world.rules.layout.has_light and world.on_floor("light_map")[tile] <= _DARKEST_VISIBLE_LIGHT:
        world.on_floor("light_map")[tile] = 1


def _put_block(world: _World, block: str, tile: Tile) -> None:
    world.on_floor("map")[tile] = world.rules.layout.blocks.index(block)

    if world.on_floor("mob_map")[tile]:
        for creature in world.rules.creatures.values():
            if creature.field not in _PROJECTILE_FIELDS and block not in creature.ground:
                _remove_on_tile(world, creature, tile)

    if world.floor == 0:  # the slots of plants know no other floor
        _forget_plant(world, tile)
        if block in _PLANTS:
            _grow_plant(world, tile, age=_RIPE_AGE if block == "ripe_plant" else 0)


def _forget_plant(world: _World, tile: Tile) -> None:
    """Free the slot of any plant on a tile, or else the plant would come back when it is ripe."""
    is_here = (world["growing_plants_positions"] == tile).all(axis=1)
    for name in ("growing_plants_positions", "growing_plants_age", "growing_plants_mask"):
        world[name][is_here] = 0
    world.new_plants.discard(tile)


def _grow_plant(world: _World, tile: Tile, age: int) -> None:
    positions = world["growing_plants_positions"]
    slot = _choose_slot(world, positions, world["growing_plants_mask"], world.new_plants)
    positions[slot] = tile
    world["growing_plants_age"][slot] = age
    world["growing_plants_mask"][slot] = True
    world.new_plants.add(tile)


def _put_item(world: _World, item: str, tile: Tile) -> None:
    can_hold_an_item = world.on_floor("map")[tile] in world.rules.constants.CAN_PLACE_ITEM_BLOCKS
    if item != "none" and not can_hold_an_item:
        _put_block(world, "path", tile)
    world.on_floor("item_map")[tile] = world.rules.layout.items.index(item)

    if item == "torch":
        _shed_torchlight(world, tile)
    elif item == "ladder_down":  # the player comes back to the floor here
        world["down_ladders"][world.floor] = tile
    elif item == "ladder_up":
        world["up_ladders"][world.floor] = tile


def _shed_torchlight(world: _World, tile: Tile) -> None:
    glow = np.asarray(world.rules.constants.TORCH_LIGHT_MAP)  # a square, with the torch in the middle
    reach = len(glow) // 2
    light_map = world.on_floor("light_map")
    padded = np.pad(light_map, reach)
    row, col = tile
    padded[row : row + len(glow), col : col + len(glow)] += glow
    light_map[:] = np.minimum(padded[reach:-reach, reach:-reach], 1)


def _put_creature(world: _World, creature: _Creature, tile: Tile) -> None:
    _clear_tile(world, tile)
    if world.block_at(tile) not in creature.ground:
        _put_block(world, "path" if "path" in creature.ground else "water", tile)

    mobs = world.on_floor(creature.field)
    slot = _choose_slot(world, mobs.position, mobs.mask, set(world.new_creatures))
    if mobs.mask[slot]:
        _free_slot(world, creature.field, slot)

    mobs.position[slot] = tile
    mobs.health[slot] = creature.health
    mobs.attack_cooldown[slot] = 0
    mobs.mask[slot] = True
    if not world.rules.is_classic:
        mobs.type_id[slot] = creature.type_id
    world.on_floor("mob_map")[tile] = True
    world.new_creatures[tile] = creature


def _choose_slot(world: _World, positions: np.ndarray, is_taken: np.ndarray, kept_tiles: set[Tile]) -> int:
    """Return a free slot, or else the one furthest from the player, of those that aren't on one of `kept_tiles`."""
    if not is_taken.all():
        return int(is_taken.argmin())
    distances = np.abs(positions - world["player_position"]).sum(axis=1)
    slots = [slot for slot, position in enumerate(positions) if _as_tile(position) not in kept_tiles]
    return max(slots, key=lambda slot: distances[slot])


def _move_new_creatures_to_last_slots(world: _World) -> None:
    """Order each class's slots so that two of Craftax's quirks spare the creatures that edits have put.

    Its renderer lets a later slot hide an earlier one, even if the later is empty or out of view. And when a class has
    no free slot, the full game turns the first into the kind that belongs on the floor.
    """
    for field in {creature.field for creature in world.new_creatures.values()}:
        mobs = world.on_floor(field)
        ranks = np.zeros(len(mobs.mask), int)
        for slot in np.flatnonzero(mobs.mask):
            creature = world.new_creatures.get(_as_tile(mobs.position[slot]))
            if creature:
                ranks[slot] = 1 if world.floor in creature.floors else 2

        order = np.argsort(ranks, kind="stable")
        for leaf in jax.tree.leaves(mobs):
            leaf[:] = leaf[order]


def _clear_tile(world: _World, tile: Tile) -> None:
    """Remove any creature or projectile from a tile."""
    for field in {creature.field for creature in world.rules.creatures.values()}:
        mobs = world.on_floor(field)
        for slot in np.flatnonzero(mobs.mask & (mobs.position == tile).all(axis=1)):
            _free_slot(world, field, int(slot))


def _remove_on_tile(world: _World, creature: _Creature, tile: Tile) -> None:
    positions = world.on_floor(creature.field).position
    _remove_where(world, creature, (positions == tile).all(axis=1))


def _remove_in_view(world: _World, creature: _Creature) -> None:
    reach = (world.rules.layout.rows // 2, world.rules.layout.cols // 2)
    offsets = world.on_floor(creature.field).position - world["player_position"]
    _remove_where(world, creature, (np.abs(offsets) <= reach).all(axis=1))


def _remove_where(world: _World, creature: _Creature, is_chosen: np.ndarray) -> None:
    """Remove the creatures of one kind from the slots of its class that a (slots,) mask selects."""
    mobs = world.on_floor(creature.field)
    is_removed = mobs.mask & is_chosen
    if not world.rules.is_classic:
        is_removed &= mobs.type_id == creature.type_id
    for slot in np.flatnonzero(is_removed):
        _free_slot(world, creature.field, int(slot))


def _free_slot(world: _World, field: str, slot: int) -> None:
    mobs = world.on_floor(field)
    mobs.mask[slot] = False
    mobs.health[slot] = 0  # Classic's `do` revives whatever has health

    if field not in _PROJECTILE_FIELDS:  # which the map of creatures leaves out
        tile = _as_tile(mobs.position[slot])
        world.on_floor("mob_map")[tile] = False
        world.new_creatures.pop(tile, None)


def _as_tile(position: np.ndarray) -> Tile:
    return int(position[0]), int(position[1])
