import re

import numpy as np
import polars as pl
import pytest

from ops.evaluation.results import Results
from ops.report.summary import pooled_verdict, summarise
from ops.report.verdict import judge, paired_differences

# Seeds and worlds far apart, so that only pairing can see a small difference.
SHARED = np.array([[1.0], [5.0], [9.0]]) + 3 * np.arange(32)
ALL = {"real": 1, "baseline": 0, "zero": 0, "shuffled": 0, "lexical": 0, "untrained": 0}


def tables(means, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.3, (len(means), *SHARED.shape))
    arms = zip(means.items(), noise - noise.mean(axis=(1, 2), keepdims=True), strict=True)
    return {arm: SHARED + mean + own for (arm, mean), own in arms if mean is not None}


def as_results(by_arm):
    def results(returns):
        return Results(pl.DataFrame({"return": returns, "length": 1, "end": "", "achievements": None}), [], None, False)

    return {arm: dict(enumerate(map(results, table))) for arm, table in by_arm.items()}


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
        ({"baseline": 1, "oracle": 1}, "no measurable difference", "this study could not have found a gain"),
        ({"baseline": 1, "oracle": 2}, "no measurable difference", "there was room for a gain"),
        ({"oracle": 0}, "gain", r"that ran\.$"),
        ({"baseline": None}, "no verdict", "real and baseline in awr.arms"),
    ],
)
def test_a_gain_needs_real_to_beat_every_control_and_a_decisive_one(changes, word, words):
    verdict = judge(paired_differences(tables(ALL | changes)))
    assert verdict.word == word
    assert re.search(words, verdict.explanation)


@pytest.mark.parametrize("shift", [0, 5], ids=["the same worlds", "different worlds"])
def test_one_world_more_on_three_tied_seeds_is_no_gain(shift):
    real, others = (
        np.array([np.roll(np.arange(32) < wins, shift * (seed + wins % 2 * 3)) for seed in range(3)], float)
        for wins in (31, 30)
    )
    assert judge(paired_differences(dict.fromkeys(ALL, others) | {"real": real})).word == "no measurable difference"


def test_one_seed_gives_no_verdict():
    assert judge(paired_differences({arm: table[:1] for arm, table in tables(ALL).items()})).word == "no verdict"


def test_online_arms_are_judged_by_their_own_controls():
    online = {f"online_{arm}": mean for arm, mean in (ALL | {"lexical": 1}).items()}
    summary = summarise(as_results(tables(ALL | online)))
    assert (summary["verdict"], summary["offline"]["verdict"]) == ("inconclusive", "gain")
    assert [name for name, row in summary["controls"].items() if row["answer"] != "yes"] == ["lexical"]


@pytest.mark.parametrize(("gains", "word"), [([1, 1.1, 0.9], "gain"), ([0.5, 3, 0.6], "no measurable difference")])
def test_a_pooled_verdict_takes_the_dataset_as_its_unit(gains, word):
    studies = [as_results(tables(ALL | {"real": gain}, seed)) for seed, gain in enumerate(gains)]
    assert {summarise(study)["verdict"] for study in studies} == {"gain"}
    pooled = pooled_verdict(studies, retrains_teacher=True)
    assert (pooled["verdict"], pooled["differences"]["real - zero"]["seed_means"]) == (word, pytest.approx(gains))
    assert "the teacher, the dataset" in pooled["scope"]


def test_one_training_seed_is_pooled_offline_but_not_online():
    def pooled(means):
        studies = [as_results({arm: table[:1] for arm, table in tables(means, seed).items()}) for seed in range(3)]
        return pooled_verdict(studies, retrains_teacher=True)["verdict"]

    assert (pooled(ALL), pooled({f"online_{arm}": mean for arm, mean in ALL.items()})) == ("gain", "no verdict")


@pytest.mark.parametrize("seeds", [1, 3])
def test_a_pooled_study_finds_its_detectable_effect_about_four_times_in_five(seeds):
    generator = np.random.default_rng(0)

    def study(lead):
        def returns(mean):
            return mean + generator.normal(0, 0.3) + generator.normal(0, 1, (seeds, 24))

        datasets = [as_results({"real": returns(lead), "baseline": returns(0)}) for _ in range(5)]
        return pooled_verdict(datasets, retrains_teacher=True)

    effect = np.mean([study(0)["detectable_effect"] for _ in range(20)])
    assert 0.65 < np.mean([study(effect)["controls"]["baseline"]["answer"] == "yes" for _ in range(60)]) < 0.95
