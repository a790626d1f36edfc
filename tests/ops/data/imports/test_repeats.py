"""A source that has grown or changed since it was imported adds no step twice."""

import shutil

import gymnasium
import minari
import numpy as np
import pytest

from tests.ops.data.imports.minari_files import play, stored
from tests.pipeline.commands.old_files import ENVS, STEPS, arrays_of, episodes_in, health_labels, real_play, save

pytestmark = [pytest.mark.usefixtures("root"), pytest.mark.filterwarnings("ignore::UserWarning")]


def cartpole(seeds, form="hdf5"):
    return play(gymnasium.make("CartPole-v1", 15), seeds, data_format=form)


def take_in(cli, *arguments):
    reply = cli("import", *arguments, "--name=mine", "--json")
    assert reply.status == 0, reply.err
    return reply.json


def assert_same_episodes(document, dataset):
    for ours, theirs in zip(stored(document["paths"]), dataset, strict=True):
        assert np.array_equal(ours.observations, theirs.observations)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["hdf5", "arrow"])
def test_a_minari_dataset_that_grew_adds_only_its_new_episodes(cli, root, form):
    dataset = cartpole(range(20), form).create_dataset("played-v0")
    first = take_in(cli, root, "--shard-steps=100")
    cartpole(range(20, 25), form).add_to_dataset(dataset)
    second = take_in(cli, root)
    assert (second["episodes"], second["new_shards"], second["paths"][:-1]) == (25, 1, first["paths"])

    cartpole([25], form).add_to_dataset(dataset)
    assert_same_episodes(take_in(cli, root), dataset)


def test_a_minari_dataset_that_was_moved_and_described_adds_nothing(cli, root, tmp_path):
    dataset = cartpole(range(3)).create_dataset("played-v0")
    first = take_in(cli, root)
    dataset.storage.update_metadata({"description": "Random play."})
    assert take_in(cli, shutil.move(root, tmp_path / "moved"))["paths"] == first["paths"]


def test_a_combined_minari_dataset_adds_only_what_its_parts_lack(cli, root):
    parts = [cartpole(range(start, start + 3)).create_dataset(f"part{start}-v0") for start in (0, 3, 6)]
    minari.combine_datasets(parts, "all-v0")
    document = take_in(cli, root / "all-v0", root / "part3-v0")
    starts = sorted(episode.observations[0].tolist() for episode in stored(document["paths"]))
    assert starts == sorted(episode.observations[0].tolist() for part in parts for episode in part)


def test_episodes_that_are_alike_by_chance_are_all_kept(cli, root):
    cartpole([0, 1, 1, 2]).create_dataset("first-v0")
    take_in(cli, root)
    cartpole([1, 0, 3]).create_dataset("second-v0")
    assert take_in(cli, root)["episodes"] == 7


@pytest.mark.parametrize("seeds", [range(3), range(10, 14), [0, 1, 9, 3, 4]], ids=["shrunk", "other", "edited"])
def test_a_minari_dataset_that_was_replaced_is_not_mixed_with_its_earlier_self(cli, root, seeds):
    cartpole(range(4)).create_dataset("played-v0")
    take_in(cli, root)
    shutil.rmtree(root / "played-v0")
    dataset = cartpole(seeds).create_dataset("played-v0")
    reply = cli("import", root, "--name=mine")
    assert (reply.status, "has changed since" in reply.err, "remove-import mine" in reply.err) == (2, True, True)

    cli("remove-import", "mine")
    assert_same_episodes(take_in(cli, root), dataset)


def save_steps(path, numbers):
    """Write one file with the steps of several of the old scripts' files."""
    parts = [arrays_of(real_play(), number) for number in numbers]
    np.savez(path, **{key: np.concatenate([part[key] for part in parts]) for key in parts[0]})
    return path


def test_an_npz_file_that_grew_adds_only_its_new_steps(cli, tmp_path):
    for count in (2, 5, 6):
        document = take_in(cli, save_steps(tmp_path / "buffer.npz", range(count)))
    game = real_play()
    expected = [episode for numbers in ([0, 1], [2, 3, 4], [5]) for episode in episodes_in(game, numbers)]
    found = [episode.log_probs.tolist() for episode in stored(document["paths"])]
    assert found == [game.log_prob[steps, env].tolist() for env, steps in expected]


def test_snapshots_of_one_growing_buffer_give_each_step_once(cli, tmp_path):
    snapshots = [save_steps(tmp_path / f"buffer_{count}.npz", range(count)) for count in (1, 2, 3)]
    assert take_in(cli, *snapshots)["steps"] == 3 * STEPS * ENVS


def test_an_npz_file_that_was_only_saved_again_adds_nothing(cli, tmp_path):
    first = take_in(cli, save(tmp_path / "old", real_play(), [0, 1]))
    save(tmp_path / "old", real_play(), [0, 1], return_to_go=real_play().reward)
    assert take_in(cli, tmp_path / "old")["paths"] == first["paths"]


def test_an_npz_file_with_corrected_rewards_is_not_mixed_with_its_earlier_self(cli, tmp_path):
    folder = save(tmp_path / "old", real_play(), [0, 1])
    take_in(cli, folder)
    save(folder, real_play(), [1], reward=real_play().reward + 1)
    reply = cli("import", folder, "--name=mine", "--json")
    assert (reply.status, reply.json["error"]["file"]) == (2, str(folder / "trajectories_batch_000001.npz"))
    assert "remove-import mine" in reply.err


def test_a_labelled_copy_is_not_imported_beside_its_original(cli, tmp_path):
    runs = tmp_path / "runs"
    runs.mkdir()
    save(runs / "raw", real_play(), [0])
    save(runs / "labelled", real_play(), [0], hidden_state=health_labels(real_play()))
    reply = cli("import", runs, "--name=mine")
    assert (reply.status, "with other hidden states or texts" in reply.err) == (2, True)
    assert take_in(cli, runs, "--no-hidden-states")["steps"] == STEPS * ENVS
