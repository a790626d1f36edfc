"""An *event* is something that the player did or suffered in one step, such as `collect_wood` or `lose_health`.

Events are read from the action and the symbolic observations on either side of it, so imported episodes have them too.
An event has the name of the game's achievement for the same thing, if there is one, but happens every time.

What the observations don't show is missed:

- a sapling that is found with a full inventory, and `eat_food` at full food;
- an attack on a creature that isn't drawn, which is one in the dark or one that the game's renderer has overwritten;
- in the dark, `open_chest`, `eat_plant`, drinking at full drink, and mining with a full inventory;
- damage that healing makes up for in the same step.

`wake_up` also counts being woken by a projectile, which the achievement doesn't.
"""

from collections.abc import Sequence

import numpy as np

from ops.envs.craftax.layout import AHEAD, PROJECTILES, Layout

# As stored, this is less than the step from 98 to 99 of a material, and more than float16's rounding.
_SMALLEST_CHANGE = 0.002

_BLOCKS_BY_MATERIAL = {
    "wood": ("tree", "fire_tree", "ice_shrub"),
    "stone": ("stone", "stalagmite"),
    "coal": ("coal",),
    "iron": ("iron",),
    "diamond": ("diamond",),
    "sapphire": ("sapphire",),
    "ruby": ("ruby",),
    "sapling": (),  # grass gives one by luck, and stays as it is
}
_DRINKABLE_BLOCKS = ("water", "fountain")


def event_names(layout: Layout, action_names: Sequence[str]) -> tuple[str, ...]:
    """Return the names of a game's events, in the order of the columns of `find_events`."""
    no_observations = np.zeros((0, layout.size), np.float32)
    no_steps = _Steps(layout, action_names, no_observations, np.zeros(0, int), no_observations)
    return tuple(_flags_by_event(no_steps))


def find_events(
    layout: Layout, action_names: Sequence[str], before: np.ndarray, actions: np.ndarray, after: np.ndarray
) -> np.ndarray:
    """Return (N, events) flags for what happened in N steps, from (N,) actions and (N, layout.size) observations.

    A step has no events if either of its observations is all zeros. Columns past the layout's are ignored.
    """
    steps = _Steps(layout, action_names, before, actions, after)
    flags = np.array(list(_flags_by_event(steps).values()))
    return np.ascontiguousarray((flags & steps.is_played).T)


class _Steps:
    """`_Steps` holds the little that events need of N steps, which is the player's values and the tile that it faces.

    Each of its dictionaries gives (N,) flags by name.
    """

    def __init__(
        self, layout: Layout, action_names: Sequence[str], before: np.ndarray, actions: np.ndarray, after: np.ndarray
    ) -> None:
        self.layout = layout
        self.took = _by_name(action_names, actions[:, None] == np.arange(len(action_names)))

        value_names = [value.name for value in layout.values]
        values_before = before[:, layout.map_size : layout.size].astype(np.float32)
        values_after = after[:, layout.map_size : layout.size].astype(np.float32)
        changes = values_after - values_before
        has_fallen = changes < -_SMALLEST_CHANGE
        self.rose = _by_name(value_names, changes > _SMALLEST_CHANGE)
        self.fell = _by_name(value_names, has_fallen)
        self.spent_something = has_fallen[:, layout.columns_of["inventory"]].any(axis=1)

        # The game ignores the action of a player who sleeps or rests.
        inactive_columns = [column for column, name in enumerate(value_names) if name in ("is_sleeping", "is_resting")]
        self.did_do = self.took["do"] & ~values_before[:, inactive_columns].any(axis=1)

        direction_columns = layout.columns_of["direction"]
        directions = values_before[:, direction_columns]
        self.is_played = directions.any(axis=1) & values_after[:, direction_columns].any(axis=1)

        # `do` neither moves nor turns the player, so the same tile is faced afterwards.
        tiles_ahead = np.array([layout.places.index(place) for place in AHEAD.values()])
        faced_tiles = tiles_ahead[directions.argmax(axis=1)]
        bits_before = _bits_of_tiles(before, faced_tiles, layout)
        bits_after = _bits_of_tiles(after, faced_tiles, layout)
        bits_hit = bits_before & self.did_do[:, None]
        self.hit = _by_name(layout.channels, bits_hit)
        self.removed = _by_name(layout.channels, bits_hit & ~bits_after)


def _by_name(names: Sequence[str], flags: np.ndarray) -> dict[str, np.ndarray]:
    """Split (N, names) flags into their columns."""
    return dict(zip(names, np.ascontiguousarray(flags.T), strict=True))


def _bits_of_tiles(observations: np.ndarray, tiles: np.ndarray, layout: Layout) -> np.ndarray:
    """Return the (N, tile_size) bits of one tile in each observation, without reading the rest of its map."""
    maps = observations[:, : layout.map_size].reshape(len(observations), layout.tiles, layout.tile_size)
    return maps[np.arange(len(observations)), tiles] != 0


def _flags_by_event(steps: _Steps) -> dict[str, np.ndarray]:
    """Return (N,) flags for each of the game's events."""
    attacks = _attacks(steps)
    has_attacked = np.any(list(attacks.values()), axis=0)

    events = _collecting(steps, has_attacked)
    for action, is_taken in steps.took.items():
        # These cost something exactly when they succeed, even if there is no room for what they make.
        if action.startswith(("place_", "make_")):
            events[action] = is_taken & steps.spent_something
    events.update(attacks)

    events["eat_plant"] = steps.hit["ripe_plant"]
    events["eat_food"] = steps.rose["food"]
    events["lose_health"] = steps.fell["health"]
    events["fall_asleep"] = steps.rose["is_sleeping"]
    events["wake_up"] = steps.fell["is_sleeping"]
    if "descend" in steps.took:
        events.update(_events_of_the_full_game(steps))
    return events


def _attacks(steps: _Steps) -> dict[str, np.ndarray]:
    """Return (N,) flags for an attack on each kind of animal and monster."""
    events = {}
    for creature in steps.layout.creatures:
        is_projectile = creature.removesuffix("_player") in PROJECTILES
        if not is_projectile and not creature.startswith("unused_"):
            events[f"attack_{creature}"] = steps.hit[creature]
    return events


def _collecting(steps: _Steps, has_attacked: np.ndarray) -> dict[str, np.ndarray]:
    """Return (N,) flags for collecting each material, and for drinking.

    The amount tells of what is mined in the dark or found in a chest. The faced block tells when the amount is full.
    """
    events = {}
    for material, blocks in _BLOCKS_BY_MATERIAL.items():
        if material not in steps.rose:  # Classic has no gems
            continue
        has_collected = steps.did_do & steps.rose[material]
        for block in blocks:
            if block in steps.removed:
                has_collected |= steps.removed[block]
        events[f"collect_{material}"] = has_collected

    has_drunk = steps.did_do & steps.rose["drink"]
    for block in _DRINKABLE_BLOCKS:
        if block in steps.hit:
            has_drunk |= steps.hit[block] & ~has_attacked  # a creature in the water takes the blow
    events["collect_drink"] = has_drunk
    return events


def _events_of_the_full_game(steps: _Steps) -> dict[str, np.ndarray]:
    """Return (N,) flags for the events of floors, chests, bows, potions, magic and attributes."""
    potions_drunk = [has_fallen for name, has_fallen in steps.fell.items() if name.startswith("potion_")]
    events = {
        "descend": steps.rose["floor"],
        "ascend": steps.fell["floor"],
        "open_chest": steps.removed["chest"],
        "fire_bow": steps.fell["arrows"],
        "drink_potion": np.any(potions_drunk, axis=0),
    }
    for spell in ("fireball", "iceball"):
        events[f"learn_{spell}"] = steps.rose[f"learned_{spell}"]
        events[f"cast_{spell}"] = steps.took[f"cast_{spell}"] & steps.fell["mana"]
    for equipment in ("sword", "armour", "bow"):
        events[f"enchant_{equipment}"] = steps.took[f"enchant_{equipment}"] & steps.spent_something
    for attribute in ("dexterity", "strength", "intelligence"):
        events[f"level_up_{attribute}"] = steps.rose[attribute]
    return events
