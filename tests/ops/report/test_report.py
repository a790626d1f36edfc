import re

import numpy as np
import polars as pl
import pytest
import scipy.stats

from ops.report.verdict import judge, paired_differences
from tests.helpers import ONE_POLICY, build

BASELINE = [1.0, 5.0, 9.0]  # seeds far apart, so that only pairing can see a small difference


@pytest.mark.parametrize(
    ("real", "shuffled", "verdict"),
    [
        ([2.0, 6.1, 9.9], BASELINE, "gain"),
        ([2.0, 6.1, 9.9], [2.1, 6.0, 9.9], "inconclusive"),
        ([0.0, 4.1, 7.9], BASELINE, "loss"),
        ([2.0, 4.5, 9.9], [0.0, 2.5, 7.9], "no measurable difference"),
        (BASELINE, BASELINE, "no measurable difference"),
        ([99.0], [0.0], "no verdict"),
        ([2.0, 6.1, 9.9], None, "no verdict"),
    ],
)
def test_a_gain_needs_real_to_beat_both_controls(real, shuffled, verdict):
    arms = {"real": real, "baseline": BASELINE[: len(real)], "shuffled": shuffled}
    means = {arm: dict(enumerate(values)) for arm, values in arms.items() if values}
    assert judge(paired_differences(means)).word == verdict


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
        assert row["interval"] == interval(returns(arm).mean(axis=1))
    difference = result.summary["differences"]["real - baseline"]
    assert difference["mean"] == pytest.approx(returns("real").mean() - returns("baseline").mean())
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
    (template := tmp_path / "t.jinja").write_text("<script>alert(1)</script> {{ scene }}")
    report = build(toy_home, *ONE_POLICY, f"labeller.template={template}")["report"]
    page = report.read_bytes("index.html").decode()
    assert report.read_json("summary.json")["arms"]["real"]["interval"] is None
    assert "No verdict" in page
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page
