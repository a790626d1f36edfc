import functools
import re

import jax
import numpy as np
import pytest
from craftax.craftax import renderer as full_renderer
from craftax.craftax_classic import renderer as classic_renderer

from ops.envs.craftax.layout import layout_of
from ops.envs.craftax.scenes import describe
from ops.envs.settings import CLASSIC, FULL
from pipeline import BadInput
from tests.ops.envs.craftax import game_states

GAMES = {
    FULL: (game_states.random_full, game_states.full_truth, full_renderer),
    CLASSIC: (game_states.random_classic, game_states.classic_truth, classic_renderer),
}
both_games = pytest.mark.parametrize("game", GAMES)


@functools.cache
def sample(game):
    """Random states, and the observations that the game's own renderer makes of them."""
    make, _, renderer = GAMES[game]
    blank, generator = game_states.blank_state(game), np.random.default_rng(0)
    states, render = [make(blank, generator) for _ in range(400)], jax.jit(renderer.render_craftax_symbolic)
    return states, np.stack([render(state) for state in states])


def as_set(things):
    return {(thing["name"], thing["row"], thing["col"]) for thing in things}


@both_games
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_decoder_agrees_with_the_games_own_state(game, dtype):
    states, observations = sample(game)
    for state, scene in zip(states, describe(observations.astype(dtype), layout_of(game)), strict=True):
        blocks, items, creatures, inventory, status = GAMES[game][1](state)
        assert (as_set(scene.blocks), as_set(scene.items), as_set(scene.creatures)) == (blocks, items, creatures)
        assert scene.inventory == inventory
        plain = {name: np.asarray(value).item() for name, value in status.items()}
        assert scene.status == pytest.approx(plain, abs=0.01)


def test_the_random_states_cover_every_floor_block_item_and_creature():
    truths = [game_states.full_truth(state) for state in sample(FULL)[0]]
    blocks, items, creatures = ({thing[0] for truth in truths for thing in truth[part]} for part in range(3))
    assert (len(blocks), len(items), len(creatures)) == (37, 4, 19 + 16)
    assert {truth[4]["floor"] for truth in truths} == set(range(9))
    assert len({thing[0] for state in sample(CLASSIC)[0] for thing in game_states.classic_truth(state)[2]}) == 4


@pytest.mark.slow
def test_creature_names_are_those_of_craftaxs_text_renderer():
    blank = game_states.blank_state(FULL)
    lit = blank.replace(light_map=blank.light_map + 1, player_position=np.array([20, 20]), player_direction=1)
    render, kinds = jax.jit(full_renderer.render_craftax_symbolic), ("melee_mobs", "passive_mobs", "ranged_mobs")
    for type_id in range(8):
        mobs = {}
        for col, field in enumerate(kinds):
            slots = getattr(lit, field)
            mobs[field] = slots.replace(
                position=slots.position + np.array([18, 21 + col]),
                mask=slots.mask | True,
                type_id=slots.type_id + type_id % len(game_states.FULL_CREATURES[field]),
            )
        state = jax.device_put(lit.replace(**mobs))
        theirs = re.findall(r"(-?\d), (-?\d): ([A-Z][\w ]+) on", full_renderer.render_craftax_text(state))
        [scene] = describe(np.array(render(state))[None], layout_of(FULL))
        assert len(theirs) == 3
        assert as_set(scene.creatures) == {(n.lower().replace(" ", "_"), int(r), int(c)) for c, r, n in theirs}


def read_listing(text, heading):
    line = re.search(rf"^{heading}: (.*)\.$", text, re.MULTILINE)
    return {
        (name.replace(" ", "_"), int(row), int(col))
        for name, places in re.findall(r"(\w[\w ]*?)((?: \(-?\d,-?\d\))+)", line[1] if line else "")
        for row, col in re.findall(r"(-?\d),(-?\d)", places)
    }


@both_games
def test_the_whole_map_can_be_read_back_from_the_text(game):
    layout = layout_of(game)
    for scene in describe(sample(game)[1], layout):
        listed = read_listing(scene.text, "Blocks")
        rest = re.search(r"all (?:else )?([\w ]+)\.$", scene.text)[1].replace(" ", "_")
        ground = listed | {(rest, *place) for place in set(layout.places) - {thing[1:] for thing in listed}}
        assert {thing for thing in ground if thing[0] != "unlit"} == as_set(scene.blocks)
        assert read_listing(scene.text, "Creatures") == as_set(scene.creatures)
        assert read_listing(scene.text, "Items") == as_set(scene.items)


@both_games
def test_every_inventory_and_status_value_shows_in_both_texts(game):
    layout = layout_of(game)
    observations = np.zeros((len(layout.values) + 1, layout.size), np.float32)
    observations[1:, layout.map_size :] = np.eye(len(layout.values))
    scenes = describe(observations, layout)
    assert len({scene.text for scene in scenes}) == len({scene.brief for scene in scenes}) == len(scenes)


@both_games
def test_the_brief_text_names_the_nearest_of_each_creature(game):
    for scene in describe(sample(game)[1], layout_of(game)):
        nearest = {}
        for thing in sorted(scene.creatures, key=lambda thing: abs(thing["row"]) + abs(thing["col"])):
            nearest.setdefault(thing["name"].replace("_", " "), (thing["row"], thing["col"]))
        entries = scene.brief.partition("Nearest: ")[2].removesuffix(".").split(", ")
        for name, (row, col) in nearest.items():
            moves = [(-row, "up"), (row, "down"), (-col, "left"), (col, "right")]
            assert f"{name} {' '.join(f'{n} {way}' for n, way in moves if n > 0) or 'here'}" in entries


def test_equipment_is_put_into_words():
    blank = game_states.blank_state(FULL)
    inventory = blank.inventory.replace(wood=17, sword=3, bow=1, pickaxe=4, armour=np.array([2, 0, 0, 1]))
    state = blank.replace(inventory=inventory, sword_enchantment=1, armour_enchantments=np.array([0, 0, 0, 2]))
    [scene] = describe(np.array(jax.jit(full_renderer.render_craftax_symbolic)(state))[None], layout_of(FULL))
    assert scene.text.splitlines()[1:3] == [
        "Inventory: wood 17.",
        "Equipment: diamond pickaxe, iron sword with fire enchantment, bow, diamond helmet, "
        "iron boots with ice enchantment.",
    ]


@pytest.mark.parametrize(("columns", "value"), [(5, 0.5), (slice(0, 2), 1), (-1, np.nan)])
def test_what_is_not_an_observation_is_refused(columns, value):
    observations = sample(CLASSIC)[1][:3].copy()
    observations[2, columns] = value
    with pytest.raises(BadInput, match="Observation 2"):
        describe(observations, layout_of(CLASSIC))
