import numpy as np
import pytest

from ops.envs.craftax.constants import enum_names, game_constants
from ops.envs.craftax.layout import layout_of
from ops.envs.craftax.scenes import describe_changes
from ops.envs.settings import CLASSIC, FULL


def described(game, states, actions):
    layout, names = layout_of(game), enum_names(game_constants(game).Action)
    values = []
    for state in states:
        values.append([state.get(value.name, 0) ** (1 / value.power) / value.scale for value in layout.values])
    observations = np.hstack([np.zeros((len(states), layout.map_size)), values])
    return describe_changes(game, observations, np.array(list(map(names.index, actions))))


@pytest.mark.parametrize("game", [CLASSIC, FULL])
def test_a_clip_is_described_by_each_change_even_one_that_it_undoes(game):
    states = [{"wood": 1, "health": 9}, {"wood": 2, "health": 7}, {"health": 7, "drink": 1}]
    assert described(game, states, ["do", "place_table"]) == "drank water, gained wood, lost health, placed a table"


@pytest.mark.parametrize("game", [CLASSIC, FULL])
def test_growing_hungry_and_a_failed_attempt_are_not_changes(game):
    assert described(game, [{"food": 9, "light_level": 1}, {"food": 8}], ["place_table"]) == "did nothing"
