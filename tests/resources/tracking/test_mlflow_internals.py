import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib import metadata
from types import SimpleNamespace

import pytest
from mlflow.models import ModelSignature
from mlflow.store.artifact import artifact_repository_registry
from mlflow.store.artifact.artifact_repo import ArtifactRepository

from resources.errors import CraftlineError
from resources.home.layout import Home
from resources.tracking import mlflow_internals
from resources.tracking.mlflow_tracker import Tracker
from tests.helpers import ROOT


@pytest.fixture
def home(tmp_path):
    """It has an empty MLflow database."""
    home = Home(tmp_path)
    Tracker(home).close()
    return home


def assert_refused(start, missing):
    with pytest.raises(CraftlineError) as refusal:
        start()
    message = refusal.value.message
    assert message.startswith(f"MLflow {metadata.version('mlflow')} is installed")
    assert missing in message
    assert f"supports mlflow{mlflow_internals.SUPPORTED_VERSIONS}" in message


@pytest.mark.parametrize(
    ("change", "missing"),
    [
        ("ALTER TABLE model_versions RENAME storage_location TO place", "column model_versions.storage_location"),
        ("ALTER TABLE runs RENAME artifact_uri TO files", "column runs.artifact_uri"),
        ("ALTER TABLE tags RENAME TO run_tags", "table tags"),
    ],
)
def test_a_database_with_other_tables_is_refused_at_the_start(home, change, missing):
    with closing(sqlite3.connect(home.mlflow_database)) as database:
        database.execute(change)
    assert mlflow_internals.complete_runs(home) == set()
    assert_refused(lambda: Tracker(home), missing)


def test_a_function_that_is_gone_is_refused_at_the_start(home, monkeypatch):
    monkeypatch.delattr(ArtifactRepository, "log_artifacts")
    assert_refused(lambda: Tracker(home), "ArtifactRepository.log_artifacts")


def test_a_signature_that_cannot_be_left_to_the_model_is_refused_at_the_start(home, monkeypatch):
    monkeypatch.delattr(ModelSignature, "_is_signature_from_type_hint")
    assert_refused(lambda: Tracker(home), "_is_signature_from_type_hint")


def test_a_function_with_other_parameters_is_refused_at_the_start(home, monkeypatch):
    monkeypatch.setattr(artifact_repository_registry, "get_artifact_repository", lambda artifact_uri: None)
    assert_refused(lambda: Tracker(home), "parameter tracking_uri of")


@pytest.mark.parametrize("module", [None, SimpleNamespace()], ids=["no module", "no app in it"])
def test_a_server_that_has_moved_is_refused(home, monkeypatch, module):
    monkeypatch.setitem(sys.modules, "mlflow.server.fastapi_app", module)
    assert_refused(lambda: mlflow_internals.server_app(home), "mlflow.server.fastapi_app:app")


def run_with_home(script, home):
    """In a process of its own, since MLflow's modules and its server's stores are global."""
    prelude = (
        "import sys\n"
        "from resources.home.layout import Home\n"
        "from resources.tracking import mlflow_internals\n"
        "home = Home.at(sys.argv[1])\n"
    )
    done = subprocess.run([sys.executable, "-c", prelude + script, home.root], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_reading_the_runs_does_not_import_mlflow(toy_run):
    script = "print(len(mlflow_internals.complete_runs(home)), 'mlflow' in sys.modules)"
    assert run_with_home(script, Home(toy_run[0])) == "10 False"  # the checkpoints and the report


@pytest.mark.slow
def test_the_servers_app_shows_the_homes_experiments(toy_home):
    script = (
        "from starlette.testclient import TestClient\n"
        "client = TestClient(mlflow_internals.server_app(home), base_url='http://localhost')\n"
        "reply = client.get('/api/2.0/mlflow/experiments/get-by-name', params={'experiment_name': 'toy'})\n"
        "print(reply.json()['experiment']['name'])"
    )
    assert run_with_home(script, Home(toy_home)) == "toy"
