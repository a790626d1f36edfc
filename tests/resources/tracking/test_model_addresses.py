"""`models:/NAME/N` means one checkpoint for good."""

import shutil

import mlflow
import numpy as np
import pytest

from assets.tracking import track
from pipeline import load_policy
from resources.home.layout import Home
from resources.tracking.mlflow_tracker import Tracker
from tests.helpers import build
from tests.resources.tracking.test_mlflow_tracker import client_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Four agents, registered in an order that neither the store nor a plan gives. The second is unregistered."""
    home = Home(tmp_path_factory.mktemp("addresses"))
    agents = [build(home.root, f"seed={seed}", until="ppo_policy")["ppo_policy"] for seed in range(4)]
    build(home.root, "name=another", "seed=3", until="ppo_policy")
    agents[:3] = reversed(agents[:3])
    tracker = Tracker(home)
    for agent in agents:
        track(tracker, home.store, "toy", agent)
    tracker.close()
    client_of(home.root).delete_model_version("toy.ppo", 2)
    shutil.rmtree(agents[1].path)
    return home.root, agents


@pytest.fixture
def home(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "home")


def addresses_in(home):
    versions = client_of(home).search_model_versions()
    return {f"{version.name}/{version.version}": version.tags["fingerprint"] for version in versions}


def expected(agents):
    return {f"toy.ppo/{number}": agents[number - 1].manifest.fingerprint for number in (1, 3, 4)}


@pytest.mark.parametrize("lost", ["tracking", "mlflow/mlflow.db"], ids=["from an earlier release", "damaged"])
def test_a_fresh_reindex_keeps_every_name_and_number(cli, original, home, monkeypatch, lost):
    agents = original[1]
    if lost == "tracking":
        shutil.rmtree(home / lost)
    else:
        (home / lost).write_text("damaged")
    assert cli("reindex", "--fresh", "--home", home).status == 0
    assert addresses_in(home) == expected(agents)

    monkeypatch.setenv("MLFLOW_TRACKING_URI", Home(home).tracking_uri)
    logits = mlflow.pyfunc.load_model("models:/toy.ppo/3").predict(np.eye(4))
    np.testing.assert_array_equal(logits, load_policy(agents[2].path).logits(np.eye(4)))


def test_a_fresh_reindex_keeps_aliases_and_builds_that_were_set_aside(cli, original, home):
    first = original[1][0].manifest
    client_of(home).set_registered_model_alias("toy.ppo", "best", 3)
    (home / "set-aside/ppo_policy").mkdir(parents=True)
    Home(home).store.path("ppo_policy", first.fingerprint).rename(home / f"set-aside/ppo_policy/{first.fingerprint}-0")
    assert cli("reindex", "--fresh", "--home", home).status == 0
    assert addresses_in(home) == expected(original[1])
    assert int(client_of(home).get_model_version_by_alias("toy.ppo", "best").version) == 3


def test_a_new_agent_never_gets_a_number_that_another_has_had(original, home, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///../home/mlflow/mlflow.db")  # as `set_tracking_uri` leaves it
    client_of(home).delete_registered_model("toy.ppo")
    new = build(home, "seed=4", until="ppo_policy")["ppo_policy"]
    track(Tracker(Home(home)), Home(home).store, "toy", new)
    assert addresses_in(home) == {"toy.ppo/5": new.manifest.fingerprint}
