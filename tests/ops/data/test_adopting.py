"""Files that would be misread as the experiment's game are refused, and those that fit are stored as it stores them."""

import gymnasium
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from pipeline import BadInput
from tests.helpers import build
from tests.ops.data.imports import games
from tests.ops.data.imports.minari_files import stored


def save(observations, **changes):
    """Write one episode of one environment."""
    steps = len(observations)
    columns = {"action": np.zeros(steps), "reward": np.ones(steps), "done": np.arange(steps) == steps - 1}
    np.savez("a.npz", obs=observations, **columns | changes)


@pytest.fixture
def adopted(cli, tmp_path):
    def adopted(game):
        reply = cli("import", "a.npz", "--name=mine", "--num-envs=1")
        assert reply.status == 0, reply.err
        name = game if "-v" in game else f"{games.__file__}:{game}"
        settings = [f"env={{name: '{name}', time_limit: null}}", "dataset={imported: mine, labelled: false}"]
        built = build(tmp_path / ".craftline", *settings, "awr.arms=[baseline]", until="trajectories")
        [episode] = stored([built["trajectories[0]"].path])
        return episode.observations[:-1]

    return adopted


def first_observations(game):
    return np.stack([getattr(games, game)().reset(seed=seed)[0] for seed in range(3)])


@pytest.mark.parametrize("game", ["Dot", "Mask"])
def test_frames_of_bytes_are_scaled_as_the_live_games_are_however_dark(adopted, game):
    frames = first_observations(game)
    save(frames)
    assert np.array_equal(adopted(game), frames.astype(np.float32) / 255)


def test_frames_are_not_scaled_for_a_game_whose_own_are_not(adopted):
    save(first_observations("FloatDot"))
    with pytest.raises(BadInput, match="floats up to 255"):
        adopted("FloatDot")


def test_a_grid_with_its_channels_first_is_not_reshaped(adopted):
    save(first_observations("Grid").transpose(0, 3, 1, 2))
    with pytest.raises(BadInput, match=r"shape \(3, 5, 7\).*\(5, 7, 3\)"):
        adopted("Grid")


@pytest.mark.parametrize("shape", [(3, 5, 7, 3), (3, 105)])
def test_a_grid_may_be_in_its_own_shape_or_flat(adopted, shape):
    save(first_observations("Grid").reshape(shape))
    assert np.array_equal(adopted("Grid"), first_observations("Grid").reshape(3, -1))


@pytest.mark.parametrize("observations", [np.array([0, -1, 2]), np.ones((3, 16)), np.eye(3, 16) / 2])
def test_observations_that_are_no_choice_of_the_games_are_refused(adopted, observations):
    save(observations)
    with pytest.raises(BadInput, match=r"is not from env\.name"):
        adopted("FrozenLake-v1")


def test_episodes_that_were_joined_across_time_outs_are_refused(adopted):
    save(np.zeros(150, int))
    with pytest.raises(BadInput, match=r"150 steps, and env\.name stops at 100"):
        adopted("FrozenLake-v1")


@pytest.mark.parametrize("key", ["timeouts", "truncations"])
def test_time_outs_under_another_name_are_not_ignored(cli, key):
    save(np.zeros((4, 2)), **{key: [0, 1, 0, 0]})
    reply = cli("import", "a.npz", "--name=mine", "--num-envs=1")
    assert (reply.status, f"Rename {key} to truncated" in reply.err) == (2, True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("shape", "cause"), [((3, 63, 63), "from an unknown game"), ((63, 63, 3), "not from 0 to 1")])
def test_minari_frames_of_craftaxs_size_in_another_form_are_not_taken_for_its_own(
    cli, tmp_path, monkeypatch, shape, cause
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    episode = EpisodeBuffer(
        observations=np.full((2, *shape), 200, np.float32), actions=[0], rewards=[0], terminations=[1], truncations=[0]
    )
    spaces = {
        "observation_space": gymnasium.spaces.Box(0, 255, shape, np.float32),
        "action_space": gymnasium.spaces.Discrete(17),
    }
    minari.create_dataset_from_buffers("frames-v0", [episode], **spaces)
    errors = cli("import", "minari", "--name=mine").err
    settings = [
        "dataset={imported: mine, labelled: false}",
        "awr.arms=[baseline]",
        "env.name=Craftax-Classic-Pixels-v1",
    ]
    errors += cli("status", "smoke", *(f"--set={setting}" for setting in settings)).err
    assert cause in errors
