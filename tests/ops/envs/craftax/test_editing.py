import jax
import numpy as np
import pytest

from ops.envs.craftax.constants import game_constants
from ops.envs.craftax.editing import Put, Remove, SetValue, Turn, edit_observation, parse_edits
from ops.envs.craftax.game import CraftaxGame
from ops.envs.craftax.layout import layout_of
from ops.envs.loading import load_environment
from ops.envs.settings import CLASSIC, FULL, EnvSettings
from ops.envs.worlds import JaxVectorEnv
from ops.randomness import key_for
from pipeline import BadInput


@pytest.mark.parametrize("name", [CLASSIC, pytest.param(FULL, marks=pytest.mark.slow)])
def test_an_edit_gives_what_the_game_shows_for_the_same_change_in_its_state(name):
    game, constants = CraftaxGame(name), game_constants(name)
    # Other tests make their worlds this way too, so the game's reset is compiled only once.
    worlds = JaxVectorEnv(load_environment(EnvSettings(name=name), {}), [key_for("test")])
    [before] = worlds.observations
    state = jax.tree.map(lambda leaves: leaves[0], worlds.batch.states.world)
    row, col = state.player_position
    level, kind = ((), "zombies") if name == CLASSIC else ((0,), "melee_mobs")
    mobs, first = getattr(state, kind), (*level, 0)
    state = state.replace(
        player_health=2,
        player_direction=constants.Action.RIGHT.value,
        inventory=state.inventory.replace(stone=7),
        map=state.map.at[(*level, row + 2, col - 1)].set(constants.BlockType.STONE.value),
        **{
            kind: mobs.replace(
                position=mobs.position.at[first].set(np.array([row, col - 1])), mask=mobs.mask.at[first].set(True)
            )
        },
    )
    edits = ["Health = 2", "direction=right", "stone=7", "stone=2,-1", "zombie=left"]
    after = edit_observation(before, edits, layout_of(name))
    np.testing.assert_allclose(after, jax.jit(game.observe)(state), atol=5e-4)  # Classic rounds to float16
    assert np.array_equal(
        edit_observation(after, ["zombie=none"], layout_of(name)),
        edit_observation(before, edits[:-1], layout_of(name)),
    )


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ("helth=1", "Did you mean health"),
        ("health", "whole number from 0 to 99"),
        ("wood=1.5", "whole number"),
        ("wood=nan", "whole number"),
        ("light_level=2", "from 0 to 1"),
        ("zombie=1", "a place is left"),
        ("zombie=0,0", "a place is left"),
        ("cow=9,0", "within 3 rows and 4 columns"),
        ("direction=north", "one of left, right, up, down"),
    ],
)
def test_a_bad_edit_is_refused(edit, words):
    with pytest.raises(BadInput, match=words):
        edit_observation(np.zeros(layout_of(CLASSIC).size), [edit], layout_of(CLASSIC))


def test_edits_are_parsed_in_order_and_in_the_games_own_units():
    assert parse_edits(
        ["Stone = 9", "stone=2,-1", "cow=up", "cow=none", "direction=left"], layout_of(FULL), "edit"
    ) == [
        SetValue("Stone = 9", "stone", 9),
        Put("stone=2,-1", "stone", (2, -1)),
        Put("cow=up", "cow", (-1, 0)),
        Remove("cow=none", "cow"),
        Turn("direction=left", "left"),
    ]


@pytest.mark.parametrize(("field", "opening"), [("edit", "--edit"), ("evaluation.start", "evaluation.start has")])
def test_an_error_names_the_flag_or_the_setting_that_holds_the_edit(field, opening):
    with pytest.raises(BadInput) as caught:
        parse_edits(["health=x"], layout_of(CLASSIC), field)
    assert caught.value.message == f"{opening} health=x: health takes a whole number from 0 to 99."
    assert caught.value.field == field
