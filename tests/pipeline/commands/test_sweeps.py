import json
from collections import Counter
from pathlib import Path

import dagster as dg
import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect

from assets.experiment.sweeps import variants_of
from pipeline import BadInput, load_experiment, materialize, status
from pipeline.definitions import build_definitions
from pipeline.orchestration.dagster_instance import open_instance
from resources.home.layout import Home
from tests.helpers import TOY, build, names_in
from tests.pipeline.browser import open_page
from tests.pipeline.phone import check_on_a_phone

SWEEP = f"""\
extends: {TOY}
awr: {{arms: [real], beta: 3, learning_rate: 0.01}}
evaluation: {{curve: 2}}
sweep:
  awr.beta: [0.1, 1e1]
  seed: [0, 1]
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "study.yaml"
    path.write_text(SWEEP)
    return path


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    home = tmp_path_factory.mktemp("swept")
    path = home / "study.yaml"
    path.write_text(SWEEP)
    return path, home, materialize(load_experiment(path), home)


@pytest.mark.slow
def test_a_sweep_over_beta_and_two_ppo_seeds_labels_each_dataset_once(cli, swept):
    path, home, result = swept
    assert list(result.variants) == [f"study--beta-{beta}_seed-{seed}" for beta in ("0.1", "10") for seed in (0, 1)]
    built = Counter(s.asset for variant in result.variants.values() for s in variant.assets if s.state == "built")
    assert [built[asset] for asset in ("ppo_policy", "hidden_states", "awr_policy", "report")] == [2, 2 * 2, 4 * 2, 4]
    assert len(list(home.glob("store/hidden_states/*"))) == 4
    assert len(result.assets) == len(Home(home).store.folders())
    assert names_in(cli("status", path, "--home", home, "--json").json, "missing") == set()
    assert cli("run", path, "--home", home).out.count("Report: ") == 4


def test_a_dry_run_counts_shared_labels_once(cli, file):
    whole, one = (cli("run", file, "--dry-run", "--json", *more).json for more in ([], ["--set=seed=0"]))
    assert (
        whole["needs"]["labels"]
        == 2 * one["needs"]["labels"]
        == 2 * cli("run", TOY, "--dry-run", "--json").json["needs"]["labels"]
    )


def test_a_variant_that_cannot_be_planned_is_refused_before_any_runs(cli, file):
    reply = cli("run", file, "--set=sweep.dataset.imported=[null, absent]", "--json")
    assert (reply.status, reply.json["error"]["field"]) == (2, "dataset.imported")
    assert Home.at(None).store.folders() == []


@pytest.mark.slow
def test_compare_measures_each_variant_against_the_first(cli, swept):
    path, home, result = swept
    found = cli("compare", path, "--home", home, "--json").json
    assert list(found["settings"]) == ["seed", "awr.beta"]
    old, *others = (np.array(v.summary["arms"]["real"]["seed_means"]) for v in result.variants.values())
    rows = [row for row in found["differences"] if row["player"] == "real"]
    assert [row["mean"] for row in rows] == pytest.approx([(new - old).mean() for new in others])


@pytest.mark.slow
def test_a_curve_plays_earlier_weights_and_ends_at_the_evaluation(swept, tmp_path):
    variant = swept[2].variants["study--beta-10_seed-0"]
    curve = pl.read_parquet(variant.path("evaluation_curve", "real/0") / "curve.parquet")
    assert (
        curve.filter(step=10)
        .drop("step")
        .equals(pl.read_parquet(variant.path("evaluation", "real/0") / "episodes.parquet"))
    )
    shorter = build(
        tmp_path, "awr={arms: [real], seeds: [0], steps: 5, learning_rate: 0.01, beta: 10}", until="evaluation"
    )
    assert (
        curve.filter(step=5)
        .drop("step")
        .equals(pl.read_parquet(shorter["evaluation[real/0]"].path / "episodes.parquet"))
    )
    assert [point["step"] for point in variant.summary["curves"]["ppo"]] == [128, 256]


def test_snapshots_survive_an_interruption(tmp_path, interrupt):
    overrides = ["awr={arms: [baseline], seeds: [0]}", "evaluation.curve=5", "execution.checkpoint_seconds=0"]
    whole = build(tmp_path / "whole", *overrides, until="awr_policy")["awr_policy[baseline/0]"]
    build(tmp_path / "parts", *overrides, until="hidden_stats")
    interrupt("training", 7)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path / "parts", *overrides, until="awr_policy")
    resumed = build(tmp_path / "parts", *overrides, until="awr_policy")["awr_policy[baseline/0]"].manifest
    assert (resumed.summary["resumed_at_step"], resumed.digest) == (7, whole.manifest.digest)


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_the_comparison_page_shows_the_same_numbers_in_a_browser(cli, swept):
    found = cli("compare", swept[0], "--home", swept[1], "--json").json
    with open_page() as page:
        problems = []
        page.on("pageerror", problems.append)
        page.on("requestfailed", problems.append)
        page.goto(Path(found["page"]).as_uri())
        expect(page.locator("#settings th")).to_have_text(["", "seed", "awr.beta"])
        expect(page.locator("#differences tr")).to_have_count(1 + 3 * 2)
        last = next(row for row in reversed(found["differences"]) if row["player"] == "real")
        cells = page.locator("#differences tr").last.locator("td")
        expect(cells.nth(3)).to_have_text(f"{last['mean']:+.2f}".replace("-", "−"))
        expect(cells.nth(5)).to_have_text(f"{last['probability_of_improvement']:.2f}")
        expect(page.locator("img.curve")).to_have_count(2)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert min(check_on_a_phone(page)) > 0
        assert problems == []


@pytest.mark.slow
def test_an_experiment_is_compared_with_a_checkpoint_on_its_own_worlds(cli, toy_home, toy_run):
    policy = toy_home / toy_run[1].path("awr_policy", "baseline/0").relative_to(toy_run[0])
    rows = {row["player"]: row for row in cli("compare", policy, TOY, "--home", toy_home, "--json").json["differences"]}
    first_seed, second_seed = toy_run[1].summary["arms"]["baseline"]["seed_means"]
    assert (rows["baseline"]["mean"], rows["baseline"]["over"]) == (
        pytest.approx((second_seed - first_seed) / 2),
        "2 against 1 unpaired seeds, 6 paired worlds",
    )
    assert rows["ppo"]["over"] == "6 paired worlds"


@pytest.mark.slow
def test_a_sweep_over_seed_is_compared_as_far_as_it_has_come_and_then_pooled(cli, toy_home):
    sweep = (TOY, "--home", toy_home, "--set=sweep={seed: [0, 1]}", "--set=awr.arms=[baseline, real]")
    found = cli("compare", *sweep, "--json").json
    assert (list(found["unfinished"]), found["pooled"]) == (["toy--seed-1"], {})

    build(toy_home, "seed=1", "awr.arms=[baseline, real]")
    build(toy_home, "awr.arms=[baseline, real]")
    result = status(load_experiment(TOY, [option.removeprefix("--set=") for option in sweep[3:]]), toy_home)
    each = [variant.summary["differences"]["real - baseline"]["mean"] for variant in result.variants.values()]
    for pooled in (result.pooled, cli("compare", *sweep, "--json").json["pooled"]):
        assert pooled["toy"]["differences"]["real - baseline"]["seed_means"] == pytest.approx(each)
    assert "This pools 2 datasets" in cli("run", *sweep).out


def test_compare_refuses_what_has_not_run_or_stands_alone(cli, file, toy_run):
    assert "Run `craftline run" in cli("compare", file).err
    assert "only one thing" in cli("compare", TOY, "--home", toy_run[0]).err


@pytest.mark.slow
def test_each_variant_has_its_own_assets_job_and_schedule_in_dagster(file, tmp_path):
    home = Home(tmp_path)
    definitions = build_definitions(str(file), home, ["seed=0", "schedule.cron='0 2 * * *'"])
    dg.Definitions.validate_loadable(definitions)
    assert (len(definitions.jobs), len(definitions.schedules)) == (2, 2)
    config = {"resources": {"experiment": {"config": {"assets": ["awr_policy"], "partitions": "real/0"}}}}
    with open_instance(home) as instance:
        definitions.resolve_job_def("run_study__beta_10").execute_in_process(config, instance)
    variants = status(load_experiment(file, ["seed=0"]), tmp_path).variants
    fresh = [name for name, v in variants.items() for s in v.assets if (s.asset, s.state) == ("awr_policy", "fresh")]
    assert fresh == ["study--beta-10"]


def test_a_sweep_takes_lists_paths_and_nested_keys_and_survives_config(cli, tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "p.jinja").write_text(folder + "{{ scene }}")
    path = tmp_path / "s.yaml"
    path.write_text("sweep:\n  awr:\n    seeds: [[0, 1], [2]]\n  labeller.template: [a/p.jinja, b/p.jinja]")
    variants = variants_of(load_experiment(path))
    assert [variant.awr.seeds for variant in variants] == [(0, 1), (0, 1), (2,), (2,)]
    assert variants[1].labeller.template == str(tmp_path / "b" / "p.jinja")
    assert len({variant.name for variant in variants}) == 4
    again = tmp_path / "again.yaml"
    again.write_text(json.dumps(cli("config", path, "--json").json))
    assert load_experiment(again) == load_experiment(path)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("awr.betta: [1, 2]", "Did you mean awr.beta"),
        ("awr.beta: 5", "must be a list"),
        ("awr.beta: []", "must be a list"),
        ("awr.beta: [1, -1]", "awr.beta is '-1'"),
        ("name: [a, b]", "can't be swept"),
        (f"seed: {list(range(300))}", "more than 256 variants"),
    ],
    ids=range(6),
)
def test_a_bad_sweep_is_refused_with_its_line(tmp_path, line, words):
    path = tmp_path / "s.yaml"
    path.write_text(f"sweep:\n  {line}")
    with pytest.raises(BadInput, match=f"line 2: .*{words}"):
        load_experiment(path)
