import numpy as np
import pytest
import scipy.stats

from benchmarks.coverage import simulate
from ops.evaluation.statistics import interquartile_mean, interval_over_seeds, t_interval


@pytest.mark.parametrize("size", [2, 3, 9, 33])
def test_averages_and_intervals_match_scipy(size):
    values = np.random.default_rng(size).exponential(size=size)
    assert interquartile_mean(values) == pytest.approx(scipy.stats.trim_mean(values, 0.25))
    assert t_interval(values) == pytest.approx(scipy.stats.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize(("seeds", "studies", "margin"), [(3, 4000, 0.012), (10, 600, 0.03)])
def test_intervals_cover_the_truth_and_identical_arms_are_rarely_called_different(seeds, studies, margin):
    """The margins are about 3.4 standard errors of the simulation."""
    shares = simulate(seeds, effect=0, studies=studies)
    assert shares.arm_covered == pytest.approx(0.95, abs=margin)
    assert shares.difference_covered == pytest.approx(0.95, abs=margin)
    assert shares.called_different < 0.05 + margin
    assert shares.called_a_gain < 0.025


def test_a_large_true_effect_is_found():
    assert simulate(3, effect=10, studies=200).called_a_gain > 0.95


def test_from_ten_seeds_the_interval_follows_skew():
    values = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1, 2, 4, 9])
    low, high = interval_over_seeds(values)
    assert high - values.mean() > 1.5 * (values.mean() - low)
    assert interval_over_seeds(values[1:]) == t_interval(values[1:])


def test_one_seed_gives_no_interval_and_ties_give_a_finite_one():
    assert interval_over_seeds(np.array([1.0])) is None
    assert interval_over_seeds(np.ones(12)) == (1, 1)
    assert np.isfinite(interval_over_seeds(np.array([0.0] * 11 + [1]))).all()
