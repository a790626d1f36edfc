"""Commands that only read a home read each thing once, however many partitions or variants share it."""

import subprocess
import sys
from collections import Counter

import polars as pl
import pytest

from assets.planner.status import status_of
from ops.evaluation.results import Results
from pipeline import bundle, load_experiment, paper_table, results, runs
from pipeline.commands import compare, plots
from pipeline.commands.gc import collect_garbage
from resources import plugins
from resources.home.kept_runs import KeptRun
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.manifest import Manifest
from tests.helpers import TOY

# The margin shapes only the report, so these variants share the toy's evaluations.
SWEEP = {"extends": str(TOY), "sweep": {"evaluation.margin": [0.1, 0.2, 0.3]}}


@pytest.fixture
def calls_to(monkeypatch):
    """`calls_to(owner, name)` returns a list, which gets the arguments of each later call."""

    def watch(owner, name):
        function = getattr(owner, name)
        calls = []

        def watched(*arguments, **options):
            calls.append(arguments)
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, watched)
        return calls

    return watch


def test_a_plan_pins_a_conditions_plugin_once_and_the_next_plan_notices_an_edit(tmp_path, calls_to):
    module = tmp_path / "wording.py"
    module.write_text("def describe(observation): return 'old'")
    experiment = load_experiment(TOY, {"evaluation.conditions.reworded.env.describe": f"{module}:describe"})
    pins = calls_to(plugins, "pin")
    before = status_of(experiment, Home.at(tmp_path)).states
    assert [reference for reference, _ in pins].count(f"{module}:describe") == 1

    module.write_text("def describe(observation): return 'new'")
    after = status_of(experiment, Home.at(tmp_path)).states
    changed = {node.name for node in before if before[node].fingerprint != after[node].fingerprint}
    assert changed == {"evaluation_condition[real/reworded/0]", "evaluation_condition[real/reworded/1]", "report"}


def test_a_sweeps_variants_share_their_pins_and_their_ancestors_manifests(toy_run, calls_to):
    pins = calls_to(plugins, "pin")
    reads = calls_to(Manifest, "read")
    assert len(paper_table(SWEEP, toy_run[0]).parts) > 0
    assert set(Counter(pins).values()) == {1}
    assert Counter(folder.parent.name for (folder,) in reads)["ppo_policy"] == 1


def test_results_reads_each_manifest_once(toy_run, calls_to):
    reads = calls_to(Manifest, "read")
    assert len(results(toy_run[0])) == 10
    assert set(Counter(reads).values()) == {1}


def test_runs_reads_a_runs_steps_once_and_compares_no_artifact_with_each_report(toy_run, calls_to):
    reads = calls_to(KeptRun, "fingerprints")
    comparisons = calls_to(Artifact, "__eq__")
    assert len(runs(toy_run[0])) == 1
    assert (len(reads), len(comparisons)) == (1, 0)


def test_gc_lists_the_runs_once_and_reads_each_manifest_once(toy_run, calls_to):
    listings = calls_to(KeptRun, "all")
    reads = calls_to(Manifest, "read")
    pins = calls_to(plugins, "pin")
    report = collect_garbage(Home.at(toy_run[0]), [load_experiment(SWEEP)], forget=[], unregister=False, delete=False)
    assert report.garbage == []
    assert set(Counter(reads).values()) == {1}
    assert set(Counter(pins).values()) == {2}  # for the sweep, and for the toy's own file

    listings.clear()
    collect_garbage(Home.at(toy_run[0]), [], forget=["toy"], unregister=False, delete=False)
    assert len(listings) == 1


def test_bundle_pins_a_sweeps_code_once_where_it_is_and_once_in_the_bundle(toy_run, tmp_path, calls_to):
    sweep = {"extends": str(TOY), "sweep": {"variants": {"first": {}, "second": {}}}}
    pins = calls_to(plugins, "pin")
    bundle(sweep, toy_run[0], output=tmp_path / "sweep.zip")
    assert Counter(field for _, field in pins) == {"env.name": 2, "labeller.backend": 2}


def test_plots_loads_each_experiment_once(toy_run, calls_to):
    loads = [calls_to(module, "load_experiment") for module in (plots, compare)]
    assert "differences" in plots.draw_plots([str(TOY), "toy@1"], Home.at(toy_run[0]), [])
    assert sum(map(len, loads)) == 2


def test_results_starts_without_scipys_statistics_or_the_uis_server():
    code = "import sys, pipeline.cli, pipeline.commands.results; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"scipy.stats", "pipeline.commands.ui"} & set(modules)


def test_achievements_are_counted_without_a_search_for_each(calls_to):
    episodes = pl.DataFrame({"achievements": [["wood", "stone"], [], ["wood", "wood"], ["wood", "unlisted"]]})
    searches = calls_to(pl.DataFrame, "filter")
    rates = Results(episodes, ["stone", "iron", "wood"]).achievement_rates
    assert list(rates.items()) == [("stone", 0.25), ("iron", 0), ("wood", 0.75)]
    assert searches == []
