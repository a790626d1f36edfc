import json
import shutil

import minari
import numpy as np
import polars as pl
import pytest
from torch.utils.data import DataLoader

from pipeline import open_trajectories
from resources.models.labeller import Prompt
from tests.helpers import TOY, build, flip_a_bit
from tests.pipeline.commands.old_files import real_play, save
from tests.toys import hashed_vector


@pytest.fixture
def episodes(toy_run):
    return [e for shard in range(2) for e in open_trajectories(toy_run[1].path("trajectories", shard)).episodes()]


def test_minari_loads_an_export_with_the_same_episodes(cli, toy_run, episodes, tmp_path, monkeypatch):
    cli("export", TOY, "--home", toy_run[0], "--format=minari", "--output=sets/toy-v0")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    dataset = minari.load_dataset("toy-v0")
    assert (dataset.total_steps, dataset.action_space.n) == (2 * 203, 3)
    assert {episode.end for episode in episodes} == {"terminated", "truncated", "cut"}
    for theirs, ours in zip(dataset.iterate_episodes(), episodes, strict=True):
        assert np.array_equal(theirs.observations, ours.observations)
        assert np.array_equal(theirs.actions, ours.actions)
        assert np.array_equal(theirs.rewards, ours.rewards)
        before = [False] * (len(ours) - 1)
        assert theirs.terminations.tolist() == [*before, ours.end == "terminated"]
        assert theirs.truncations.tolist() == [*before, ours.end != "terminated"]


def test_an_npz_export_imports_to_the_same_episodes(cli, tmp_path):
    old = cli("import", save(tmp_path / "old", real_play(), [*range(7), 9]), "--name=old", "--json").json
    cli("export", "old", "--format=npz", "--output=out")
    new = cli("import", "out", "--name=new", "--json").json
    for before, after in zip(*(open_trajectories(d["paths"][0]).episodes() for d in (old, new)), strict=True):
        for field, value in vars(before).items():
            assert np.array_equal(value, getattr(after, field)), field


def test_parquet_has_each_step_with_its_return_and_the_prompt_and_label_in_force(cli, toy_run, episodes, tmp_path):
    home, result = toy_run
    cli("export", TOY, "--home", home, "--format=parquet", "--output=out")
    steps, index = (pl.read_parquet(tmp_path / "out" / f"{name}.parquet") for name in ("steps", "episodes"))
    returns = pl.concat(pl.read_parquet(result.path("returns", shard) / "returns.parquet") for shard in range(2))
    assert steps["return_to_go"].equals(returns["return_to_go"])
    assert index["end"].to_list() == [episode.end for episode in episodes]
    for row in steps.iter_rows(named=True):
        episode, labelled = episodes[row["episode"]], row["step"] - row["step"] % 3
        assert row["observation"] == episode.observations[row["step"]].tolist()
        assert f"Sign {episode.observations[labelled, :3].argmax()} at step {labelled}." in row["prompt"]
        assert row["hidden_state"] == hashed_vector(Prompt(row["prompt"])).tolist()
    sources = json.loads((tmp_path / "out" / "craftline.json").read_text())["artifacts"]
    assert result.path("hidden_states", 1).name in {source["fingerprint"] for source in sources}


def test_a_shard_is_also_a_torch_dataset_and_a_polars_frame(toy_run):
    shard = open_trajectories(toy_run[1].path("trajectories", 0))
    episodes, [batch] = list(shard.episodes()), DataLoader(shard.to_torch(), batch_size=203)
    frame, lasts = shard.to_polars(observations=True), np.cumsum(shard.lengths) - 1
    assert np.array_equal(batch["observation"], np.concatenate([e.observations[:-1] for e in episodes]))
    assert np.array_equal(batch["next_observation"], np.concatenate([e.observations[1:] for e in episodes]))
    assert np.array_equal(batch["action"], np.concatenate([e.actions for e in episodes]))
    assert np.array_equal(np.flatnonzero(batch["terminated"]), lasts[[e.end == "terminated" for e in episodes]])
    assert np.array_equal(frame["observation"].to_numpy(), batch["observation"])
    assert frame["end"].drop_nulls().to_list() == [e.end for e in episodes]


def test_an_export_overwrites_nothing_and_one_that_fails_leaves_nothing(cli, toy_home, tmp_path):
    assert cli("export", TOY, "--home", toy_home, "--format=npz", "--output", toy_home).status == 2
    assert cli("export", TOY, "--home", toy_home, "--set=dataset.shards=3", "--format=npz", "--output=out").status == 2
    flip_a_bit(next(toy_home.glob("store/trajectories/*/steps.zarr/rewards/c/0")))
    assert cli("export", TOY, "--home", toy_home, "--format=npz", "--output=out").status == 1
    assert list(tmp_path.iterdir()) == [toy_home]


def test_one_export_has_one_discount_and_an_override_sets_it_for_any_source(cli, toy_run, episodes, tmp_path):
    shard, export = toy_run[1].path("trajectories", 0), ("export", "--home", toy_run[0], "--format=parquet", "--json")
    other = build(shutil.copytree(toy_run[0], tmp_path / "other"), "returns.gamma=0.5", until="returns")["returns[1]"]
    assert cli(*export, shard, other.path, "--output=out").json["error"]["field"] == "returns.gamma"
    assert cli(*export, shard, "--set=awr.beta=1", "--output=out").json["error"]["field"] == "awr.beta"
    cli(*export, shard, other.path, "--set=returns.gamma=1", "--output=out")
    firsts = pl.read_parquet(tmp_path / "out" / "steps.parquet").filter(step=0)
    assert firsts["return_to_go"].to_list() == pytest.approx([episode.rewards.sum() for episode in episodes])


def test_labels_keep_their_steps_when_their_prompts_are_gone(cli, toy_home, tmp_path):
    built = build(toy_home)
    export = ("export", TOY, "--home", toy_home, "--format=parquet")
    cli(*export, "--output=with")
    shutil.rmtree(built["prompts[0]"].path)
    cli(*export, "--output=without")
    before, after = (pl.read_parquet(tmp_path / name / "steps.parquet")["hidden_state"] for name in ("with", "without"))
    assert after.equals(before)
    refused = cli("export", built["hidden_states[0]"].path, "--format=parquet", "--output=alone")
    assert (refused.status, "The prompts behind" in refused.err) == (2, True)
