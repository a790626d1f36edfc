from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import stats

from ops.envs.settings import CLASSIC, FULL
from ops.evaluation.comparison import difference_of_tables
from ops.evaluation.results import Results
from ops.report.comparison_page import comparison_page
from ops.report.entries import ComparedEntry, compare_entries


def as_results(returns_by_seed):
    return {seed: Results(pl.DataFrame({"return": r}), [], None, False) for seed, r in returns_by_seed.items()}


def entry(name, returns_by_seed, is_checkpoint=False, **settings):
    results = {"real": as_results(returns_by_seed)}
    return ComparedEntry(name, {"env.name": CLASSIC, "evaluation.seed": 0} | settings, results, is_checkpoint)


def page_of(comparison):
    return comparison_page(comparison | {"answers": [], "pooled": {}, "sweeps": {}, "conditions": []})


def test_experiments_are_paired_by_the_seeds_and_worlds_that_they_share():
    old, new = np.random.default_rng(0).normal(size=(2, 5, 8))
    entries = [entry("a", dict(enumerate(old))), entry("b", {seed: new[seed, :6] for seed in (3, 2, 1, 0)})]
    [row], pair = compare_entries(entries)["differences"], (new[:4, :6], old[:4, :6])
    assert (row["mean"], row["over"]) == (pytest.approx(np.subtract(*pair).mean()), "4 paired seeds, 6 paired worlds")
    assert row["interval"] == pytest.approx(difference_of_tables(*pair).interval)
    assert row["probability_of_improvement"] == pytest.approx(stats.mannwhitneyu(*np.mean(pair, axis=2)).statistic / 16)


@pytest.mark.parametrize(("seed", "over"), [(0, "5 paired worlds"), (1, "5 against 5 unpaired worlds")])
def test_checkpoints_are_paired_only_on_the_same_worlds(seed, over):
    old, new = [1.0, 8.0, 3.0, 4.0, 6.0], [2.0, 8.5, 5.0, 4.1, 5.0]
    entries = [entry("a", {0: old}, True), entry("b", {0: new}, True, **{"evaluation.seed": seed})]
    [row] = compare_entries(entries)["differences"]
    expected = stats.ttest_ind(new, old, equal_var=False) if seed else stats.ttest_rel(new, old)
    assert (row["over"], row["interval"]) == (over, pytest.approx(expected.confidence_interval()))
    assert row["probability_of_improvement"] is None


@pytest.mark.parametrize(("game", "has_jax_worlds"), [(CLASSIC, False), ("CoinrunEasy-v0", True)])
def test_one_seed_is_not_enough_to_pair_worlds_of_another_kind_or_procgens_levels(game, has_jax_worlds):
    first, second = (entry(name, {0: [1.0, 2.0, 4.0]}, True, **{"env.name": game}) for name in "ab")
    [row] = compare_entries([first, replace(second, has_jax_worlds=has_jax_worlds)])["differences"]
    assert row["over"] == "3 against 3 unpaired worlds"


def test_the_same_policies_on_other_worlds_are_rarely_called_different_however_many_are_compared():
    generator, alarms = np.random.default_rng(0), []
    for _ in range(200):
        returns = generator.normal(size=(5, 1, 32)) + generator.normal(0, 0.5, size=(5, 3, 32))
        entries = [entry(str(n), dict(enumerate(table)), **{"evaluation.seed": n}) for n, table in enumerate(returns)]
        alarms.append(any(np.prod(row["interval"]) > 0 for row in compare_entries(entries)["differences"]))
    assert 0 < np.mean(alarms) <= 0.07


def test_different_games_get_no_number_and_one_seed_gets_no_interval_or_probability():
    entries = [entry("a", {0: [1.0, 2.0]}), entry("b", {0: [3.0, 5.0]}), entry("c", {0: [1.0]}, **{"env.name": FULL})]
    rows = [
        (row["mean"], row["interval"], row["probability_of_improvement"])
        for row in compare_entries(entries)["differences"]
    ]
    assert rows == [(2.5, None, None), (None, None, None)]


def test_each_variant_has_its_own_controls_and_an_unfinished_one_has_no_verdict():
    noise = np.random.default_rng(0).normal(size=(3, 3, 32))

    def study(name, gain, missing=()):
        arms = zip(("real", "baseline", "lexical"), noise + np.array([gain, 0, 0])[:, None, None], strict=True)
        results = {arm: as_results(dict(enumerate(returns))) for arm, returns in arms}
        return ComparedEntry(name, {"env.name": CLASSIC, "evaluation.seed": 0}, results, missing=missing)

    found = compare_entries(
        [study("a", 0), study("b", 3), study("c", 3, ["one"]), ComparedEntry("d", {}, {}, missing=["all"])]
    )
    assert [row["verdict"] for row in found["verdicts"]] == ["no measurable difference", "gain", "unfinished"]
    assert found["verdicts"][1]["controls"]["lexical"]["mean"] == pytest.approx(3 + (noise[0] - noise[2]).mean())
    assert found["unfinished"] == {"c": ["one"], "d": ["all"]}
    assert "<code>d</code> is unfinished" in page_of(found)


def test_where_the_first_variant_has_not_run_the_others_are_still_compared():
    teacher_only = replace(entry("a", {}), results={"ppo": as_results({0: [1.0, 2.0]})}, missing=["real"])
    found = compare_entries([teacher_only, entry("b", {0: [1.0, 2.0]}), entry("c", {0: [3.0, 5.0]})])
    assert (found["reference"], [row["mean"] for row in found["differences"]]) == ("b", [2.5])


def test_names_and_settings_stay_text_in_the_page():
    page = page_of(compare_entries([entry("a", {0: [1.0]}, x=1), entry(r"<i>$\bad$", {0: [2.0]}, x="<script>")]))
    assert "&lt;script&gt;" in page
    assert "<i>" not in page
