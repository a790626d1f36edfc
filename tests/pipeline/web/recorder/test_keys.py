import pytest

from ops.envs.loading import load_environment
from ops.envs.settings import CLASSIC, FULL, EnvSettings
from pipeline.web.recorder.app import keys_by_action


@pytest.mark.parametrize("game", [CLASSIC, FULL])
def test_every_action_of_the_game_has_a_key_of_its_own(game):
    keys = keys_by_action(game)
    assert sorted(keys) == sorted(load_environment(EnvSettings(name=game), {}).spec.action_names)
    assert len(set(keys.values())) == len(keys)
    assert not {"Tab", "Enter", "Escape"} & set(keys.values())  # which move around the page
