import os
import shutil
import socket
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import mlflow
import numpy as np
import pytest
from mlflow import MlflowClient
from mlflow.entities import ViewType

from assets.planner.run_state import RunState
from pipeline import load_experiment, load_policy, materialize
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.tracking.mlflow_tracker import Tracker
from tests.helpers import CRAFTLINE, TOY

CHECKPOINTS = "tags.craftline.fingerprint != ''"


def client_of(home):
    return MlflowClient(Home.at(home).tracking_uri, Home.at(home).tracking_uri)


def runs_of(home):
    """Those of checkpoints, without those of comparisons."""
    client = client_of(home)
    return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()], CHECKPOINTS)


def run_named(home, name):
    [run] = [run for run in runs_of(home) if run.info.run_name.split()[0] == name]
    return run


def test_each_checkpoint_has_one_run_and_one_registered_version(toy_run):
    home, result = toy_run
    checkpoints = [state.fingerprint for state in result.assets if state.asset.endswith("_policy")]
    runs = runs_of(home)
    assert sorted(run.data.tags["craftline.fingerprint"] for run in runs) == sorted(checkpoints)
    assert {run.info.status for run in runs} == {"FINISHED"}
    versions = client_of(home).search_model_versions()
    assert sorted(version.run_id for version in versions) == sorted(run.info.run_id for run in runs)


def test_a_run_has_settings_curves_datasets_and_its_own_evaluation(toy_run):
    home, result = toy_run
    manifest, run = Artifact.open(result.path("awr_policy", "real/1")).manifest, run_named(home, "awr_policy[real/1]")

    assert {"awr.beta": "auto", "labeller.every": "3", "dataset.shards": "2"}.items() <= run.data.params.items()
    assert len(client_of(home).get_metric_history(run.info.run_id, "train/effective_sample_share")) == 10
    assert {"train/clipped_share", "train/explained_variance"} <= run.data.metrics.keys()
    datasets = {used.dataset.name: used.dataset.digest for used in run.inputs.dataset_inputs}
    assert datasets == {ref.name: ref.digest[:32] for ref in manifest.inputs}
    assert run.data.tags["dagster.run_id"] == manifest.provenance.dagster_run_id
    assert run.data.metrics["evaluation/mean"] == result.summary["arms"]["real"]["seed_means"][1]
    assert run_named(home, "ppo_policy").data.metrics["evaluation/mean"] == result.summary["references"]["ppo"]["mean"]


def test_registered_models_load_with_pyfunc(toy_run, monkeypatch):
    home, result = toy_run
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Home.at(home).tracking_uri)
    inputs = {"observations": np.eye(4), "hidden_states": np.ones((4, 6))}
    real, ppo = (mlflow.pyfunc.load_model(f"models:/toy.{player}/1") for player in ("real", "ppo"))
    np.testing.assert_array_equal(
        real.predict(inputs), load_policy(result.path("awr_policy", "real/0")).logits(**inputs)
    )
    np.testing.assert_array_equal(ppo.predict(np.eye(4)), load_policy(result.path("ppo_policy")).logits(np.eye(4)))
    assert not list(Home.at(home).mlflow.rglob("*.pkl"))

    def shapes(schema):
        return {tensor.name: tensor.shape for tensor in schema.inputs}

    assert shapes(real.metadata.signature.inputs) == {"observations": (-1, 4), "hidden_states": (-1, 6)}
    assert shapes(ppo.metadata.signature.inputs) == {"observations": (-1, 4)}
    assert shapes(real.metadata.signature.outputs) == {None: (-1, 3)}


@pytest.mark.slow
def test_logging_that_broke_off_is_finished_by_the_next_run(toy_home, monkeypatch, caplog):
    shutil.rmtree(toy_home / "mlflow" / "reported")
    experiment = load_experiment(TOY, ["seed=5"])
    with monkeypatch.context() as patch:
        patch.setattr(Tracker, "_log_model", lambda *_: 1 / 0)
        assert materialize(experiment, toy_home, until="ppo_policy").assets[0].state == "built"
    assert "The next run tells it" in caplog.text

    [state] = materialize(experiment, toy_home, until="ppo_policy").assets
    [run] = [run for run in runs_of(toy_home) if run.data.tags["craftline.fingerprint"] == state.fingerprint]
    assert (state.state, run.info.status) == ("reused", "FINISHED")
    assert len(client_of(toy_home).get_metric_history(run.info.run_id, "train/entropy")) == 4


def test_the_tracking_uri_is_honoured_and_caught_up(toy_home, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'elsewhere.db'}")
    materialize(load_experiment(TOY), toy_home, until="ppo_policy")
    assert [run.info.run_name.split()[0] for run in runs_of(toy_home)] == ["ppo_policy"]


@pytest.mark.slow
def test_a_dead_server_is_refused_before_any_work_and_its_password_is_not_shown(cli, monkeypatch, tmp_path):
    with socket.socket() as ours:  # bound, and not listening
        ours.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{ours.getsockname()[1]}")
        reply = cli("run", TOY, "--json")
    assert (reply.status, reply.json["error"]["field"]) == (2, "MLFLOW_TRACKING_URI")
    assert "hunter2" not in reply.err
    assert not (tmp_path / ".craftline" / "store").exists()


def rerun(cli, home):
    reply = cli("run", TOY, "--home", home, "--json")
    assert {row["state"] for row in reply.json["assets"]} == {"reused"}, reply.err


def assert_whole(home, monkeypatch):
    client = client_of(home)
    everywhere = [experiment.experiment_id for experiment in client.search_experiments(ViewType.ALL)]
    runs = client.search_runs(everywhere, CHECKPOINTS, ViewType.ALL)
    compared = client.search_runs(everywhere, "tags.craftline.report != ''", ViewType.ALL)
    assert [run.info.lifecycle_stage for run in compared] == ["active"] * 7
    assert [(run.info.lifecycle_stage, "evaluation/mean" in run.data.metrics) for run in runs] == [("active", True)] * 9
    assert all(Path(run.data.tags["craftline.path"]).is_relative_to(home) for run in runs)
    versions = client.search_model_versions()
    assert sorted(version.run_id for version in versions) == sorted(run.info.run_id for run in runs)
    partitions = {(version.name, int(version.version)): version.tags["checkpoint"] for version in versions}
    assert [partitions["toy.real", number] for number in (1, 2)] == ["awr_policy[real/0]", "awr_policy[real/1]"]
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", Home.at(home).tracking_uri)
        assert mlflow.pyfunc.load_model("models:/toy.ppo/1").predict(np.eye(4)).shape == (4, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moved", pytest.param("My%20Project?/home#1", marks=pytest.mark.slow)])
def test_a_repeated_run_follows_a_home_wherever_it_is_moved(cli, toy_home, tmp_path, monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    rerun(cli, toy_home)
    moved = tmp_path / "disk" / name
    moved.parent.mkdir(parents=True)
    rerun(cli, toy_home.rename(moved))
    assert_whole(moved, monkeypatch)
    assert [path.name for path in (tmp_path / "disk").iterdir()] == [name.partition("/")[0]]


def test_a_new_home_whose_name_looks_like_a_url_keeps_to_itself(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert cli("run", TOY, "--home=My%20Project?/home", "--until=ppo_policy").status == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["My%20Project?", "cache"]
    assert len(runs_of("My%20Project?/home")) == 1


MEDDLING = {
    "delete a run": lambda client, home: client.delete_run(run_named(home, "ppo_policy").info.run_id),
    "delete the experiment": lambda client, _: client.delete_experiment(
        client.get_experiment_by_name("toy").experiment_id
    ),
    "delete a version": lambda client, _: client.delete_model_version("toy.ppo", 1),
    "delete a model": lambda client, _: client.delete_registered_model("toy.real"),
    "delete the files": lambda _, home: shutil.rmtree(home / "mlflow" / "artifacts"),
}


@pytest.mark.slow
@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
def test_the_next_run_mends_what_was_deleted_with_one_run_for_each_checkpoint(cli, toy_home, monkeypatch, meddle):
    rerun(cli, toy_home)
    meddle(client_of(toy_home), toy_home)
    rerun(cli, toy_home)
    assert_whole(toy_home, monkeypatch)
    with closing(RunState(load_experiment(TOY), Home(toy_home))) as run_state:
        assert not run_state.pending


@pytest.mark.slow
def test_a_database_that_fails_under_mlflow_gives_a_warning_and_no_traceback(toy_home):
    """MLflow logs such an error before it raises it, as when the disk fills at a commit."""
    with closing(sqlite3.connect(Home.at(toy_home).mlflow_database)) as database:
        database.execute("CREATE TRIGGER broken BEFORE INSERT ON params BEGIN SELECT * FROM no_such_table; END")
    command = [CRAFTLINE, "run", TOY, "--home", toy_home, "--set=awr={arms: [bc], seeds: [0]}", "--until=awr_policy"]
    environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_LOGGING_LEVEL"}
    errors = subprocess.run(command, capture_output=True, text=True, env=environment).stderr
    assert "MLflow was not told of awr_policy[bc/0]" in errors
    assert "Traceback" not in errors
