import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from pipeline import load_experiment, open_trajectories
from pipeline.experiments import PRESETS
from tests.helpers import TOY, build


@pytest.mark.parametrize("preset", PRESETS)
def test_init_writes_a_file_that_means_the_preset_and_never_overwrites(cli, preset):
    assert cli("init", preset).status == 0
    assert load_experiment("experiment.yaml", {"name": preset}) == load_experiment(preset)
    assert "# Temperature" in Path("experiment.yaml").read_text()
    Path("experiment.yaml").write_text("mine")
    assert cli("init", preset).status == 2
    assert Path("experiment.yaml").read_text() == "mine"


def test_config_prints_settings_that_load_again(cli):
    text = cli("config", "demo", "--set", "ppo.learning_rate=1e-5").out
    Path("again.yaml").write_text(text)
    assert cli("config", "again.yaml", "--json").json == yaml.safe_load(text)
    assert yaml.safe_load(text)["ppo"]["learning_rate"] == 1e-5


def test_status_groups_partitions_and_gives_reasons(cli, toy_home, monkeypatch):
    monkeypatch.setenv("CRAFTLINE_HOME", str(toy_home))
    lines = [" ".join(line.split()) for line in cli("status", TOY, "--set", "labeller.every=2").out.splitlines()]
    assert "trajectories 0-1 fresh" in lines
    assert "awr_policy baseline/0-1 zero/0-1 fresh" in lines
    assert "awr_policy real/0-1 shuffled/0-1 stale labeller.every changed from 3 to 2" in lines


def test_lineage_reaches_from_a_checkpoint_to_ppo(cli, toy_run):
    artifacts = cli("lineage", toy_run[1].path("awr_policy", "baseline/0"), "--json").json["artifacts"]
    assert [row["asset"] for row in artifacts] == ["awr_policy", *["trajectories"] * 2, *["returns"] * 2, "ppo_policy"]
    assert {source for row in artifacts for source in row["inputs"]} == {row["fingerprint"] for row in artifacts[1:]}
    assert all(Path(row["path"]).is_dir() for row in artifacts)


def test_describe_takes_one_observation_or_a_stack(cli, smoke_run):
    observations = next(open_trajectories(smoke_run[1]["trajectories", "0"]).episodes()).observations
    np.save("one.npy", observations[0])
    np.save("stack.npy", observations[:3])
    [scene], stack = cli("describe", "one.npy", "--json").json, cli("describe", "stack.npy", "--json").json

    assert (len(stack), stack[0]) == (3, scene)
    assert list(scene) == ["text", "blocks", "items", "creatures", "inventory", "status"]
    assert (len(scene["blocks"]), scene["status"]["health"], scene["inventory"]["wood"]) == (63, 9, 0)
    assert cli("describe", "one.npy").out == scene["text"] + "\n"


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: np.save(path, np.zeros(1344)), "1345"),
        (lambda path: np.save(path, np.full(1345, 0.5)), "not from Craftax"),
        (lambda path: np.save(path, np.array([{}], object)), "of numbers"),
        (lambda path: np.save(path, np.array(["a"])), "not real numbers"),
        (lambda path: path.write_bytes(b""), "not a whole"),
        (lambda path: None, "can't be read"),
    ],
)
def test_describe_refuses_what_is_not_an_observation(cli, write, words):
    write(Path("bad.npy"))
    reply = cli("describe", "bad.npy", "--json")
    assert (reply.status, reply.json["error"]["file"]) == (2, "bad.npy")
    assert words in reply.err


def test_evaluate_with_the_experiments_settings_is_the_experiments_evaluation(cli, toy_home):
    built = build(toy_home)
    reply = cli("evaluate", built["awr_policy[real/1]"].path, "--experiment", TOY, "--json").json
    assert reply["path"] == str(built["evaluation[real/1]"].path)


@pytest.mark.parametrize("name", ["ppo_policy", "awr_policy[real/0]", "awr_policy[shuffled/0]"])
def test_a_checkpoint_is_evaluated_alone_with_the_same_result(cli, toy_run, toy_home, tmp_path, name):
    built = build(toy_run[0])
    copy = shutil.copytree(built[name].path, tmp_path / "alone")
    reply = cli("evaluate", copy, "--home", toy_home, "--episodes", 6, "--set", "evaluation.num_envs=6", "--json").json
    evaluation = built[f"evaluation[{built[name].manifest.partition or 'ppo/0'}]"]
    assert Path(reply["path"]).name != evaluation.path.name
    assert (reply["episodes"], reply["mean"]) == (6, evaluation.manifest.summary["mean"])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("labeller.layer=5", "labeller.layer changed from 4 to 5"),
        ("labeller.pooling=mean", "labeller.pooling changed from last to mean"),
        ("labeller.template=full", "labeller.template changed"),
        ("awr.beta=1", "fixed by the checkpoint"),
    ],
)
def test_evaluate_refuses_another_labeller_and_names_the_difference(cli, smoke_run, override, words):
    reply = cli("evaluate", smoke_run[1]["awr_policy", "real/0"], "--set", override)
    assert reply.status == 2
    assert words in reply.err


@pytest.mark.parametrize(
    "arguments",
    [
        ("runn",),
        ("run",),
        ("run", "absent.yaml"),
        ("run", "smoke", "--until", "return"),
        ("status", "smoke", "--home", "~.craftline"),
        ("config", "smoke", "--set", "labeller.template=" + "long text " * 40),
        ("init", "dmeo"),
        ("lineage", "."),
        ("evaluate", "absent"),
        ("verify", "--home", "absent"),
        ("ui", "absent.yaml"),
        ("serve", "clip-demo"),
        ("serve", "preferences-demo", "--slurm"),
    ],
)
def test_any_bad_command_gives_one_json_error(cli, arguments):
    reply = cli(*arguments, "--json")
    assert reply.status == 2
    assert list(reply.json["error"]) == ["message", "file", "field"]
    assert reply.err == f"error: {reply.json['error']['message']}\n"


def test_evaluating_another_build_of_a_checkpoint_leaves_the_experiment_fresh(cli, toy_home, tmp_path):
    built = build(toy_home)
    other = shutil.copytree(built["awr_policy[baseline/0]"].path, tmp_path / "other")
    built["awr_policy[baseline/0]"].manifest.model_copy(update={"digest": "0" * 64}).write(other)
    assert cli("evaluate", other, "--home", toy_home, "--experiment", TOY).status == 0
    assert build(toy_home).rebuilt == set()


@pytest.mark.parametrize(("preset", "labels"), [("qwen3-4b", 64 * 131_072 / 5), ("qwen3-vl-4b", 16 * 131_072 / 25)])
def test_the_large_presets_are_sized_without_the_hub_and_other_models_are_not(cli, monkeypatch, preset, labels):
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: 1 / 0)
    needs = cli("run", preset, "--dry-run", "--json").json["needs"]
    assert needs["labels"] - needs["untrained_labels"] == pytest.approx(labels, rel=0.1)
    assert needs["disk_bytes"] > needs["labels"] * 2560 * 4
    assert cli("run", preset, "--dry-run", "--set", "labeller.model=mistyped/model").status == 2
