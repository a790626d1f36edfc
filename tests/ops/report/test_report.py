import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import scipy.stats

from ops.evaluation.comparison import difference_of_tables, mean_of_table
from ops.report.table import results_table
from resources.store.artifact import Artifact
from tests.helpers import ONE_POLICY, build
from tests.pipeline.browser import open_page
from tests.pipeline.phone import check_on_a_phone


def test_the_summary_follows_from_the_episode_files(toy_run):
    result = toy_run[1]

    def returns(player, seeds=(0, 1)):
        paths = [result.path("evaluation", f"{player}/{seed}") / "episodes.parquet" for seed in seeds]
        return np.array([pl.read_parquet(path)["return"] for path in paths])

    def interval(values):
        return pytest.approx(
            list(scipy.stats.t.interval(0.95, len(values) - 1, values.mean(), scipy.stats.sem(values)))
        )

    assert list(result.summary["arms"]) == ["baseline", "real", "zero", "shuffled"]
    for arm, row in result.summary["arms"].items():
        assert row["mean"] == pytest.approx(returns(arm).mean())
        assert row["iqm"] == pytest.approx(scipy.stats.trim_mean(returns(arm).ravel(), 0.25))
        assert row["seeds"] == [0, 1]
        assert row["interval"] == pytest.approx(mean_of_table(returns(arm)).interval)
    difference = result.summary["differences"]["real - baseline"]
    assert difference["mean"] == pytest.approx(returns("real").mean() - returns("baseline").mean())
    assert difference["interval"] == pytest.approx(difference_of_tables(returns("real"), returns("baseline")).interval)
    assert result.summary["references"]["random"]["interval"] == interval(returns("random", [0])[0])


def test_the_page_is_self_contained_and_shows_the_whole_lineage(toy_run):
    result = toy_run[1]
    page = (result.report / "index.html").read_text()
    assert all(target.startswith("data:") for target in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert page.count("<img") == 4
    assert all(state.fingerprint in page for state in result.assets if state.asset != "report")
    assert f"{result.summary['arms']['real']['mean']:.2f}" in page
    assert "this one dataset" in page


def test_one_seed_gives_a_page_without_a_verdict_and_users_text_stays_text(toy_home, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text("<script>alert(1)</script> {{ scene }}")
    report = build(toy_home, *ONE_POLICY, f"labeller.template={template}")["report"]
    page = report.read_bytes("index.html").decode()
    assert report.read_json("summary.json")["arms"]["real"]["interval"] is None
    assert "No verdict" in page
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_on_a_phone_the_first_screen_has_the_answer_and_every_controls(toy_run):
    summary = toy_run[1].summary
    with open_page() as page:
        page.set_viewport_size({"width": 375, "height": 812})
        page.goto((toy_run[1].report / "index.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert f"{summary['arms']['real']['mean']:.2f} a game with the model" in page.inner_text(".verdict")
        answers = [row["answer"].replace("not shown", "unproven").capitalize() for row in summary["controls"].values()]
        assert "Unproven" in answers
        assert "not shown" not in page.inner_text("body").lower()
        assert page.locator("#controls .answer").all_inner_texts() == answers
        assert page.evaluate("document.querySelector('#controls').getBoundingClientRect().bottom") < 812
        assert f"{summary['detectable_effect']:.2f}" in page.inner_text("#power")
        assert check_on_a_phone(page)[1] == 4


def test_percent_of_best_is_explained_wherever_it_is_shown(toy_run, smoke_run):
    without_best = toy_run[1].report
    with_best = Path(smoke_run[1]["report", None])
    for report, count in [(without_best, 0), (with_best, 1)]:
        in_terminal = results_table(Artifact.open(report).read_json("summary.json"))
        for text in (in_terminal, (report / "index.html").read_text()):
            assert text.count("% of best") == 2 * count
            assert text.count("% of best is the mean return as a percentage of the most") == count
