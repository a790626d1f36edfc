import importlib
import json
import pickle
import pkgutil

import pytest

from assets.registry import GRAPH, KINDS, STUDIES, FullExperiment
from assets.to_dagster import metadata_of
from assets.tracking import track
from ops.policies.loading import PolicyLoader
from ops.settings import flatten
from pipeline import load_experiment
from pipeline.executors.slurm import JobSpec
from tests.helpers import seal


def test_every_asset_comes_after_its_inputs_and_the_main_graph_reads_as_it_runs():
    order = list(GRAPH)
    assert all(order.index(edge.asset) <= order.index(name) for name, kind in GRAPH.items() for edge in kind.inputs)
    assert [name for name in order if GRAPH[name].study_name == "main"] == [
        kind.name for kind in STUDIES["main"].assets
    ]


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_an_assets_references_lead_to_code(kind):
    assert callable(importlib.import_module(kind.op).build)
    for reference in filter(None, (kind.preflight, kind.preview, kind.results)):
        assert callable(pkgutil.resolve_name(reference))
    assert all(callable(check.find_problem) for check in kind.load_checks())
    assert kind.runs_like in (None, *GRAPH)


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_a_studys_references_lead_to_code_and_its_paths_are_settings(study):
    assert callable(pkgutil.resolve_name(study.results_table))
    assert issubclass(pkgutil.resolve_name(study.policy_loader), PolicyLoader)
    assert study.paths.keys() <= flatten(FullExperiment().model_dump()).keys()
    assert sum(kind.is_report for kind in study.assets) == 1


def test_an_experiment_keeps_every_studys_section_when_pickled_or_sent_to_a_job():
    experiment = load_experiment("clip-smoke")
    assert pickle.loads(pickle.dumps(experiment)) == experiment
    written = JobSpec(kind="worker", experiment=experiment).model_dump(mode="json")
    assert written["experiment"] == experiment.model_dump(mode="json")
    assert JobSpec.model_validate_json(json.dumps(written)).experiment == experiment


def test_an_asset_that_left_the_graph_is_still_shown_and_is_not_tracked(tmp_path):
    artifact = seal(tmp_path, asset="lengths")
    assert metadata_of("study", artifact)["path"] == tmp_path
    assert track(None, None, "study", artifact) is None
