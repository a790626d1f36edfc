import jax
import numpy as np
import pytest

from ops.envs.craftax.constants import game_constants
from ops.envs.craftax.editing import edit_observation
from ops.envs.craftax.layout import layout_of
from ops.envs.craftax.scenes import describe
from ops.envs.craftax.state_editing import check_edits, edit_state
from ops.envs.settings import CLASSIC, FULL
from pipeline import BadInput
from tests.ops.envs.craftax import game_states

FIELD = "evaluation.start"
both_games = pytest.mark.parametrize("game", [CLASSIC, FULL])
slow = pytest.mark.slow  # whichever test comes first waits for the game to be compiled

MOB_FIELDS = {CLASSIC: ("zombies", "cows", "skeletons"), FULL: ("melee_mobs", "passive_mobs", "ranged_mobs")}
REAL_CREATURES = {
    CLASSIC: ["zombie", "cow", "skeleton"],
    FULL: [name for field in MOB_FIELDS[FULL] for name in game_states.FULL_CREATURES[field]],
}
SET_APART = ("floor", "light_level", "boss_vulnerable", "is_sleeping", "is_resting", "left", "right", "up", "down")


def edited(game, *edits, state=None):
    """Edit a state, or else a new world, whose arrays are read-only so that changing the input would raise."""
    return edit_state(game_states.first_state(game) if state is None else state, edits, game, FIELD)


def meadow(game, **fields):
    """Return a new world that is all grass, and whose arrays can be changed."""
    state = jax.tree.map(np.array, game_states.first_state(game))
    state.map[...] = layout_of(game).blocks.index("grass")
    for name, value in fields.items():
        getattr(state, name)[...] = value
    return state


def scene_of(game, state):
    [scene] = describe(game_states.observe(game, state)[None], layout_of(game))
    return scene


def by_place(things):
    return {(thing["row"], thing["col"]): thing["name"] for thing in things}


def step(game, state, action="noop"):
    [stepped] = game_states.step_each(game, [state], [action])
    return stepped


def on_first_floor(game, part):
    return part if game == CLASSIC else jax.tree.map(lambda leaf: leaf[0], part)


def assert_mob_map_is_right(game, state):
    classes = [on_first_floor(game, getattr(state, field)) for field in MOB_FIELDS[game]]
    tiles = [position.tolist() for mobs in classes for position in mobs.position[mobs.mask]]
    assert sorted(tiles) == np.argwhere(on_first_floor(game, state.mob_map)).tolist()


def edits_of_each_value(game):
    edits = []
    for value in layout_of(game).values:
        if value.name not in SET_APART:
            edits.append([f"{value.name}={1 if value.kind == 'flag' or value.name == 'bow' else 2}"])
    edits += [["direction=left"], ["is_sleeping=true", "energy=3"], ["Wood = 9", "wood=4"]]
    if game == FULL:
        edits += [["pickaxe=4", "sword=4", "wood=99"], ["ladder_open=0"], ["is_resting=1", "health=2.5"]]
        edits += [["health=13", "strength=5"], ["food=17", "dexterity=5", "mana=21", "intelligence=5"]]
    return edits


@slow
@both_games
def test_an_edited_state_looks_like_the_edited_observation_and_keeps_its_types(game):
    layout, state = layout_of(game), meadow(game)
    blocks = [block for block in layout.blocks[2:] if block != "necromancer_vulnerable"]
    cases = edits_of_each_value(game)
    cases += [[f"{name}=2,-1"] for name in (*blocks, *layout.items[:4])]
    cases += [["water=up", f"{name}=up"] if name == "deep_thing" else [f"{name}=up"] for name in REAL_CREATURES[game]]
    cases += [["cow=left", "zombie=left"], ["cow=left", "cow=3,4", "zombie=up", "cow=none"], ["cow=up", "sand=up"]]

    before = game_states.observe(game, state)
    for edits in cases:
        result = edited(game, *edits, state=state)
        expected = edit_observation(before, edits, layout)
        np.testing.assert_allclose(game_states.observe(game, result), expected, atol=5e-4, err_msg=str(edits))
        assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, state)
        assert [leaf.dtype for leaf in jax.tree.leaves(result)] == [leaf.dtype for leaf in jax.tree.leaves(state)]
        assert_mob_map_is_right(game, result)
    np.testing.assert_array_equal(game_states.observe(game, state), before)


@slow
@both_games
def test_the_first_step_keeps_the_edited_values_and_pays_nothing(game):
    cases = [*edits_of_each_value(game), ["light_level=0.2"]]
    if game == FULL:
        cases += [[f"floor={floor}"] for floor in range(9)]
    states = [edited(game, *edits) for edits in cases]
    steps = game_states.step_each(game, states, ["noop"] * len(cases))
    for edits, state, stepped in zip(cases, states, steps, strict=True):
        before, after = scene_of(game, state), scene_of(game, stepped.state)
        assert stepped.reward == 0, edits
        assert after.inventory == before.inventory, edits
        assert after.status == pytest.approx(before.status, abs=0.02), edits  # the light moves on


@slow
def test_only_the_achievements_that_the_game_would_grant_are_marked():
    states = [edited(FULL, *edits) for edits in edits_of_each_value(FULL) if "is_sleeping=true" not in edits]
    cleared = [state.replace(achievements=np.zeros_like(state.achievements)) for state in states]
    for state, stepped in zip(states, game_states.step_each(FULL, cleared, ["noop"] * len(states)), strict=True):
        np.testing.assert_array_equal(state.achievements, stepped.state.achievements)
    assert not edited(CLASSIC, "wood=3", "wood_pickaxe=1").achievements.any()


@slow
@both_games
def test_an_edit_in_the_middle_of_an_episode_is_not_undone_or_paid_for(game):
    about_to_change = meadow(game, player_recover=25, player_hunger=25, player_thirst=20, player_fatigue=30)
    stepped = step(game, edited(game, "health=2", "food=2", "drink=2", "energy=2", state=about_to_change))
    assert [scene_of(game, stepped.state).status[name] for name in ("health", "food", "drink", "energy")] == [2] * 4

    asleep = meadow(game, is_sleeping=True, player_energy=2)
    assert step(game, edited(game, "energy=9", state=asleep)).reward == 0
    if game == FULL:
        strong = meadow(game, player_strength=5, player_health=13)
        assert step(game, edited(game, "strength=1", state=strong)).reward == 0


@slow
@both_games
def test_the_light_is_set_by_the_time_of_day(game):
    for light_level in (0, 0.3, 0.7, 1):
        state = edited(game, f"light_level={light_level}")
        assert state.light_level == pytest.approx(light_level, abs=0.007)
        assert state.light_level - 0.015 < step(game, state).state.light_level < state.light_level + 0.001


@slow
@both_games
def test_a_new_creature_fights_and_dies_like_any_other(game):
    state = edited(game, "stone=left", "zombie=left", "direction=left")
    assert by_place(scene_of(game, state).blocks)[0, -1] == "path"
    assert step(game, state).reward == pytest.approx(-0.2)  # it strikes at once, for 2 health

    state = edited(game, "stone=0,-2", "stone=1,-1", "stone=-1,-1", state=state)  # so that it stays there
    defeat_zombie = game_constants(game).Achievement.DEFEAT_ZOMBIE.value
    for _ in range(5):  # its health, at 1 for each bare-handed blow
        assert not state.achievements[defeat_zombie]
        state = step(game, state, "do").state
        assert_mob_map_is_right(game, state)
    assert state.achievements[defeat_zombie]


@slow
@both_games
def test_a_full_class_gives_up_its_furthest_creature_that_no_edit_has_put(game):
    state = edited(game, "cow=left", "cow=2,2", "cow=0,2", state=meadow(game))
    result = edited(game, "cow=3,4", "cow=-3,-4", state=state)
    assert by_place(scene_of(game, result).creatures) == {(0, -1): "cow", (3, 4): "cow", (-3, -4): "cow"}
    assert_mob_map_is_right(game, result)


@slow
@both_games
def test_an_empty_slot_on_the_same_tile_does_not_hide_a_new_creature(game):
    state = meadow(game)
    getattr(state, MOB_FIELDS[game][0]).position[...] = state.player_position + np.array([0, 2])
    assert by_place(scene_of(game, edited(game, "zombie=0,2", state=state)).creatures) == {(0, 2): "zombie"}


@slow
def test_a_creature_from_another_floor_stays_what_it_is_and_gets_its_ground():
    state = edited(FULL, "troll=0,3", "lizard=3,0", "zombie=-3,0", "deep_thing=2,2", "water=3,0", state=meadow(FULL))
    assert by_place(scene_of(FULL, state).blocks)[2, 2] == "water"
    after = scene_of(FULL, step(FULL, state).state)
    assert {"troll", "lizard", "zombie", "deep_thing"} <= set(by_place(after.creatures).values())


@slow
@both_games
def test_creatures_are_removed_for_good_but_only_in_view(game):
    state = edited(game, "cow=0,2", "cow=3,0", "cow=0,-4", "zombie=1,1", state=meadow(game))
    state = state.replace(player_position=state.player_position + np.array([-1, 2], np.int32))
    result = edited(game, "cow=none", "stone=2,-1", state=state)  # the stone falls on the zombie
    assert scene_of(game, result).creatures == []
    assert_mob_map_is_right(game, result)

    cows = on_first_floor(game, getattr(result, MOB_FIELDS[game][1]))
    assert cows.mask.sum() == (2 if game == CLASSIC else 1)  # Classic's view is smaller
    after_a_blow = scene_of(game, step(game, result, "do").state)  # which in Classic revives whatever has health
    assert "zombie" not in by_place(after_a_blow.creatures).values()


@slow
@both_games
def test_a_new_plant_ripens_and_one_that_is_replaced_does_not(game):
    state = meadow(game, growing_plants_mask=True)  # no slot is free
    state = edited(game, "plant=left", "plant=right", "sand=right", "ripe_plant=up", "direction=up", state=state)
    eaten = step(game, state, "do")
    assert eaten.reward == 1
    assert by_place(scene_of(game, eaten.state).blocks)[-1, 0] == "plant"

    later = step(game, state.replace(growing_plants_age=state.growing_plants_age + 599)).state
    blocks = by_place(scene_of(game, later).blocks)
    assert (blocks[0, -1], blocks[0, 1]) == ("ripe_plant", "sand")


@slow
@both_games
@pytest.mark.parametrize("corner", [0, -1])
def test_a_place_beyond_the_edge_is_left_out(game, corner):
    state = meadow(game)
    state.player_position[...] = corner % state.map.shape[-1]
    beyond = ("left", "up") if corner == 0 else ("right", "down")
    result = edited(game, f"water={beyond[0]}", f"cow={beyond[1]}", state=state)
    jax.tree.map(np.testing.assert_array_equal, result, state)


def assert_states_match(first, second, *fields):
    for field in fields:
        np.testing.assert_allclose(getattr(first, field), getattr(second, field), atol=1e-6, err_msg=field)


@slow
def test_a_floor_is_reached_as_by_descending_and_before_the_other_edits():
    state = game_states.first_state(FULL)
    for floor in range(2):
        cleared = state.monsters_killed.copy()
        cleared[floor] = max(cleared[floor], 8)
        on_the_ladder = state.replace(player_position=state.down_ladders[floor], monsters_killed=cleared)
        state = step(FULL, on_the_ladder, "descend").state
    fields = ("player_level", "player_position", "player_xp", "achievements", "monsters_killed")
    assert_states_match(edited(FULL, "floor=2"), state, *fields)

    scene = scene_of(FULL, edited(FULL, "bat=left", "xp=0", "ladder_open=1", "floor=2"))
    assert by_place(scene.creatures) == {(0, -1): "bat"}
    assert (scene.status["xp"], scene.status["ladder_open"]) == (0, True)

    assert_states_match(edited(FULL, "floor=0"), game_states.first_state(FULL), *fields)
    assert edited(FULL, "floor=0", state=state).player_position.tolist() == state.down_ladders[0].tolist()


@slow
def test_a_torch_gives_the_light_of_a_real_one_and_other_things_light_their_tile():
    dark = meadow(FULL, light_map=0, player_position=(2, 1))  # the player faces up
    placed = step(FULL, edited(FULL, "torches=1", state=dark), "place_torch").state
    assert_states_match(edited(FULL, "torch=up", state=dark), placed, "light_map", "item_map")
    assert by_place(scene_of(FULL, edited(FULL, "coal=2,2", state=dark)).blocks) == {(2, 2): "coal"}


@slow
def test_a_new_ladder_leads_down_and_back():
    state = edited(FULL, "stone=left", "ladder_down=left")
    ladder = (state.player_position + np.array([0, -1])).tolist()
    floors = []
    for action in ("left", "descend", "ascend"):
        state = step(FULL, state, action).state
        floors.append(state.player_level)
    assert (floors, state.player_position.tolist()) == ([0, 1, 0], ladder)


@slow
@both_games
def test_a_state_of_jax_arrays_can_be_edited(game):
    state = jax.device_put(game_states.first_state(game))
    edits = ("wood=2", "zombie=left", "plant=up")
    jax.tree.map(np.testing.assert_array_equal, edited(game, *edits, state=state), edited(game, *edits))


@pytest.mark.parametrize(
    ("game", "edits", "words"),
    [
        (CLASSIC, ["helth=1"], "Did you mean health"),
        (CLASSIC, ["wood=10"], "wood is at most 9"),
        (CLASSIC, ["health=0"], "would be dead"),
        (CLASSIC, ["floor=1"], "the game has no floor"),
        (CLASSIC, ["arrow=left"], "a projectile needs a direction"),
        (CLASSIC, ["out_of_bounds=left"], "no map has such a block"),
        (CLASSIC, ["is_sleeping=1"], "such as energy=3"),
        (CLASSIC, ["energy=9", "is_sleeping=1"], "at full energy"),
        (CLASSIC, ["skeleton=left", "skeleton=right", "skeleton=up"], "room for only 2"),
        (CLASSIC, [f"plant={row},{col}" for row in (1, 2, 3) for col in range(4)][:11], "only 10 plants"),
        (FULL, ["floor=9"], "floor is at most 8"),
        (FULL, ["pickaxe=5"], "pickaxe is at most 4"),
        (FULL, ["boots_enchantment=3"], "at most 2"),
        (FULL, ["health=10"], "at most 9 with strength=1. Lower it, or also write a higher strength"),
        (FULL, ["dexterity=2", "drink=12"], "at most 11 with dexterity=2"),
        (FULL, ["health=9", "strength=0"], "strength is at least 1"),
        (FULL, ["strength=6"], "strength is at most 5"),
        (FULL, ["is_resting=1"], "such as health=3"),
        (FULL, ["boss_vulnerable=1"], "Write floor=8"),
        (FULL, ["ladder_down_blocked=up"], "ladder_open=0"),
        (FULL, ["fireball_player=up"], "a projectile"),
        (FULL, ["unused_passive_3=up"], "never has such a creature"),
        (FULL, ["floor=1", "ripe_plant=up"], "floor 0 only"),
        (FULL, ["kobold=up", "archer=down"], "would turn one of kobold, archer"),
    ],
)
def test_an_edit_that_the_game_cannot_hold_is_refused_without_a_state(game, edits, words):
    with pytest.raises(BadInput, match=words) as caught:
        edit_state(None, edits, game, FIELD)
    assert caught.value.message.startswith(f"{FIELD} has {edits[-1]}: ")
    assert caught.value.field == FIELD


def test_creatures_that_are_replaced_or_removed_take_no_room():
    edits = ["skeleton=left", "skeleton=left", "skeleton=up", "skeleton=none", "skeleton=right", "skeleton=down"]
    assert len(check_edits(edits, CLASSIC, FIELD)) == len(edits)
    assert len(check_edits(["floor=3", "kobold=up", "archer=down"], FULL, FIELD)) == 3
