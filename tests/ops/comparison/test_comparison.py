import numpy as np
import polars as pl
import pytest
from scipy import stats

from ops.comparison.comparison import Entry, compare
from ops.comparison.page import comparison_page
from ops.envs.settings import CLASSIC, FULL
from ops.evaluation.results import Results


def entry(name, returns_by_seed, is_checkpoint=False, **settings):
    results = {seed: Results(pl.DataFrame({"return": r}), [], None, False) for seed, r in returns_by_seed.items()}
    return Entry(name, {"env.name": CLASSIC, "evaluation.seed": 0} | settings, {"real": results}, is_checkpoint)


def test_experiments_are_paired_by_the_seeds_that_they_share_as_scipy_pairs_them():
    old, new = {0: 1.0, 1: 5.0, 2: 9.0, 3: 4.0, 7: 99.0}, {3: 4.0, 2: 9.5, 1: 7.0, 0: 2.0}
    entries = [entry(name, {s: [m - 1, m + 1] for s, m in means.items()}) for name, means in (("a", old), ("b", new))]
    [row], pair = compare(entries)["differences"], [np.array([side[seed] for seed in range(4)]) for side in (new, old)]
    assert (row["mean"], row["over"]) == (pytest.approx(3.5 / 4), "4 seeds")
    assert row["interval"] == pytest.approx(stats.ttest_rel(*pair).confidence_interval())
    assert row["probability_of_improvement"] == pytest.approx(stats.mannwhitneyu(*pair).statistic / 16)


def test_checkpoints_are_paired_by_world():
    old, new = [1.0, 8.0, 3.0], [2.0, 8.5, 5.0]
    [row] = compare([entry("a", {0: old}, True), entry("b", {0: new}, True)])["differences"]
    assert (row["over"], row["interval"]) == (
        "3 worlds",
        pytest.approx(stats.ttest_rel(new, old).confidence_interval()),
    )


@pytest.mark.parametrize(
    ("is_checkpoint", "seed", "settings"),
    [(False, 1, {}), (False, 0, {"env.name": FULL}), (True, 0, {"evaluation.seed": 1})],
)
def test_what_cannot_be_paired_gets_no_number(is_checkpoint, seed, settings):
    entries = [entry("a", {0: [1.0, 2.0]}, is_checkpoint), entry("b", {seed: [3.0, 5.0]}, is_checkpoint, **settings)]
    [row] = compare(entries)["differences"]
    assert (row["mean"], row["probability_of_improvement"]) == (None, None)


def test_names_and_settings_stay_text_in_the_page():
    page = comparison_page(compare([entry("a", {0: [1.0]}, x=1), entry(r"<i>$\bad$", {0: [2.0]}, x="<script>")]))
    assert "&lt;script&gt;" in page
    assert "<i>" not in page
