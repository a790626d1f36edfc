"""Every study's policies work with the commands that take a checkpoint, and are tracked."""

import pkgutil
import shutil

import mlflow
import numpy as np
import pytest
from PIL import Image

from assets.registry import GRAPH
from ops.evaluation.results import Results
from pipeline import load_policy
from resources.home.layout import Home
from resources.store.artifact import Artifact
from tests.reliability.every_asset import PEBBLE

pytestmark = pytest.mark.slow
FEW = ("--set", "evaluation={episodes: 2, max_steps: 5}")


@pytest.fixture
def home(further_studies, tmp_path):
    return shutil.copytree(further_studies.home, tmp_path / "home")


def stored(home, further_studies, asset):
    path = next(artifact.path for artifact in further_studies.artifacts if artifact.manifest.asset == asset)
    return Artifact.open(home / path.relative_to(further_studies.home))


@pytest.mark.parametrize(
    "asset", ["skill", "skill_control", "random_skill", "skill_policy", "clip_policy", "preference_policy"]
)
def test_a_policy_is_evaluated_filmed_compared_loaded_and_registered(cli, home, further_studies, asset, monkeypatch):
    path = stored(home, further_studies, asset).path
    evaluated = cli("evaluate", path, *FEW, "--json").json
    assert evaluated["episodes"] == 2
    assert cli("play", path, "--output", "episode.gif", "--max-steps", 3, *FEW).status == 0
    assert Image.open("episode.gif").n_frames == 4
    [difference] = cli("compare", path, path, *FEW, "--json").json["differences"]
    assert difference["mean"] == 0

    monkeypatch.setenv("MLFLOW_TRACKING_URI", Home.at(home).tracking_uri)
    client = mlflow.MlflowClient()
    [version] = client.search_model_versions()
    assert client.get_run(version.run_id).data.metrics["evaluation/mean"] == evaluated["mean"]
    policy = load_policy(path)
    seen = np.zeros((1, policy.card.observation_size))
    model = mlflow.pyfunc.load_model(version.source)
    np.testing.assert_array_equal(model.predict(seen), policy.logits(seen))
    assert model.metadata.signature.outputs.inputs[0].shape == (-1, *policy.logits(seen).shape[1:])


@pytest.mark.parametrize("study", ["clip", "preference"])
def test_evaluate_plays_the_very_episodes_of_a_policys_own_study(cli, home, further_studies, study):
    evaluation = stored(home, further_studies, f"{study}_evaluation")
    settings = f"evaluation={evaluation.manifest.settings['evaluation']}"
    again = cli("evaluate", stored(home, further_studies, f"{study}_policy").path, "--set", settings, "--json").json
    expected = pkgutil.resolve_name(GRAPH[evaluation.manifest.asset].results)(evaluation).episodes
    columns = ["world", "return", "length", "end"]
    assert Results.read(Artifact.open(again["path"])).episodes[columns].equals(expected[columns])


def test_each_studys_own_evaluations_and_comparison_reach_mlflow(cli, home, further_studies):
    assert cli("reindex", "--home", home).status == 0
    client = mlflow.MlflowClient(Home.at(home).tracking_uri)
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    metrics = {run.data.tags.get("craftline.fingerprint"): run.data.metrics for run in runs}
    measures = {"skill": "success", "skill_control": "success", "clip": "clean_return", "preference": "mean"}
    for study, measure in measures.items():
        manifest = stored(home, further_studies, f"{study}_evaluation").manifest
        assert metrics[manifest.inputs[0].fingerprint][f"evaluation/{measure}"] == manifest.summary[measure]

    def summary_of(study):
        return stored(home, further_studies, f"{study}_report").read_json("summary.json")

    def shown(study, player):
        fingerprint = stored(home, further_studies, f"{study}_report").manifest.fingerprint
        [run] = [run for run in runs if run.info.run_name == f"{player} {fingerprint[:6]}"]
        return run.data.metrics

    for number, skill in enumerate(summary_of("skills")["skills"]):
        assert shown("skills", f"{number} {skill['name']}").get("comparison/success") == skill["success"]
    for arm, result in summary_of("clip")["arms"].items():
        assert shown("clip", arm)["comparison/clean/mean"] == result["clean"]["mean"]
    for arm, result in summary_of("preferences")["arms"].items():
        assert shown("preferences", arm)["comparison/mean"] == result["mean"]


def test_a_preference_study_is_compared_with_a_checkpoint(cli, home, further_studies, tmp_path):
    settings = "\n".join(override.replace("=", ": ", 1) for override in PEBBLE)
    (tmp_path / "study.yaml").write_text(f"extends: preferences-smoke\n{settings}")
    path = stored(home, further_studies, "preference_policy").path
    found = cli("compare", "study.yaml", path, "--home", home, "--json").json
    assert [(row["player"], row["mean"]) for row in found["differences"]] == [("pebble", 0)]
