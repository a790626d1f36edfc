"""Policies learn on the observations that they are evaluated on, however Minari stored them."""

import json

import minari
import numpy as np
import pytest

from tests.helpers import ROOT, TOY, build
from tests.ops.data.imports import games
from tests.ops.data.imports.minari_files import play, stored

pytestmark = [pytest.mark.usefixtures("root"), pytest.mark.filterwarnings("ignore::UserWarning")]

SEEDS = [0, 1, 2**64 - 1]  # Minari's own are of 64 bits


def on(game):
    return [f"env={{name: '{games.__file__}:{game}', time_limit: null}}", "dataset={imported: mine, labelled: false}"]


def learned_from(tmp_path, game):
    built = build(tmp_path / ".craftline", *on(game), "awr.arms=[baseline]", until="trajectories")
    return stored([artifact.path for name, artifact in built.items() if name.startswith("trajectories")])


def refusal(cli, game):
    settings = [f"--set={setting}" for setting in (*on(game), "awr.arms=[baseline]")]
    reply = cli("backfill", TOY, "--assets=trajectories", *settings)
    assert reply.status != 0
    return reply.err


def assert_exact_frames(episodes, exact):
    for ours, theirs in zip(episodes, exact, strict=True):
        assert np.array_equal(ours.observations, theirs.observations.astype(np.float32) / 255)


def as_written_by(version, dataset):
    """Before 0.5.4, the metadata didn't say how frames are stored: 0.5.3 wrote JPEG, and earlier versions arrays."""
    path = dataset.storage.data_path / "metadata.json"
    about = json.loads(path.read_text()) | {"minari_version": version}
    del about["jpeg_encoding"]
    path.write_text(json.dumps(about))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["hdf5", "arrow"])
@pytest.mark.parametrize(("version", "is_jpeg"), [("0.5.2", False), ("0.5.3", True), (None, True), (None, False)])
def test_an_experiment_learns_from_the_games_exact_frames(cli, root, tmp_path, form, version, is_jpeg):
    exact = play(games.Dot(), SEEDS, jpeg_encoding=False).create_dataset("exact-v0")
    dataset = play(games.Dot(), SEEDS, data_format=form, jpeg_encoding=is_jpeg).create_dataset("played-v0")
    assert np.array_equal(dataset[0].observations, exact[0].observations) != is_jpeg
    if version:
        as_written_by(version, dataset)
    reply = cli("import", root / "played-v0", "--name=mine", "--shard-steps=8")
    assert reply.status == 0, reply.err
    assert_exact_frames(learned_from(tmp_path, "Dot"), exact)


def test_pictures_inside_a_dict_are_recovered_with_the_options_of_their_reset(cli, root, tmp_path):
    exact = play(games.GreyDotInDict(), SEEDS, {"place": 9}, jpeg_encoding=False).create_dataset("exact-v0")
    play(games.GreyDotInDict(), SEEDS, {"place": 9}).create_dataset("played-v0")
    cli("import", root / "played-v0", "--name=mine")
    for ours, theirs in zip(learned_from(tmp_path, "GreyDotInDict"), exact, strict=True):
        assert np.array_equal(ours.observations[:, : 32 * 40], theirs.observations["picture"].reshape(5, -1))


@pytest.mark.slow
@pytest.mark.parametrize("is_jpeg", [True, False])
@pytest.mark.parametrize(("game", "difference"), [("GreenDot", "another observation"), ("RichDot", "a reward of 2")])
def test_a_dataset_from_another_version_of_the_game_is_refused(cli, root, is_jpeg, game, difference):
    play(games.Dot(), SEEDS, jpeg_encoding=is_jpeg).create_dataset("played-v0")
    cli("import", root, "--name=mine")
    message = refusal(cli, game)
    assert (difference in message, "--no-replay" in message) == (True, True), message


def test_jpeg_frames_without_a_seed_are_refused_with_the_ways_out(cli, root, tmp_path):
    dataset = play(games.Dot(), [0]).create_dataset("played-v0")
    play(games.Dot(), [1]).add_to_dataset(dataset)  # which drops the seed
    reply = cli("import", root, "--name=mine")
    assert reply.status == 2
    assert all(words in reply.err for words in ("episode 1 has no seed", "jpeg_encoding=False", "--no-replay"))

    cli("import", root, "--name=mine", "--no-replay")
    assert_exact_frames(learned_from(tmp_path, "Dot"), dataset)


def test_the_manuals_wrapper_gives_the_live_game_minaris_jpeg_frames():
    blocks = (ROOT / "docs/how-to/importing.md").read_text().split("```")
    [example] = [block for block in blocks if "TransformObservation" in block]
    names = {}
    exec(example.removeprefix("python"), names)
    dataset = play(games.Dot(), [0]).create_dataset("played-v0")
    assert np.array_equal(names["with_jpeg_frames"](games.Dot()).reset(seed=0)[0], dataset[0].observations[0])


@pytest.mark.parametrize(("first", "second"), [(["--no-replay"], []), ([], ["--no-replay"])])
def test_importing_again_does_not_pretend_to_turn_the_replay_on_or_off(cli, root, first, second):
    play(games.Dot(), [0]).create_dataset("played-v0")
    cli("import", root, "--name=mine", *first)
    reply = cli("import", root, "--name=mine", *second)
    assert (reply.status, "remove-import mine" in reply.err) == (2, True)


def test_an_export_of_frames_is_lossless_and_comes_back_as_frames(cli, root, tmp_path):
    exact = play(games.Dot(), SEEDS, jpeg_encoding=False).create_dataset("exact-v0")
    play(games.Dot(), SEEDS).create_dataset("played-v0")
    cli("import", root / "played-v0", "--name=mine")
    learned_from(tmp_path, "Dot")
    settings = [f"--set={setting}" for setting in (*on("Dot"), "awr.arms=[baseline]")]
    reply = cli("export", TOY, *settings, "--format=minari", "-o", root / "out-v0")
    assert reply.status == 0, reply.err
    assert_exact_frames(minari.load_dataset("out-v0"), exact)

    cli("remove-import", "mine")
    cli("import", root / "out-v0", "--name=mine")
    assert_exact_frames(learned_from(tmp_path, "Dot"), exact)
