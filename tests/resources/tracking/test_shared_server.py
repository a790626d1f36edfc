"""Two homes that build the same checkpoints, and log them to one MLflow."""

import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

from assets.tracking import track
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.manifest import inputs_digest
from resources.tracking.home_id import id_of
from resources.tracking.mlflow_tracker import TrackedTraining, Tracker


@pytest.fixture
def shared(tmp_path, monkeypatch):
    Tracker(Home(tmp_path / "site")).close()
    uri = Home(tmp_path / "site").tracking_uri
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    return MlflowClient(uri, uri)


@pytest.fixture
def homes(toy_run, tmp_path):
    for name in ("ada", "bob"):
        shutil.copytree(toy_run[0] / "store", tmp_path / name / "store")
    return Home(tmp_path / "ada"), Home(tmp_path / "bob")


def stored(home, asset):
    [folder] = (home.root / "store" / asset).iterdir()
    return Artifact.open(folder)


def publish(home, asset="ppo_policy"):
    return track(Tracker(home), home.store, "toy", stored(home, asset))


def start_training(home):
    manifest = stored(home, "ppo_policy").manifest
    training = TrackedTraining("toy", "ppo", "ppo_policy", None, manifest.fingerprint, inputs_digest([]), None)
    return Tracker(home).open_run(training, {})


def test_each_home_trains_in_its_own_run_and_has_its_own_model(homes, shared, tmp_path):
    ada, bob = homes
    shared.create_experiment("toy", (tmp_path / "files").as_uri())  # as a server keeps them
    adas, bobs = start_training(ada), start_training(bob)
    assert adas != bobs
    assert publish(bob) == bobs
    assert shared.get_run(adas).info.status == "RUNNING"
    assert publish(ada) == adas

    for home, run_id in ((ada, adas), (bob, bobs)):
        assert Path(shared.get_run(run_id).data.tags["craftline.path"]).is_relative_to(home.root)
    assert {version.version: version.is_pinned for version in Tracker(ada).registered_versions()} == {
        "1": True,
        "2": False,
    }
    assert publish(Home(ada.root.rename(tmp_path / "moved"))) == adas


def test_a_homes_comparison_leaves_anothers_alone(homes, shared, tmp_path):
    ada, bob = homes
    experiment_id = shared.create_experiment("toy", (tmp_path / "files").as_uri())
    adas = publish(ada, "report")
    report = stored(bob, "report")
    another = Artifact(report.path, report.manifest.model_copy(update={"fingerprint": "f" * 24}))
    track(Tracker(bob), bob.store, "toy", another)
    assert len(shared.search_runs([experiment_id])) == 2 * 7
    assert shared.get_run(adas).data.tags["craftline.is_current"] == "true"


def test_with_a_database_and_no_server_each_home_keeps_its_own_files(homes, shared):
    for home in homes:
        assert shared.get_run(publish(home)).info.artifact_uri.startswith(home.root.as_uri())


def test_a_run_of_an_earlier_release_belongs_to_the_home_that_has_its_checkpoint(homes, shared):
    ada, bob = homes
    adas = publish(ada)
    shared.delete_tag(adas, "craftline.home")
    assert publish(bob) != adas
    assert publish(ada) == adas


def test_a_copy_of_a_home_is_another_home_and_a_link_to_it_is_not(tmp_path):
    original = id_of(Home(tmp_path / "home"))
    assert id_of(Home(shutil.copytree(tmp_path / "home", tmp_path / "copy"))) != original
    (tmp_path / "link").symlink_to(tmp_path / "home")
    assert id_of(Home(tmp_path / "link")) == original
