from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import scipy.stats

from benchmarks.coverage import FIXED_DESIGNS, LARGEST, MEASURED, Design, Luck, draw_study, simulate_fixed_design
from ops.evaluation.comparison import Returns, Worlds, difference_of, mean_of, mean_of_table, mean_over_seeds


def share_covered(design, luck, studies, change=lambda returns: returns):
    generator, covered = np.random.default_rng(0), []
    for _ in range(studies):
        players = list(map(change, draw_study(generator, design, luck).values()))
        covered += [difference_of(new, old).sign == 0 for new, old in zip(players[::2], players[1::2], strict=True)]
    return np.mean(covered)


def test_two_policies_on_different_worlds_get_welchs_interval():
    new, old = np.random.default_rng(0).normal(size=9), np.random.default_rng(1).normal(0, 3, size=20)
    expected = scipy.stats.ttest_ind(new, old, equal_var=False).confidence_interval()
    elsewhere = replace(Returns.of_policy(old), worlds=Worlds(seed=1))
    assert difference_of(Returns.of_policy(new), elsewhere).interval == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("design", FIXED_DESIGNS, ids=str)
def test_in_each_design_intervals_cover_the_truth_where_its_own_source_of_luck_is_the_largest(design):
    assert 0.93 <= share_covered(design, LARGEST[design.sources[-1]], studies=500) < 0.995


@pytest.mark.slow
def test_with_the_measured_noise_false_verdicts_are_rare_and_intervals_no_wider_than_students():
    shares = simulate_fixed_design(Design(seeds=5), MEASURED, studies=600)
    assert 0.93 <= shares.covered <= 0.97
    assert max(shares.false_gains, shares.false_noes) <= 0.05
    assert shares.width < 1


def test_an_interval_that_took_the_unseen_texts_as_given_would_miss():
    def without_texts(returns):
        return replace(returns, texts=returns.texts.clear())

    design, luck = Design(seeds=5, texts=16), Luck(text=1)
    assert share_covered(design, luck, 60, without_texts) < 0.8 < 0.9 < share_covered(design, luck, 60)


def test_an_interval_over_seeds_alone_would_miss_where_worlds_are_the_noise():
    normal = np.random.default_rng(0).normal
    studies = normal(size=(400, 1, 32)) + normal(0, 0.1, (400, 3, 32))
    over_both = [mean_of_table(returns).interval for returns in studies]
    over_seeds = zip(*scipy.stats.ttest_1samp(np.mean(studies, axis=2), 0, axis=1).confidence_interval(), strict=True)
    assert np.mean([low < 0 < high for low, high in over_both]) == pytest.approx(0.95, abs=0.03)
    assert np.mean([low < 0 < high for low, high in over_seeds]) < 0.3


@pytest.mark.parametrize("returns", [np.zeros((3, 32)), np.ones((3, 32)), np.tile(np.arange(32) > 0, (3, 1)) * 1.0])
def test_ties_never_give_an_interval_of_no_width(returns):
    low, high = mean_of_table(returns).interval
    assert high - low > 0.1


def test_wins_and_losses_never_give_an_interval_of_no_width_and_are_covered():
    studies = np.random.default_rng(0).random((1000, 2, 32)) < 0.9
    low, high = np.transpose([mean_of_table(1.0 * wins).interval for wins in studies])
    assert (high - low).min() > 0.05
    assert np.mean((low < 0.9) & (high > 0.9)) > 0.93


@pytest.mark.parametrize("dataset_spread", [0, 1], ids=["the same policies", "other policies"])
def test_a_pooled_interval_covers_the_luck_of_training_seeds_that_every_dataset_shares(dataset_spread):
    normal, covered = np.random.default_rng(0).normal, []
    for _ in range(1000):
        of_datasets = normal(0, dataset_spread / 2, (4, 1, 1)) + normal(0, dataset_spread, (4, 3, 32))
        table = of_datasets + normal(0, 0.5, (3, 1)) + normal(size=(3, 32))
        covered.append(mean_of(Returns(table, seeds=(0, 1, 2), datasets=(0, 1, 2, 3))).sign == 0)
    assert 0.93 < np.mean(covered) < 0.98


def test_a_policy_differs_from_itself_by_exactly_nothing_but_one_that_only_ties_may_not():
    policy = replace(Returns.of_policy(np.arange(8.0)), origins=np.array([["a"]]))
    assert difference_of(policy, policy).interval == (0, 0)
    assert difference_of(policy, replace(policy, origins=np.array([["b"]]))).interval[1] > 1


def test_a_policy_that_several_values_of_seed_share_is_pooled_once():
    returns = np.random.default_rng(0).normal(size=8)
    policy = replace(Returns.of_policy(returns), origins=np.array([["a"]]))
    pooled = mean_of(Returns.pooled(dict.fromkeys(range(3), policy)))
    assert pooled.interval == pytest.approx(scipy.stats.ttest_1samp(returns, 0).confidence_interval())
    one_seed = replace(policy, seeds=(0,))
    assert mean_of(Returns.pooled(dict.fromkeys(range(3), one_seed))).interval is None


def test_one_seed_one_world_or_texts_that_every_world_shows_give_no_interval():
    returns = np.random.default_rng(0).normal(size=(3, 8))
    assert mean_of_table(returns[:1]).interval is mean_of_table(returns[:, :1]).interval is None
    texts = pl.DataFrame({"world": range(8), "unseen_texts": "zebra"})
    assert mean_of(replace(Returns.of_seeds(returns), texts=texts)).interval is None


def test_a_measure_on_which_every_seed_ties_gets_no_interval():
    assert mean_over_seeds([0.0, 0.0, 0.0])["interval"] is None
    spread = [0.1, 0.2, 0.6]
    assert mean_over_seeds(spread)["interval"] == pytest.approx(
        scipy.stats.ttest_1samp(spread, 0).confidence_interval()
    )
