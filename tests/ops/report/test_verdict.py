import re

import numpy as np
import pytest

from ops.evaluation.comparison import Returns, difference_of_tables
from ops.report.settings import ReportRecipe
from ops.report.summary import summarise_returns
from ops.report.sweep import pooled_verdicts
from ops.report.verdict import Evidence
from tests.ops.report.studies import as_results, mix_of

# Seeds and worlds far apart, so that only pairing can see a small difference.
SHARED = np.array([[1.0], [5.0], [9.0]]) + 3 * np.arange(32)
ALL = {"real": 1, "baseline": 0, "zero": 0, "shuffled": 0, "lexical": 0, "untrained": 0}


def tables(means, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.3, (len(means), *SHARED.shape))
    arms = zip(means.items(), noise - noise.mean(axis=(1, 2), keepdims=True), strict=True)
    return {arm: SHARED + mean + arm_noise for (arm, mean), arm_noise in arms if mean is not None}


def judge(by_arm, margin=None):
    return Evidence({arm: Returns.of_seeds(table) for arm, table in by_arm.items()}, margin=margin).verdict


def pooled_verdict(datasets):
    [verdict] = pooled_verdicts([mix_of(datasets)]).values()
    return verdict


@pytest.mark.parametrize(
    ("changes", "word", "words"),
    [
        ({}, "gain", "every stand-in"),
        ({"untrained": None}, "gain", r"\(untrained\) did not run, so the model's architecture"),
        ({"lexical": None}, "gain", r"\(lexical\) did not run"),
        ({"lexical": None, "untrained": None}, "inconclusive", "Add lexical or untrained to awr.arms"),
        ({"zero": 1.5}, "inconclusive", r"lost to .*\(zero\), so the larger network"),
        ({"shuffled": 1}, "inconclusive", r"did not beat .*\(shuffled\)"),
        ({"lexical": 1}, "inconclusive", "holding them as a memory"),
        ({"untrained": 1}, "inconclusive", "not its training"),
        ({"baseline": 2}, "loss", "worse"),
        ({"baseline": 1}, "no measurable difference", "Luck"),
        ({"baseline": 1, "oracle": 1}, "no measurable difference", "may have had no room for a gain"),
        ({"baseline": 1, "oracle": 2}, "no measurable difference", "there was room for a gain"),
        ({"oracle": 0}, "gain", r"that ran\. The data allows a gain of at most 1\.\d\d over \w+\.$"),
        ({"oracle": 0, "lexical": 1}, "inconclusive", r"at most 0\.\d\d over lexical\.$"),
        ({"baseline": None}, "no verdict", "real and baseline in awr.arms"),
    ],
)
def test_a_gain_needs_real_to_beat_every_control_and_a_decisive_one(changes, word, words):
    verdict = judge(tables(ALL | changes))
    assert verdict.word == word
    assert re.search(words, verdict.explanation)


@pytest.mark.parametrize(
    ("changes", "margin", "word"),
    [
        ({"baseline": 1}, 0.5, "no useful gain"),
        ({"baseline": 1}, 0.01, "no measurable difference"),
        ({"lexical": 1}, 0.8, "no useful gain"),
        ({}, 2, "no useful gain"),
        ({}, 0.5, "gain"),
        ({"baseline": 2}, 0.5, "loss"),
    ],
)
def test_a_margin_that_any_control_rules_out_is_no_useful_gain(changes, margin, word):
    assert judge(tables(ALL | changes), margin).word == word


def test_against_the_baseline_the_largest_gain_is_the_end_of_the_interval():
    by_arm = tables({"real": 1, "baseline": 1})
    _, high = difference_of_tables(by_arm["real"], by_arm["baseline"]).interval
    assert f"a gain of at most {high:.2f} over baseline" in judge(by_arm).explanation


@pytest.mark.parametrize("shift", [0, 5], ids=["the same worlds", "different worlds"])
def test_one_world_more_on_three_tied_seeds_is_no_gain(shift):
    real, others = (
        np.array([np.roll(np.arange(32) < wins, shift * (seed + wins % 2 * 3)) for seed in range(3)], float)
        for wins in (31, 30)
    )
    assert judge(dict.fromkeys(ALL, others) | {"real": real}).word == "no measurable difference"


def test_one_seed_gives_no_verdict():
    assert judge({arm: table[:1] for arm, table in tables(ALL).items()}).word == "no verdict"


def test_online_arms_are_judged_by_their_own_controls():
    online = {f"online_{arm}": mean for arm, mean in (ALL | {"lexical": 1}).items()}
    summary = summarise_returns(as_results(tables(ALL | online)), ReportRecipe())
    assert (summary["verdict"], summary["offline"]["verdict"]) == ("inconclusive", "gain")
    assert [name for name, row in summary["controls"].items() if row["answer"] != "yes"] == ["lexical"]


@pytest.mark.parametrize(("gains", "word"), [([1, 1.1, 0.9], "gain"), ([0.5, 3, 0.6], "no measurable difference")])
def test_a_pooled_verdict_takes_the_dataset_as_its_unit(gains, word):
    studies = [tables(ALL | {"real": gain}, seed) for seed, gain in enumerate(gains)]
    assert {judge(study).word for study in studies} == {"gain"}
    pooled = pooled_verdict(studies)
    assert (pooled["verdict"], pooled["differences"]["real - zero"]["seed_means"]) == (word, pytest.approx(gains))
    assert "the teacher, of the dataset" in pooled["scope"]


def test_one_training_seed_is_pooled_offline_but_not_online():
    def pooled(means):
        studies = [{arm: table[:1] for arm, table in tables(means, seed).items()} for seed in range(3)]
        return pooled_verdict(studies)["verdict"]

    assert (pooled(ALL), pooled({f"online_{arm}": mean for arm, mean in ALL.items()})) == ("gain", "no verdict")


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [1, 3])
def test_a_pooled_study_finds_its_detectable_effect_about_four_times_in_five(seeds):
    generator = np.random.default_rng(0)

    def study(lead):
        def returns(mean):
            return mean + generator.normal(0, 0.3) + generator.normal(0, 1, (seeds, 24))

        datasets = [{"real": returns(lead), "baseline": returns(0)} for _ in range(5)]
        return pooled_verdict(datasets)

    effect = np.mean([study(0)["detectable_effect"] for _ in range(20)])
    assert 0.65 < np.mean([study(effect)["controls"]["baseline"]["answer"] == "yes" for _ in range(60)]) < 0.95
