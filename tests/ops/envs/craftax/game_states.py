"""Seeded random game states, what each one holds, read from the state with plain loops, and the game's step from it."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from craftax.craftax import constants as full
from craftax.craftax_classic import constants as classic

from ops.envs.craftax.game import CraftaxGame
from ops.envs.loading import TimedState, load_environment
from ops.envs.settings import EnvSettings
from ops.envs.worlds import JaxVectorEnv
from ops.randomness import key_for

PROJECTILES = [kind.name.lower() for kind in full.ProjectileType]
FULL_CREATURES = {
    "melee_mobs": ["zombie", "gnome_warrior", "orc_soldier", "lizard", "knight", "troll", "pigman", "frost_troll"],
    "passive_mobs": ["cow", "bat", "snail"],
    "ranged_mobs": "skeleton gnome_archer orc_mage kobold archer deep_thing fire_elemental ice_elemental".split(),  # noqa: SIM905
    "mob_projectiles": PROJECTILES,
    "player_projectiles": [f"{name}_player" for name in PROJECTILES],
}
CLASSIC_CREATURES = {"zombies": "zombie", "cows": "cow", "skeletons": "skeleton", "arrows": "arrow"}
PIECES = ["helmet", "chestplate", "leggings", "boots"]
SLOTS = 4  # as in test_environments.py, so that the game's step is compiled only once


class Stepped(NamedTuple):
    observation: np.ndarray
    state: Any
    reward: float


def _new_worlds(name):
    return JaxVectorEnv(load_environment(EnvSettings(name=name), {}), [key_for("test")] * SLOTS)


@functools.cache
def first_state(name):
    """Return the state of a real new world, as read-only NumPy arrays."""
    state = jax.tree.map(lambda leaves: np.array(leaves[0]), jax.device_get(_new_worlds(name).batch.states.world))
    for leaf in jax.tree.leaves(state):
        leaf.flags.writeable = False
    return state


@functools.cache
def _compiled_observe(name):
    return jax.jit(CraftaxGame(name).observe)


def observe(name, state):
    return np.asarray(_compiled_observe(name)(state))


def step_each(name, states, actions):
    """Take one action, given by its name, in each state of the real game. Each step has luck of its own."""
    worlds = _new_worlds(name)
    numbers = [worlds.env.spec.action_names.index(action) for action in actions]
    results = []
    for start in range(0, len(states), SLOTS):
        positions = np.minimum(np.arange(start, start + SLOTS), len(states) - 1)  # the last fills the spare slots
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *(states[position] for position in positions))
        worlds.batch = worlds.batch._replace(states=jax.device_put(TimedState(stacked, np.zeros(SLOTS, np.int32))))
        worlds.steps = positions.astype(np.uint32)
        stepped = worlds.step(np.array(numbers)[positions])
        next_states = jax.tree.map(np.array, worlds.batch.states.world)
        for slot in range(SLOTS):
            next_state = jax.tree.map(lambda leaves, slot=slot: leaves[slot, ...], next_states)
            results.append(Stepped(stepped.observations[slot], next_state, float(stepped.rewards[slot])))
    return results[: len(states)]


def blank_state(name):
    shapes = jax.eval_shape(load_environment(EnvSettings(name=name), {}).reset, key_for("test"))[1].world
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def _scramble(holder, generator, **limits):
    """Draw each named field from 0 up to its limit, keeping its shape and type."""
    old = {name: getattr(holder, name) for name in limits}
    return holder.replace(
        **{name: np.asarray(generator.integers(limits[name], size=a.shape), a.dtype) for name, a in old.items()}
    )


def _scatter(mobs, generator, centre, **limits):
    mobs = _scramble(mobs, generator, mask=2, **limits)
    return mobs.replace(position=(centre + generator.integers(-6, 7, mobs.position.shape)).astype(np.int32))


def _shared(state, generator, constants, size):
    state = _scramble(state, generator, map=len(constants.BlockType), player_position=size, is_sleeping=2)
    state = _scramble(state, generator, player_health=10, player_food=10, player_drink=10, player_energy=10)
    return state.replace(player_direction=np.int32(generator.integers(1, 5)), light_level=generator.random(dtype="f"))


def random_classic(blank, generator):
    state = _shared(blank, generator, classic, 64)
    mobs = {name: _scatter(getattr(state, name), generator, state.player_position) for name in CLASSIC_CREATURES}
    inventory = _scramble(state.inventory, generator, **dict.fromkeys(vars(state.inventory), 10))
    return state.replace(inventory=inventory, **mobs)


def random_full(blank, generator):
    state = _scramble(
        _shared(blank, generator, full, 48),
        generator,
        **dict.fromkeys(["player_mana", "player_xp", "player_dexterity", "player_strength", "player_intelligence"], 20),
        **dict.fromkeys(["sword_enchantment", "bow_enchantment", "armour_enchantments"], 3),
        **dict.fromkeys(["is_resting", "learned_spells", "boss_timesteps_to_spawn_this_round"], 2),
        item_map=len(full.ItemType),
        light_map=4,
        player_level=9,
        monsters_killed=16,
    )
    limits = dict.fromkeys(vars(state.inventory), 100) | {"pickaxe": 5, "sword": 5, "bow": 2, "armour": 3, "books": 4}
    mobs = {
        name: _scatter(getattr(state, name), generator, state.player_position, type_id=len(names))
        for name, names in FULL_CREATURES.items()
    }
    health = np.float32(generator.integers(130) / 10)
    return state.replace(inventory=_scramble(state.inventory, generator, **limits), player_health=health, **mobs)


def _visible_creatures(slots, player, shape):
    """`slots` are (name, position, is_alive). As in the game, a later slot overwrites an earlier one of its kind
    on the same cell, even if it is empty, or off the top or left edge, where indices wrap around."""
    cells = {}
    for name, position, is_alive in slots:
        row, col = position - player + np.array(shape) // 2
        if -shape[0] <= row < shape[0] and -shape[1] <= col < shape[1]:
            place = (row % shape[0] - shape[0] // 2, col % shape[1] - shape[1] // 2)
            cells[(name, *place)] = is_alive and row >= 0 and col >= 0
    return {thing for thing, is_shown in cells.items() if is_shown}


def _view(state, constants, size):
    """Each tile's place from the player, and its place on the map or None."""
    rows, cols = constants.OBS_DIM
    for row, col in np.ndindex(rows, cols):
        place = (row - rows // 2, col - cols // 2)
        on_map = tuple(state.player_position + place)
        yield place, on_map if min(on_map) >= 0 and max(on_map) < size else None


def _status(state, constants, *numbers):
    return {name: getattr(state, f"player_{name}") for name in ("health", "food", "drink", "energy", *numbers)} | {
        "direction": constants.Action(state.player_direction).name.lower(),
        "light_level": state.light_level,
        "is_sleeping": state.is_sleeping,
    }


def classic_truth(state):
    blocks = {
        (classic.BlockType(state.map[on_map]).name.lower() if on_map else "out_of_bounds", *place)
        for place, on_map in _view(state, classic, 64)
    }
    slots = [
        (name, position, is_alive)
        for field, name in CLASSIC_CREATURES.items()
        for position, is_alive in zip(getattr(state, field).position, getattr(state, field).mask, strict=True)
    ]
    creatures = _visible_creatures(slots, state.player_position, classic.OBS_DIM)
    return blocks, set(), creatures, vars(state.inventory), _status(state, classic)


def full_truth(state):
    floor = int(state.player_level)
    lit = {place: at for place, at in _view(state, full, 48) if at and state.light_map[floor][at] > 0.05}
    blocks = {(full.BlockType(state.map[floor][at]).name.lower(), *place) for place, at in lit.items()}
    items = {(full.ItemType(state.item_map[floor][at]).name.lower(), *place) for place, at in lit.items()}
    slots = [
        (names[mobs.type_id[floor, slot]], mobs.position[floor, slot], mobs.mask[floor, slot])
        for field, names in FULL_CREATURES.items()
        for mobs in [getattr(state, field)]
        for slot in range(mobs.mask.shape[1])
    ]
    creatures = {thing for thing in _visible_creatures(slots, state.player_position, full.OBS_DIM) if thing[1:] in lit}

    inventory = dict(vars(state.inventory))
    potions = [action.name.lower().removeprefix("drink_") for action in full.Action if "POTION" in action.name]
    inventory |= zip(potions, inventory.pop("potions"), strict=True)
    inventory |= zip(PIECES, inventory.pop("armour"), strict=True)
    inventory |= zip([f"{piece}_enchantment" for piece in PIECES], state.armour_enchantments, strict=True)
    inventory |= {"sword_enchantment": state.sword_enchantment, "bow_enchantment": state.bow_enchantment}
    has_guards = state.melee_mobs.mask[floor].any() or state.ranged_mobs.mask[floor].any()
    status = _status(state, full, "mana", "xp", "dexterity", "strength", "intelligence") | {
        "is_resting": state.is_resting,
        "learned_fireball": state.learned_spells[0],
        "learned_iceball": state.learned_spells[1],
        "floor": floor,
        "ladder_open": state.monsters_killed[floor] >= full.MONSTERS_KILLED_TO_CLEAR_LEVEL,
        "boss_vulnerable": not has_guards and state.boss_timesteps_to_spawn_this_round <= 0,
    }
    return blocks, {item for item in items if item[0] != "none"}, creatures, inventory, status
