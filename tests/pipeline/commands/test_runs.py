"""Runs are kept under names, which commands and the Python API take in the place of files and folders."""

import importlib
import json
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, closing
from datetime import UTC, datetime

import numpy as np
import pytest

import pipeline
from assets.experiment.sweeps import variants_of
from assets.planner.keeping import keep_run
from assets.planner.run_state import RunState
from assets.planner.status import status_of
from pipeline import BadInput, load_experiment, load_policy, materialize
from pipeline.experiments import PRESETS
from resources import plugins
from resources.home.layout import Home
from resources.models.revisions import ModelResolver, ResolvedModel
from resources.store.artifact import Artifact
from tests.helpers import MODEL, TOY, TOYS

SMALL = ["awr.arms=[baseline, real]", "dataset.shards=1", "probes.enabled=false", "evaluation.video=none"]


def keep(experiment, home, until="ppo_policy"):
    """Start a run, without building anything."""
    plans = []
    for variant in variants_of(experiment):
        with closing(RunState(variant, Home.at(home), until)) as run_state:
            plans.append(run_state.plan)
    return keep_run(experiment, Home.at(home), plans).name


def fingerprints(experiment, home):
    statuses = [status_of(variant, Home.at(home)) for variant in variants_of(experiment)]
    return [{name: step.fingerprint for name, step in status.plan.steps.items()} for status in statuses]


def copy_of_the_toy(folder):
    folder.mkdir()
    shutil.copy(TOYS, folder)
    return shutil.copy(TOY, folder)


@pytest.fixture(scope="module")
def week_old(tmp_path_factory):
    """A home with two runs of a file and one from Python. The files that they named are gone."""
    folder = tmp_path_factory.mktemp("week old")
    home = folder / "home"
    file = copy_of_the_toy(folder / "work")
    (folder / "work" / "prompt.jinja").write_text("You see {{ scene }}")
    with chdir(folder / "work"):
        settings = {"extends": file, "name": "notebook", "labeller": {"template": "prompt.jinja"}}
        results = [
            materialize(load_experiment(file, SMALL), home),
            materialize(load_experiment(file, [*SMALL, "awr.beta=5"]), home),
            materialize(load_experiment(settings, SMALL), home),
        ]
    shutil.rmtree(folder / "work")
    return home, {result.run: result for result in results}


@pytest.fixture
def in_week_old(cli, week_old, tmp_path):
    return shutil.copytree(week_old[0], tmp_path / ".craftline")


@pytest.mark.slow
class TestAWeekLater:
    def test_the_list_has_each_run_as_its_report_and_its_manifests_have_it(self, cli, week_old):
        home, results = week_old
        rows = cli("runs", "--home", home, "--json").json
        assert [row["name"] for row in rows] == ["toy@1", "toy@2", "notebook@1"] == list(results)
        assert [row["overrides"] for row in rows] == [SMALL, [*SMALL, "awr.beta=5"], SMALL]
        assert rows[2]["source"] == "Python"

        for row in rows:
            result = results[row["name"]]
            lead = result.summary["controls"]["baseline"]
            behind_report = [state.path for state in result.assets if state.asset != "report"]
            seconds = [Artifact.open(path).manifest.timings.seconds for path in behind_report]
            assert (row["game"], row["model"], row["verdict"]) == (
                "toys:Signs",
                "toys:HashLabeller",
                result.summary["verdict"],
            )
            assert [row["lead"], row["lead_low"], row["lead_high"]] == [lead["mean"], *lead["interval"]]
            assert row["compute_seconds"] == pytest.approx(sum(seconds))
            assert row["report"] == str(result.report / "index.html")
            assert datetime.fromisoformat(row["date"]) <= datetime.now(UTC)

        assert "awr.beta=5" in cli("runs", "--home", home).out.splitlines()[2]
        assert pipeline.runs(home).select("name", "lead").rows() == [(row["name"], row["lead"]) for row in rows]

    def test_every_command_that_takes_an_experiment_takes_a_name(self, cli, week_old, in_week_old):
        report = week_old[1]["toy@2"].report.name
        assert cli("config", "toy@2", "--json").json["awr"]["beta"] == 5
        assert cli("config", "toy", "--json").json["awr"]["beta"] == 5  # the latest
        assert cli("status", "toy@2", "--json").json["report"].endswith(report)

        again = cli("run", "notebook@1", "--json").json
        assert (again["run"], {row["state"] for row in again["assets"]}) == ("notebook@1", {"reused"})
        for command in (
            ["results"],
            ["backfill", "--dry-run"],
            ["inspect"],
            ["export", "--format", "parquet", "-o", "exported"],
            ["bundle"],
            ["methods"],
            ["gc"],
        ):
            reply = cli(command[0], "toy@1", *command[1:])
            assert reply.status == 0, reply.err

        assert cli("import", "toy.zip", "--home", "elsewhere", "--json").json["run"] == "toy@1"
        [imported] = cli("runs", "--home", "elsewhere", "--json").json
        assert imported["lead"] == week_old[1]["toy@1"].summary["controls"]["baseline"]["mean"]

    def test_a_comparison_names_the_runs_and_says_how_they_differ(self, cli, week_old, in_week_old):
        printed = cli("compare", "toy@1", "toy@2").out
        header, row, blank_line = printed.splitlines()[:3]
        assert header.endswith("in toy@1")
        assert (row.split(), blank_line) == (["toy@2", "awr.beta", "5", "auto"], "")

        comparison = pipeline.compare("toy@1", "toy@2", home=week_old[0])
        assert comparison["settings"] == {"awr.beta": {"toy@1": "auto", "toy@2": 5}}
        assert repr(comparison) in printed

    def test_a_checkpoint_is_named_by_its_run_and_plays_the_game_that_is_gone(self, cli, week_old, in_week_old):
        result = week_old[1]["toy@2"]
        evaluated = cli("evaluate", "toy@2:real/1", "--episodes", 6, "--json")
        assert evaluated.status == 0, evaluated.err
        assert evaluated.json["mean"] == pytest.approx(result.summary["arms"]["real"]["seed_means"][1])
        examined = cli("examine", "toy@2:real/1")
        assert examined.status == 0, examined.err

        for address, step in {
            "toy@2:real/1": ("awr_policy", "real/1"),
            "toy@2:ppo": ("ppo_policy", None),
            "toy@2:report": ("report", None),
            "toy@2:trajectories[0]": ("trajectories", "0"),
        }.items():
            ancestors = cli("lineage", address, "--json").json["artifacts"]
            assert ancestors[0]["fingerprint"] == result.path(*step).name

        observations = next(pipeline.open_trajectories(result.path("trajectories", 0)).episodes()).observations
        by_name = load_policy("toy@2:baseline/0", home=week_old[0]).logits(observations)
        np.testing.assert_array_equal(
            by_name, load_policy(result.path("awr_policy", "baseline/0")).logits(observations)
        )

    @pytest.mark.parametrize(
        ("arguments", "advice"),
        [
            (["status", "toy@3"], "has no run toy@3. Did you mean toy@"),
            (["evaluate", "toy@1"], "as in toy@1:real/0"),
            (["evaluate", "toy@1:reel/0"], "Did you mean real/0?"),
            (["lineage", "demo:ppo"], "Run `craftline run demo` first"),
            (["status", "toy@1", "--home", "empty"], "check --home"),
        ],
    )
    def test_a_wrong_name_is_refused_with_the_fix(self, cli, in_week_old, arguments, advice):
        reply = cli(*arguments)
        assert reply.status == 2
        assert advice in reply.err

    def test_the_api_takes_names(self, week_old, tmp_path):
        home, results = week_old
        assert pipeline.status("toy@1", home).report == results["toy@1"].report
        assert set(pipeline.results(home, "toy@2")["awr.beta"].drop_nulls()) == {5}
        assert results["toy@1"].summary["verdict"] in pipeline.paper_table("toy@1", home).markdown
        assert "returns" in pipeline.plots("toy@1", home)
        assert "HashLabeller" in pipeline.methods("toy@1", home).markdown
        assert pipeline.bundle("notebook", home, output=tmp_path / "out.zip").stat().st_size > 0

    def test_two_runs_of_one_experiment_keep_their_own_rows(self, cli, week_old, in_week_old):
        table = pipeline.results(in_week_old, "toy@1", "toy@2", over_seeds=True)
        leads = dict(table.drop_nulls("lead").select("experiment", "lead").rows())
        assert leads == {name: week_old[1][name].summary["controls"]["baseline"]["mean"] for name in ("toy@1", "toy@2")}
        assert {"toy@1", "toy@2"} <= set(cli("results", "toy@1", "toy@2").out.splitlines())

    def test_forgetting_a_run_frees_nothing_that_another_with_the_same_steps_needs(self, cli, in_week_old):
        assert cli("run", "notebook@1", "--set", "player.dtype=bfloat16", "--json").json["run"] == "notebook@2"
        assert "from notebook@1: player.dtype=bfloat16" in cli("runs").out
        assert cli("gc", "toy@1", "--forget", "notebook@1", "--json").json["runs_losing_reports"] == []

    def test_forgetting_a_run_frees_nothing_of_a_later_one_that_has_only_begun(self, cli, in_week_old):
        cli("run", "notebook@1")
        begun = materialize(load_experiment("notebook@1", ["dataset.shards=2"]), until="trajectories")
        garbage = cli("gc", "--forget", "notebook@1", "--json").json["garbage"]
        assert str(begun.path("trajectories", 1)) not in [row["path"] for row in garbage]

    def test_gc_says_which_runs_would_lose_their_reports_and_forgets_one(self, cli, in_week_old):
        def verdicts():
            return {row["name"]: row["verdict"] for row in cli("runs", "--json").json}

        before = verdicts()
        assert "To keep them: craftline gc --delete toy@1" in cli("gc").out
        assert cli("gc", "toy@1", "--delete", "--json").json["runs_losing_reports"] == []
        assert verdicts() == before

        cli("gc", "--forget", "toy@2", "--delete")
        assert verdicts() == {"toy@1": "no report", "notebook@1": before["notebook@1"]}
        assert keep(load_experiment("toy@1", ["seed=7"]), in_week_old) == "toy@3"

    def test_a_home_from_before_runs_were_kept_still_lists_its_reports(self, cli, week_old, in_week_old):
        shutil.rmtree(in_week_old / "runs")
        rows = {row["name"]: row for row in cli("runs", "--json").json}
        assert rows.keys() == {"toy", "notebook"}
        assert rows["toy"]["lead"] == week_old[1]["toy@2"].summary["controls"]["baseline"]["mean"]

    def test_a_result_shows_its_findings_in_a_notebook(self, week_old):
        result = week_old[1]["toy@1"]
        assert len(repr(result)) < 200
        assert result.summary["verdict"] in repr(result)
        html = result._repr_html_()
        assert f"Verdict: {result.summary['verdict']}" in html
        assert "<style" not in html  # the report's is escaped, inside its frame


def test_the_same_settings_are_one_run_wherever_their_files_are_and_however_they_are_run(tmp_path):
    home = tmp_path / "home"
    first = copy_of_the_toy(tmp_path / "first")
    moved = copy_of_the_toy(tmp_path / "moved")
    assert keep(load_experiment(first), home) == "toy@1"
    assert keep(load_experiment(moved, ["execution.workers=2"]), home, until="returns") == "toy@1"
    assert keep(load_experiment(first, ["seed=1"]), home) == "toy@2"
    assert load_experiment("toy", home=home).seed == 1
    assert keep(load_experiment("toy@1", home=home), home) == "toy@1"
    assert load_experiment("toy", home=home).seed == 0


def test_a_name_keeps_its_meaning_after_its_code_is_edited(tmp_path):
    home = tmp_path / "home"
    file = copy_of_the_toy(tmp_path / "work")
    keep(load_experiment(file), home)
    before = fingerprints(load_experiment(file), home)
    assert load_experiment("toy@1", home=home) == load_experiment(file)
    game = load_experiment(file).env.name
    pinned = plugins.pin(game, "env.name")

    with (tmp_path / "work" / "toys.py").open("a") as module:
        module.write("\nKEY = 'secret'\n")
    assert keep(load_experiment(file), home) == "toy@2"
    assert fingerprints(load_experiment("toy@1", home=home), home) == before
    assert fingerprints(load_experiment("toy@2", home=home), home) != before
    assert plugins.load(pinned, {pinned: game}, "env.name").__name__ == "Signs"  # as an old manifest asks for it
    assert {stat.S_IMODE(copy.stat().st_mode) for copy in Home.at(home).copied_files.iterdir()} == {0o700}


def test_a_name_keeps_its_helper_module_in_a_notebook_that_has_imported_the_edited_one(tmp_path, monkeypatch):
    (tmp_path / "kept_helper.py").write_text("WORD = 'old'")
    (tmp_path / "wording.py").write_text("from kept_helper import WORD\ndef describe(observation):\n    return WORD")
    monkeypatch.syspath_prepend(tmp_path)
    experiment = load_experiment(TOY, {"env.describe": f"{tmp_path}/wording.py:describe"})
    keep(experiment, tmp_path / "home", until=None)
    before = fingerprints(experiment, tmp_path / "home")

    (tmp_path / "kept_helper.py").write_text("WORD = 'edited'")
    assert importlib.import_module("kept_helper").WORD == "edited"
    kept = load_experiment("toy@1", home=tmp_path / "home")
    assert fingerprints(kept, tmp_path / "home") == before

    for reference, word in ((kept.env.describe, "old"), ("wording:describe", "edited")):
        pinned = plugins.pin(reference, "env.describe")
        assert plugins.load(pinned, {pinned: reference}, "env.describe")(None) == word


def test_a_name_never_shows_what_was_built_after_its_models_folder_changed(tmp_path):
    home = tmp_path / "home"
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "weights.txt").write_text("first")
    experiment = load_experiment(TOY, {"labeller.model": tmp_path / "model"})
    assert keep(experiment, home, until=None) == "toy@1"
    (tmp_path / "model" / "weights.txt").write_text("retrained")
    assert keep(experiment, home, until=None) == "toy@2"

    def reasons(name):
        return {state.asset: state.reason for state in pipeline.status(name, home).assets}

    assert reasons("toy@1")["report"] == "its data, model or code is no longer what toy@1 had"
    assert reasons("toy@1")["ppo_policy"] == reasons("toy@2")["report"] == "not in the store"


def test_a_name_keeps_its_model_after_the_hub_moves_on(tmp_path, monkeypatch):
    main_branch = ["a" * 40]

    def resolve_hub_name(self, model, revision, remembered, field):
        if not self._online or revision != "main":
            return remembered
        return ResolvedModel(main_branch[0], width=8, layers=2)

    monkeypatch.setattr(ModelResolver, "_resolve_hub_name", resolve_hub_name)
    experiment = load_experiment(TOY, [f"player={{enabled: true, model: {MODEL}}}"])
    assert keep(experiment, tmp_path, until=None) == "toy@1"
    before = fingerprints(experiment, tmp_path)

    main_branch[0] = "b" * 40
    assert keep(experiment, tmp_path, until=None) == "toy@2"
    assert fingerprints(experiment, tmp_path) != before
    assert fingerprints(load_experiment("toy@1", home=tmp_path), tmp_path) == before
    assert keep(load_experiment("toy@1", home=tmp_path), tmp_path, until=None) == "toy@1"


def test_a_sweep_and_each_of_its_variants_has_a_name(cli, tmp_path):
    file = copy_of_the_toy(tmp_path / "work")
    for name in ("short", "long"):
        (tmp_path / "work" / f"{name}.jinja").write_text(name + " {{ scene }}")
    variants = f"{{a: {{labeller.template: {tmp_path}/work/short.jinja}}, b: {{labeller.template: work/long.jinja}}}}"
    sweep = load_experiment(file, [f"sweep={{variants: {variants}, awr.beta: [1, 10]}}"])
    keep(sweep, ".craftline")
    before = fingerprints(sweep, ".craftline")
    shutil.rmtree(tmp_path / "work")

    names = [row["name"] for row in cli("runs", "--json").json]
    assert names == ["toy@1", "toy--a_beta-1@1", "toy--a_beta-10@1", "toy--b_beta-1@1", "toy--b_beta-10@1"]
    assert fingerprints(load_experiment("toy@1"), ".craftline") == before
    assert fingerprints(load_experiment("toy--b_beta-1@1"), ".craftline") == [before[2]]
    assert load_experiment("toy--b_beta-1@1", {"awr.beta": 7}).name == "toy"
    assert keep(load_experiment("toy--b_beta-1@1"), ".craftline") == "toy--b_beta-1@1"
    assert "such as toy--a_beta-1@1" in cli("lineage", "toy@1:ppo").err


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_reads_back_as_it_was_run(preset, tmp_path):
    experiment = load_experiment(preset)
    name = keep_run(experiment, Home.at(tmp_path), plans=[]).name
    assert load_experiment(name, home=tmp_path) == experiment


def test_runs_that_start_at_once_get_names_of_their_own(tmp_path):
    def start(seed):
        return keep_run(load_experiment("smoke", {"seed": seed}), Home.at(tmp_path), plans=[]).name

    with ThreadPoolExecutor(4) as pool:
        names = list(pool.map(start, range(8)))
    assert [load_experiment(name, home=tmp_path).seed for name in names] == list(range(8))


def test_a_dictionary_reads_like_the_same_file(tmp_path):
    settings = {
        "extends": "smoke",
        "name": "mine",
        "awr": {"beta": 5, "seeds": [3, 4]},
        "ppo.width": 64,
        "sweep": {"seed": [0, 1]},
    }
    file = tmp_path / "mine.yaml"
    file.write_text(json.dumps(settings))
    assert load_experiment(settings, {"awr.steps": 7}) == load_experiment(file, {"awr.steps": 7})
    assert load_experiment({"sweep": {"seed": range(2), "awr.beta": np.array([1.0, 2.0])}}).sweep == {
        "seed": (0, 1),
        "awr.beta": (1, 2),
    }
    assert load_experiment({"extends": "smoke"}).name == "experiment"


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"awr": {"beat": 5}}, "unknown key awr.beat. Did you mean awr.beta"),
        ({"awr": {"beta": -1}}, "awr.beta is -1"),
        ({"awr": {"beta": 1}, "awr.beta": 2}, "awr.beta is repeated"),
        ({"evaluation": {"conditions": 5}}, "has no 5"),
        ({"extends": "smok"}, "smok is not a preset"),
        ({"labeller": {"model": "https://me:secret@host/model"}}, "holds a password"),
    ],
)
def test_a_mistake_in_a_dictionary_is_blamed_on_the_dictionary(settings, problem):
    with pytest.raises(BadInput, match=f"^The experiment's dictionary: .*{problem}"):
        load_experiment(settings)
