import functools
import itertools
import subprocess
import sys
from typing import NamedTuple

import jax
import numpy as np
import pytest

from ops.envs.craftax.constants import enum_names, game_constants
from ops.envs.craftax.editing import edit_observation
from ops.envs.craftax.events import event_names, find_events
from ops.envs.craftax.layout import AHEAD, layout_of
from ops.envs.settings import CLASSIC, FULL
from tests.helpers import ROOT
from tests.ops.envs.craftax import game_states

both_games = pytest.mark.parametrize("game", [CLASSIC, FULL])

MOBS = {  # the name of each type of creature, by the field of the state that holds it
    CLASSIC: {"zombies": ["zombie"], "cows": ["cow"], "skeletons": ["skeleton"]},
    FULL: {field: game_states.FULL_CREATURES[field] for field in ("melee_mobs", "passive_mobs", "ranged_mobs")},
}
# The full game grants these for whatever the inventory holds, so they are checked against its change instead.
FROM_THE_INVENTORY = {
    **{f"collect_{name}": name for name in ("wood", "stone", "coal", "iron", "diamond", "sapphire", "ruby", "sapling")},
    **{f"make_{kind}_{tool}": tool for kind in ("wood", "stone", "iron", "diamond") for tool in ("pickaxe", "sword")},
    "make_arrow": "arrows",
    "make_torch": "torches",
}


class Case(NamedTuple):
    """A `Case` is an action, and the situation in which it is taken."""

    action: str
    block: str = "grass"  # that the player faces
    creature: str | None = None  # on that block
    amount: int = 3  # of everything in the inventory but tools
    tools: int = 0  # their number in Classic, and their level in the full game
    item: str = "none"  # under the player
    is_dark: bool = False
    fields: tuple = ()  # of the state, as (name, value)


def actions_of(game):
    return enum_names(game_constants(game).Action)


def cases_for(game):
    blocks = layout_of(game).blocks[2:]
    actions = actions_of(game)
    creatures = list(itertools.chain(*MOBS[game].values()))
    tired = (("player_energy", 3),)
    asleep = (*tired, ("is_sleeping", True))
    hungry = (("player_food", 2), ("player_drink", 2))

    cases = [Case("do", block, tools=tools, fields=hungry) for block in blocks for tools in (0, 4)]
    cases += [Case(action, amount=amount, fields=tired) for action in actions for amount in (0, 3)]
    cases += [Case(action, "stone", tools=4) for action in actions]
    cases += [Case("do", "path", creature, fields=hungry) for creature in creatures]
    cases += [Case("do")] * 40  # one in ten finds a sapling
    cases += [Case("do", "water"), Case("do", "water", "cow"), Case("place_stone", creature="cow")]
    cases += [Case("do", "path", "cow", tools=4, fields=hungry), Case("noop", "path", "zombie", fields=asleep)]
    cases += [Case("do", block, fields=asleep) for block in ("tree", "water", "ripe_plant")]
    cases += [Case("do", "path", "cow", fields=asleep), Case("place_table", fields=asleep)]
    cases += [Case("noop", fields=(("is_sleeping", True),))]
    if game == CLASSIC:
        cases += [Case("do", block, amount=9, tools=9) for block in ("tree", "stone", "coal", "iron", "diamond")]
        cases += [Case(action, tools=9) for action in actions if action.startswith("make_")]
        return cases

    on_the_second_floor = (("player_level", 1),)
    cases += [Case("descend", item="ladder_down"), Case("ascend", item="ladder_up", fields=on_the_second_floor)]
    cases += [Case("do", block, tools=1, is_dark=True, fields=hungry) for block in ("stone", "coal", "water")]
    cases += [Case("do", "water", fields=(("is_resting", True), ("player_health", 3)))]
    cases += [Case("do", "chest")] * 8
    cases += [Case(f"enchant_{thing}", "enchantment_table_ice", tools=1) for thing in ("sword", "armour", "bow")]
    cases += [Case("read_book", fields=(("learned_spells", known),)) for known in ((True, False), (False, True))]
    cases += [Case(f"cast_{spell}", fields=(("learned_spells", True),)) for spell in ("fireball", "iceball")]
    cases += [Case(action, fields=(("player_xp", 1),)) for action in actions if action.startswith("level_up")]
    return cases


def state_for(game, case, direction):
    """Prepare a state with no achievements, in which the player has a table and a furnace beside it."""
    layout = layout_of(game)
    state = jax.tree.map(np.array, game_states.first_state(game))
    for name, value in (*case.fields, ("player_direction", actions_of(game).index(direction))):
        getattr(state, name)[...] = value
    for name, amount in vars(state.inventory).items():
        is_tool = name.endswith(("pickaxe", "sword"))
        amount[...] = case.tools if is_tool else case.amount

    floor = () if game == CLASSIC else (int(state.player_level),)
    row, col = state.player_position
    faced = state.player_position + AHEAD[direction]
    state.map[(*floor, row - 1, col - 1)] = layout.blocks.index("crafting_table")
    state.map[(*floor, row + 1, col + 1)] = layout.blocks.index("furnace")
    state.map[(*floor, *faced)] = layout.blocks.index(case.block)
    if game == FULL:
        state.inventory.armour[...] = min(case.tools, 2)
        state.inventory.bow[...] = 1
        state.item_map[(*floor, row, col)] = layout.items.index(case.item)
        state.light_map[floor] = 0 if case.is_dark else 1

    for field, names in MOBS[game].items():
        if case.creature in names:
            mobs, slot = getattr(state, field), (*floor, -1)
            mobs.position[slot], mobs.mask[slot], mobs.health[slot] = faced, True, 3
            state.mob_map[(*floor, *faced)] = True
            if game == FULL:
                mobs.type_id[slot] = names.index(case.creature)
    return state


def true_events(game, case, before, after):
    """Read a step's events from the game's achievements, and from its state where it has none for them."""
    achievements = enum_names(game_constants(game).Achievement)
    truth = dict(zip(achievements, after.achievements, strict=True))
    truth["eat_food"] = after.player_food > before.player_food
    truth["lose_health"] = after.player_health < before.player_health
    truth["fall_asleep"] = after.is_sleeping and not before.is_sleeping
    for field in MOBS[game]:
        if (getattr(after, field).health < getattr(before, field).health)[getattr(before, field).mask].any():
            truth[f"attack_{case.creature}"] = True

    if game == FULL:
        for event, name in FROM_THE_INVENTORY.items():
            has_more = getattr(after.inventory, name) > getattr(before.inventory, name)
            truth[event] = has_more and (event.startswith("collect_") or event == case.action)
        truth["descend"] = after.player_level > before.player_level
        truth["ascend"] = after.player_level < before.player_level
        truth["enchant_bow"] = after.bow_enchantment != before.bow_enchantment
        for name in ("dexterity", "strength", "intelligence"):
            truth[f"level_up_{name}"] = getattr(after, f"player_{name}") > getattr(before, f"player_{name}")
    return {event for event, has_happened in truth.items() if has_happened}


@pytest.mark.slow
@both_games
def test_events_agree_with_the_games_own_achievements_and_state(game):
    layout, cases = layout_of(game), cases_for(game)
    states = [state_for(game, case, direction) for case, direction in zip(cases, itertools.cycle(AHEAD))]
    steps = game_states.step_each(game, states, [case.action for case in cases])
    before = np.stack([game_states.observe(game, state) for state in states])
    after = np.stack([step.observation for step in steps])
    actions = np.array([actions_of(game).index(case.action) for case in cases])

    names = event_names(layout, actions_of(game))
    flags = find_events(layout, actions_of(game), before, actions, after)
    for case, state, step, found in zip(cases, states, steps, flags, strict=True):
        assert set(itertools.compress(names, found)) == true_events(game, case, state, step.state) & set(names), case
    assert list(itertools.compress(names, ~flags.any(axis=0))) == []  # so each event was put to the test

    rounded = find_events(layout, actions_of(game), before.astype(np.float16), actions, after)
    np.testing.assert_array_equal(rounded, flags)


def events_between(game, edits_before, action, edits_after):
    layout = layout_of(game)
    edit = functools.partial(edit_observation, layout=layout)
    before = edit(np.zeros(layout.size + 3), ["direction=left", *edits_before])  # with columns past the layout's
    after = edit(before, edits_after)
    [flags] = find_events(
        layout, actions_of(game), before[None], np.array([actions_of(game).index(action)]), after[None]
    )
    return set(itertools.compress(event_names(layout, actions_of(game)), flags))


@pytest.mark.parametrize(
    ("game", "before", "action", "after", "expected"),
    [
        (CLASSIC, ["wood=9", "tree=left"], "do", ["grass=left"], {"collect_wood"}),
        (CLASSIC, ["tree=left"], "left", ["grass=left"], set()),
        (CLASSIC, ["drink=9", "water=left", "arrow=left"], "do", [], {"collect_drink"}),
        (CLASSIC, ["water=left", "is_sleeping=1"], "do", [], set()),
        (CLASSIC, ["food=5", "drink=5"], "place_table", ["food=4", "drink=4"], set()),
        (FULL, ["wood=99", "fire_tree=left"], "do", ["fire_grass=left"], {"collect_wood"}),
        (FULL, ["stone=98"], "do", ["stone=99"], {"collect_stone"}),
        (FULL, ["water=left", "lizard=left", "health=9"], "do", ["health=8.6"], {"attack_lizard", "lose_health"}),
    ],
)
def test_a_step_has_the_events_that_its_observations_show(game, before, action, after, expected):
    assert events_between(game, before, action, after) == expected


@both_games
def test_a_step_to_or_from_an_idle_slot_has_no_events(game):
    layout = layout_of(game)
    idle = np.zeros(layout.size, np.float32)
    playing = edit_observation(idle, ["direction=left", "health=9", "food=9", "wood=2", "tree=left"], layout)
    before, after = np.stack([idle, playing, idle]), np.stack([idle, idle, playing])
    flags = find_events(layout, actions_of(game), before, np.full(3, actions_of(game).index("do")), after)
    assert flags.shape == (3, len(event_names(layout, actions_of(game))))
    assert flags.dtype == bool
    assert not flags.any()


def test_classic_has_an_event_for_each_achievement_but_those_for_kills():
    names = set(event_names(layout_of(CLASSIC), actions_of(CLASSIC)))
    achievements = set(enum_names(game_constants(CLASSIC).Achievement))
    assert achievements - names == {"eat_cow", "defeat_zombie", "defeat_skeleton"}
    attacks = {"attack_cow", "attack_zombie", "attack_skeleton"}
    assert names - achievements == {*attacks, "eat_food", "lose_health", "fall_asleep"}


def test_reading_events_and_edits_does_not_import_jax():
    code = "import sys, ops.envs.craftax.events, ops.envs.craftax.editing; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
