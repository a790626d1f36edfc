"""What was written against a release, or stored by it, keeps working."""

import shutil
from pathlib import Path

import dagster as dg
import mlflow
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from pipeline import load_experiment, load_policy, open_trajectories, status
from pipeline.orchestration.dagster_instance import open_instance
from resources.files import sha256_of_file
from resources.home.layout import Home
from resources.store.artifact import Artifact
from tests.helpers import TOY, names_in
from tests.reliability.interface import broken, interface
from tests.resources.tracking.test_mlflow_tracker import CHECKPOINTS

RELEASE = Path(__file__).with_name("releases") / "2047b33"
SECOND_RELEASE = RELEASE.with_name("b3a6a69")
STORED_BY_RELEASES = {
    "2047b33/home.zip": "a25a072f022367f9",
    "2047b33/whole-home.zip": "c2da4113d3ded787",
    "b3a6a69/home.zip": "2d8fd575cde02ccf",
    "b3a6a69/bundle.zip": "d4ff02064ec8d14f",
}
AS_RELEASED = "awr={beta: 10, early_stopping: false}"  # the changelog's upgrade step
JUDGED_AGAIN = {"evaluation[real/0]", "report"}  # as the changelog says


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(RELEASE / "home.zip", tmp_path / ".craftline")
    return status(load_experiment(RELEASE / "study.yaml", [AS_RELEASED]), tmp_path / ".craftline")


@pytest.fixture
def second_home(tmp_path):
    shutil.unpack_archive(SECOND_RELEASE / "home.zip", tmp_path / ".craftline")
    return tmp_path / ".craftline"


def assets_in_state(reply, *states):
    assert reply.status == 0, reply.err
    return {row["asset"] for row in reply.json["assets"] if row["state"] in states}


def runs_in(home):
    client = mlflow.MlflowClient(Home.at(home).tracking_uri)
    return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()], CHECKPOINTS)


@pytest.mark.parametrize(("name", "checksum"), STORED_BY_RELEASES.items())
def test_what_a_release_stored_has_not_been_rewritten(name, checksum):
    assert sha256_of_file(RELEASE.parent / name).startswith(checksum), "Restore the file, and add a migration instead."


@pytest.mark.parametrize("release", [RELEASE, SECOND_RELEASE], ids=lambda folder: folder.name)
def test_the_released_functions_commands_flags_routes_and_keys_are_still_there(release):
    released = set((release / "interface.txt").read_text().splitlines())
    assert broken(released, set(interface())) == set()
    worse = released - {"command run --until"} | {"requires materialize: home"}
    assert broken(released, worse) == {"command run --until", "requires materialize: home"}


def test_the_released_home_is_fresh_reads_the_same_and_can_be_built_on(cli, released):
    def stale(result):
        return {state.asset for state in result.assets if state.state != "fresh"}

    assert stale(released) == {"probes", "evaluation", "report"}
    assert stale(status(load_experiment(RELEASE / "study.yaml"))) == {"probes", "awr_policy", "evaluation", "report"}
    [report] = map(Artifact.open, Home.at(None).root.glob("store/report/*"))
    assert report.read_json("summary.json")["verdict"].capitalize().encode() in report.read_bytes("index.html")
    assert cli("verify").status == 0
    episodes = list(open_trajectories(released.path("trajectories", 0)).episodes())
    assert [(len(episode.observations), episode.end) for episode in episodes] == [(7, "truncated")] * 8
    policy = load_policy(released.path("ppo_policy"))
    for episode in episodes:
        np.testing.assert_array_equal(episode.rewards, episode.actions == episode.observations[:-1].argmax(axis=1))
        chances = np.exp(policy.logits(episode.observations[:-1]))
        np.testing.assert_allclose(
            (chances / chances.sum(1, keepdims=True))[range(6), episode.actions], np.exp(episode.log_probs), rtol=1e-5
        )
    more = cli("run", RELEASE / "study.yaml", "--set=awr.seeds=[0, 1]", "--set=evaluation.episodes=3", "--json")
    assert more.status == 0, more.err
    assert {row["asset"] for row in more.json["assets"] if row["state"] == "built"} == {
        "awr_policy",
        "evaluation",
        "probes",
        "report",
    }


@pytest.mark.slow
def test_the_first_releases_whole_home_keeps_its_work_and_its_history(cli, tmp_path):
    """`home.zip` is a store alone. This is all that the release's `craftline run` left, with both databases."""
    shutil.unpack_archive(RELEASE / "whole-home.zip", tmp_path / ".craftline")
    earlier_runs = {run.info.run_id for run in runs_in(None)}
    assert len(earlier_runs) == 2
    assert cli("verify").status == 0

    run = cli("run", RELEASE / "study.yaml", "--set", AS_RELEASED, "--json")
    assert assets_in_state(run, "built") == {"probes", "evaluation", "report"}
    assert {run.info.run_id for run in runs_in(None)} == earlier_runs
    for run in runs_in(None):
        assert mlflow.models.Model.load(Home.at(None).mlflow_files / run.info.run_id / "artifacts/model").signature
    with open_instance(Home.at(None)) as instance:
        assert [run.is_success for run in instance.get_runs()] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("study", ["coins", "doors", "poles", "craftax"])
def test_the_second_releases_home_is_whole_and_keeps_its_data_labels_and_policies(cli, second_home, study):
    assert cli("verify").status == 0
    run = cli("run", SECOND_RELEASE / f"{study}.yaml", "--json")
    assert names_in(run.json, "built") == JUDGED_AGAIN
    assert assets_in_state(run, "reused") >= {"ppo_policy", "trajectories", "hidden_states", "awr_policy", "evaluation"}


def test_a_game_that_no_longer_gives_the_second_releases_episodes_is_refused(cli, second_home, monkeypatch):
    step = CartPoleEnv.step

    def pay_double(self, action):
        observation, reward, *rest = step(self, action)
        return observation, 2 * reward, *rest

    monkeypatch.setattr(CartPoleEnv, "step", pay_double)
    reply = cli("run", SECOND_RELEASE / "poles.yaml")
    assert reply.status == 2
    assert "env.version" in reply.err


@pytest.mark.slow
def test_the_second_releases_label_cache_still_answers(cli, second_home, labelled):
    shutil.rmtree(second_home / "store" / "hidden_states")
    arguments = ["run", SECOND_RELEASE / "doors.yaml", "--until=hidden_states", "--json"]
    assert assets_in_state(cli(*arguments), "built") == {"hidden_states"}
    assert len(labelled) == 1  # the trial before a run, which never uses the cache

    shutil.rmtree(second_home / "store" / "hidden_states")
    shutil.rmtree(second_home / "label-cache")
    assert assets_in_state(cli(*arguments), "built") == {"hidden_states"}
    assert len(labelled) == 1 + 1 + 3  # another trial, and each of the three doors


@pytest.mark.slow
def test_the_second_releases_bundle_imports_and_keeps_its_data_labels_and_policies(cli, tmp_path):
    assert cli("import", SECOND_RELEASE / "bundle.zip").status == 0
    assert cli("verify").status == 0
    run = cli("run", tmp_path / ".craftline/bundles/doors/experiment.yaml", "--json")
    assert names_in(run.json, "built") == JUDGED_AGAIN
    assert "awr_policy" in assets_in_state(run, "reused")


def test_a_newer_format_is_refused_by_every_command_and_left_alone(cli, released):
    newer = Artifact.open(released.path("ppo_policy"))
    newer.manifest.model_copy(update={"format": 2}).write(newer.path)
    study = RELEASE / "study.yaml"
    for arguments in (
        ["run", study],
        ["status", study],
        ["verify", "--repair"],
        ["gc", "--delete"],
        ["lineage", newer.path],
    ):
        reply = cli(*arguments)
        assert (reply.status, "Upgrade Craftline" in reply.err, newer.path.is_dir()) == (2, True, True), arguments


def test_one_command_rebuilds_both_views_from_the_store_alone(cli, released):
    (home := Home.at(None)).mlflow.mkdir()
    (home.mlflow / "mlflow.db").write_text("damaged")
    for options in (["--fresh"], []):
        assert cli("reindex", *options, "--json").json == {"checkpoints": 2, "materialisations": len(released.assets)}
    assert [path.read_text() for path in home.root.glob("old-views/*/mlflow/mlflow.db")] == ["damaged"]
    assert ["evaluation/mean" in run.data.metrics for run in runs_in(None)] == [True, True]
    with open_instance(home) as instance:
        for state in (Artifact.open(path).manifest for path in home.store.folders()):
            wanted = dg.AssetRecordsFilter(
                dg.AssetKey(["released", state.asset]), asset_partitions=state.partition and [state.partition]
            )
            [record] = instance.fetch_materializations(wanted, limit=9).records
            assert record.asset_materialization.tags["dagster/data_version"] == state.fingerprint


@pytest.mark.slow
def test_a_copied_or_moved_home_works_and_leaves_the_original_alone(cli, toy_run, toy_home, tmp_path, monkeypatch):
    before = sorted(toy_run[0].rglob("*"))
    assert cli("run", TOY, "--home", toy_home, "--set=seed=1", "--until=ppo_policy").status == 0
    assert sorted(toy_run[0].rglob("*")) == before
    moved = toy_home.rename(tmp_path / "déjà vu")
    assert {row["state"] for row in cli("run", TOY, "--home", moved, "--json").json["assets"]} == {"reused"}
    assert cli("reindex", "--home", moved).status == 0
    assert all(run.info.artifact_uri.startswith(moved.as_uri()) for run in runs_in(moved))
    assert all(Path(run.data.tags["craftline.path"]).is_relative_to(moved) for run in runs_in(moved))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Home.at(moved).tracking_uri)
    assert mlflow.pyfunc.load_model("models:/toy.ppo/2").predict({"observations": np.zeros((1, 4))}).shape == (1, 3)
