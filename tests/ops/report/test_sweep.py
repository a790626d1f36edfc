import numpy as np
import pytest

from benchmarks.coverage import LARGEST, Design, simulate_sweep
from ops.envs.settings import FULL
from ops.report.sweep import pooled_verdicts, sweep_answers, sweep_curves
from tests.ops.report.studies import mix_of


def datasets(means, seed, seeds=3, **others):
    """Each has `real` at exactly its mean."""
    generator = np.random.default_rng(seed)

    def table(mean):
        noise = generator.normal(0, 0.5, (seeds, 32))
        return mean + noise - noise.mean()

    return [{"real": table(mean)} | {arm: table(level) for arm, level in others.items()} for mean in means]


def sweep(key, means_by_value, **others):
    return [
        mix_of(datasets(means, seed, **others), {key: value})
        for seed, (value, means) in enumerate(means_by_value.items())
    ]


@pytest.mark.parametrize(
    ("means", "better", "words"),
    [
        ({10: [1, 1.5], 1: [3, 3.52]}, "1", "awr.beta: 1 is better than 10. With 1, real earns 2.01 ("),
        ({10: [1, 1.5], 1: [3, 3.52]}, "1", "more than with 10, pooled over 2 values of seed."),
        ({1: [3, 4], 10: [1, 1]}, None, "On these datasets alone, 1 is better, by 2.50"),
        ({1: [1.01], 10: [1]}, None, "can't tell 1 from 10"),
        ({1: [3], 3: [2], 10: [1]}, "1", "1 is best. With 1, real earns 1.00"),
        ({1: [3], 3: [2.99], 10: [1]}, None, "can't tell 1 from 3. It is better than 10."),
        ({1: [], 10: [1]}, None, "no two of its values have finished"),
        ({1: [1.01, 5, 5], 10: [1]}, None, "With 1, real earns 0.01 ("),
        ({1: [1, 1, 9], 10: [2, 2]}, "10", "pooled over 2 values of seed"),
        ({1: [], 3: [3], 10: [1]}, "3", "3 is better than 10"),
    ],
)
def test_the_answer_says_which_value_is_better_or_that_it_cannot_tell(means, better, words):
    [answer] = sweep_answers(sweep("awr.beta", means))
    assert answer["better"] == better
    assert words in answer["sentence"]


def test_each_key_is_judged_on_average_over_the_others_or_apart_where_games_differ():
    cells = [(beta, width) for beta in (1, 10) for width in (8, 16)]
    mixes = [
        mix_of(datasets([(2 if beta == 1 else 0) + width / 800], seed), {"awr.beta": beta, "awr.width": width})
        for seed, (beta, width) in enumerate(cells)
    ]
    by_beta, by_width = sweep_answers(mixes)
    assert (by_beta["better"], by_beta["leads"][0]["mean"]) == ("1", pytest.approx(2))
    assert (by_width["better"], by_width["leads"][0]["mean"]) == (None, pytest.approx(0.01))
    assert "on average over awr.width" in by_beta["sentence"]

    games = [
        mix_of(datasets([beta * sign], beta), {"awr.beta": beta, "env.name": game}, **{"env.name": game})
        for game, sign in ((FULL, 1), ("CartPole-v1", -1))
        for beta in (1, 10)
    ]
    found = [(answer["key"], answer["better"]) for answer in sweep_answers(games)]
    assert found == [("awr.beta", "10"), ("awr.beta", "1"), ("env.name", None)]


def test_a_key_that_changes_no_policy_is_said_to():
    mixes = [mix_of(datasets([1], 0), {"probes.enabled": value}, origin="the same") for value in (True, False)]
    assert sweep_answers(mixes)[0]["sentence"] == "probes.enabled: it changes no policy's play."


def test_pooled_verdicts_are_corrected_for_their_number_and_the_curves_show_the_same_intervals():
    mixes = sweep("awr.beta", {1: [1, 1.1, 0.9], 3: [1, 1, 1], 10: []}, baseline=0)
    [alone] = pooled_verdicts(mixes[:1]).values()
    among_three = list(pooled_verdicts(mixes).values())
    assert (alone["confidence"], among_three[0]["confidence"]) == pytest.approx((0.95, 1 - 0.05 / 3))
    assert among_three[0]["largest_gain"] > alone["largest_gain"]
    gains = [point["interval"] for point in sweep_curves(mixes)["awr.beta"]["gains"]]
    assert gains == [verdict["controls"]["baseline"]["interval"] for verdict in among_three]


def test_a_curve_counts_a_policy_once_though_each_value_of_seed_has_it():
    def intervals(copies):
        mixes = [mix_of(datasets([beta], beta, seeds=1) * copies, {"awr.beta": beta}, f"{beta}") for beta in (1, 10)]
        return [point["interval"] for point in sweep_curves(mixes)["awr.beta"]["returns"]]

    assert intervals(copies=3) == intervals(copies=1) == [None, None]


@pytest.mark.slow
def test_a_sweep_of_equal_values_rarely_names_a_better_one_or_a_gain():
    shares = simulate_sweep(4, Design(datasets=3), LARGEST["run"], studies=150)
    assert shares.covered >= 0.93
    assert max(shares.false_better, shares.false_gains) <= 0.05
