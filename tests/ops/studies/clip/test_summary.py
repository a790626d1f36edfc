"""The verdict and the intervals, on returns whose right answers are known."""

import numpy as np
import polars as pl
import pytest

from ops.studies.clip.summary import PolicyResults, compare_arms
from pipeline.commands.run import results_table

SEEDS, WORLDS = 3, 32
CURVES = pl.DataFrame({"step": [8], "episodes": [1], "episode_return": [0.0]})


def run_of(clean, disturbed, random, seen=0.0):
    returns = {"clean": clean, "noise/mild": disturbed + 0.1, "noise/severe": disturbed - 0.1, "sticky": clean - 9}
    return PolicyResults(CURVES, returns, random, np.eye(2), {"retrieval": None, "probes": {}}, {"starts": seen})


def summary_of(plain, aligned, permuted=None, *, random=0.0, shift=0.0, seeds=SEEDS, seen=0.0):
    """Each arm is its true (clean, disturbed) return. Random play earns `random`, and `shift` is added to all."""
    generator = np.random.default_rng(0)
    luck = shift + generator.normal(0, 0.02, WORLDS)

    def played(mean):
        noise = generator.normal(0, 0.05, (seeds, WORLDS))
        return mean + luck + noise - noise.mean()

    arms, floor = {"lambda_0": plain, "lambda_0.1": aligned, "permuted_0.1": permuted}, played(random)
    runs = {
        arm: [run_of(*rows, seen) for rows in zip(*map(played, means), floor, strict=True)]
        for arm, means in arms.items()
        if means
    }
    return compare_arms(runs, range(seeds))


@pytest.mark.parametrize("shift", [0, -1, -21])
@pytest.mark.parametrize(
    ("plain", "aligned", "permuted", "verdict", "words"),
    [
        ((1, 0.5), (1, 0.8), (1, 0.5), "gain", "dropped by 0.20 for lambda_0.1 and by 0.50 for lambda_0."),
        ((1, 0.8), (1, 0.5), (1, 0.5), "loss", "lost more, and earned less"),
        ((1, 0.5), (1, 0.5), (1, 0.5), "no measurable difference", "includes zero"),
        ((1, 0.5), (1, 0.8), (1, 0.8), "inconclusive", "the extra loss may explain"),
        ((1, 0.5), (1, 0.8), (0.8, 0.8), "inconclusive", "permuted_0.1 also earned less on clean frames"),
        ((1, 0.5), (1, 0.8), (0.5, 0.3), "inconclusive", "permuted_0.1 also earned less on clean frames"),
        ((1, 0.5), (1, 0.8), (1.3, 0.8), "inconclusive", "not measurably more than permuted_0.1"),
        ((1, 0.5), (1, 0.8), (0, 0), "inconclusive", "permuted_0.1 didn't measurably beat random play"),
        ((1, 0.5), (1, 0.8), None, "inconclusive", "Add permuted_0.1 to clip.arms"),
        ((1, 0.5), (0.4, 0.2), (1, 0.5), "inconclusive", "may only have had less to lose"),
        ((1, -0.6), (1, -0.2), (1, -0.6), "inconclusive", "on disturbed frames didn't measurably beat random"),
        ((1, -0.3), (0, 0), (1, -0.3), "no verdict", "lambda_0.1 didn't measurably beat random play"),
        ((0, 0), (1, 0.5), (0, 0), "no verdict", "lambda_0 didn't measurably beat random play"),
        ((1, 0.5), None, (1, 0.8), "no verdict", "Add lambda_0.1 to clip.arms"),
        (None, (1, 0.8), None, "no verdict", "Add lambda_0 and permuted_0.1 to clip.arms"),
    ],
)
def test_a_gain_loses_less_and_earns_more_than_both_controls(plain, aligned, permuted, verdict, words, shift):
    summary = summary_of(plain, aligned, permuted, shift=shift)
    assert (summary["verdict"], words in summary["explanation"]) == (verdict, True), summary["explanation"]


@pytest.mark.parametrize(
    ("slower", "verdict", "words"),
    [((0.6, 0.4), "no measurable difference", "merely learning faster"), ((0.5, 0.4), "inconclusive", "more to lose")],
)
def test_learning_faster_is_not_robustness(slower, verdict, words):
    summary = summary_of(slower, (1, 0.8), slower)
    assert summary["differences"]["lambda_0.1 - lambda_0"]["interval"][0] > 0.3
    assert (summary["verdict"], words in summary["explanation"]) == (verdict, True), summary["explanation"]


@pytest.mark.parametrize("shift", [0, -1, -21])
def test_the_relative_drop_is_a_share_of_what_was_learned(shift):
    summary = summary_of((0.2, 0.2), (1, 0.8), (0.6, 0.1), random=0.2, shift=shift)
    idle, aligned, _ = summary["arms"].values()
    assert idle["drop"] is None
    assert (aligned["absolute_drop"]["mean"], aligned["drop"]["mean"]) == pytest.approx((0.2, 0.25))
    assert aligned["drops"]["noise/severe"]["mean"] == pytest.approx(0.375)
    means = [summary[f"{key}differences"]["lambda_0.1 - permuted_0.1"]["mean"] for key in ("clean_", "", "drop_")]
    assert means == pytest.approx([0.4, 0.7, -0.3])


def test_intervals_cover_the_worlds_luck_where_every_seed_agrees():
    luck, zero = np.tile([-0.5, 0.5], WORLDS // 2), np.zeros(WORLDS)
    runs = {"lambda_0": run_of(zero + 2, zero + 1, zero), "lambda_0.1": run_of(2 + luck, 1.1 + 2 * luck, zero)}
    runs["lambda_0.1"].returns["training_levels"] = zero + 2
    summary = compare_arms({arm: [run] * SEEDS for arm, run in runs.items()}, range(SEEDS))
    aligned, half = summary["arms"]["lambda_0.1"], 2.0395 * 0.5 / 31**0.5  # Student's t, over 32 worlds
    for found, mean, luck_in_it in (
        (aligned["clean"], 2, 1),
        (aligned["disturbed"], 1.1, 2),
        (aligned["returns"]["noise/mild"], 1.2, 2),
        (aligned["absolute_drop"], 0.9, 1),
        (aligned["drop"], 0.45, (1 + 0.45) / 2),
        (aligned["generalisation_gap"], 0, 1),
        (summary["differences"]["lambda_0.1 - lambda_0"], 0.1, 2),
        (summary["drop_differences"]["lambda_0.1 - lambda_0"], -0.1, 1),
    ):
        assert found["interval"] == pytest.approx((mean - luck_in_it * half, mean + luck_in_it * half), abs=1e-4)
    assert summary["verdict"] == "no measurable difference"


@pytest.mark.parametrize(("seen", "words"), [(0, "None of"), (0.002, "1% of"), (0.5, "50% of"), (1, "All of")])
def test_the_verdict_says_what_it_covers_and_whether_training_saw_the_worlds(seen, words):
    summary = summary_of((1, 0.5), (1, 0.8), (1, 0.5), seeds=1, seen=seen)
    assert summary["verdict"] == "no verdict"
    printed = results_table(summary)
    assert "1 training seed and 32 worlds" in printed
    assert (words in printed, "not a test on unseen worlds" in printed) == (True, seen > 0)


def test_a_summary_without_absolute_drops_prints():
    row = {"mean": 0.5, "interval": [0.25, 0.75], "seed_means": [0.4, 0.6]}
    arms = {"lambda_0": dict.fromkeys(("clean", "disturbed", "drop", "retrieval"), row)}
    stored = {"study": "clip", "verdict": "gain", "explanation": "More.", "arms": arms, "differences": {"a - b": row}}
    assert results_table(stored).count("0.50 (0.25 to 0.75)") == 5
