import numpy as np
import pytest
import scipy.stats

from benchmarks.coverage import REGIMES, draw_study, simulate
from ops.evaluation.statistics import difference_interval, over_seeds, over_seeds_and_worlds, t_interval


@pytest.mark.parametrize("size", [5, 9, 33])
def test_averages_and_intervals_match_scipy(size):
    values = np.random.default_rng(size).exponential(size=size)
    assert t_interval(values) == pytest.approx(scipy.stats.ttest_1samp(values, 0).confidence_interval())


def test_an_interval_over_seeds_and_worlds_is_that_of_a_two_way_analysis_of_variance():
    returns = draw_study(np.random.default_rng(0), REGIMES["measured"]._replace(seed=0.5), seeds=4)[0]
    (seeds, worlds), mean = returns.shape, returns.mean()
    rows = worlds * sum((row.mean() - mean) ** 2 for row in returns)
    columns = seeds * sum((column.mean() - mean) ** 2 for column in returns.T)
    degrees = np.array([seeds - 1, worlds - 1, (seeds - 1) * (worlds - 1)])
    squares = np.array([rows, columns, ((returns - mean) ** 2).sum() - rows - columns]) / degrees
    total = squares @ [1, 1, -1]
    expected = scipy.stats.t.interval(
        0.95, total**2 / (squares**2 / degrees).sum(), mean, np.sqrt(total / returns.size)
    )
    assert over_seeds_and_worlds(returns)["interval"] == pytest.approx(expected)


def test_two_policies_on_different_worlds_get_welchs_interval():
    new, old = np.random.default_rng(0).normal(size=(1, 9)), np.random.default_rng(1).normal(0, 3, size=(1, 20))
    expected = scipy.stats.ttest_ind(new[0], old[0], equal_var=False).confidence_interval()
    assert difference_interval(new, old, same_worlds=False) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_with_the_measured_noise_coverage_false_gains_and_power_are_as_stated(seeds):
    shares = simulate(seeds, studies=2000)
    assert 0.93 <= shares.arm_covered <= 0.97
    assert 0.93 <= shares.difference_covered <= 0.97
    assert shares.false_gains <= 0.05
    assert shares.power == pytest.approx(0.8, abs=0.05)


def test_an_interval_over_seeds_alone_would_miss_where_worlds_are_the_noise():
    generator = np.random.default_rng(0)
    studies = [draw_study(generator, REGIMES["worlds dominate"], seeds=3)[0] for _ in range(400)]
    over_both = [over_seeds_and_worlds(returns)["interval"] for returns in studies]
    over_seeds = zip(*scipy.stats.ttest_1samp(np.mean(studies, axis=2), 0, axis=1).confidence_interval(), strict=True)
    assert np.mean([low < 0 < high for low, high in over_both]) == pytest.approx(0.95, abs=0.03)
    assert np.mean([low < 0 < high for low, high in over_seeds]) < 0.3


@pytest.mark.parametrize("returns", [np.zeros((3, 32)), np.ones((3, 32)), np.tile(np.arange(32) > 0, (3, 1)) * 1.0])
def test_ties_never_give_an_interval_of_no_width(returns):
    low, high = over_seeds_and_worlds(returns)["interval"]
    assert high - low > 0.1


def test_wins_and_losses_never_give_an_interval_of_no_width_and_are_covered():
    studies = np.random.default_rng(0).random((1000, 2, 32)) < 0.9
    low, high = np.transpose([over_seeds_and_worlds(1.0 * wins)["interval"] for wins in studies])
    assert (high - low).min() > 0.05
    assert np.mean((low < 0.9) & (high > 0.9)) > 0.93


@pytest.mark.parametrize("dataset_spread", [0, 1], ids=["the same policies", "other policies"])
def test_a_pooled_interval_covers_the_luck_of_training_seeds_that_every_dataset_shares(dataset_spread):
    normal, covered = np.random.default_rng(0).normal, []
    for _ in range(1000):
        own = normal(0, dataset_spread / 2, (4, 1, 1)) + normal(0, dataset_spread, (4, 3, 32))
        low, high = over_seeds_and_worlds(own + normal(0, 0.5, (3, 1)) + normal(size=(3, 32)))["interval"]
        covered.append(low < 0 < high)
    assert 0.92 < np.mean(covered) < 0.98


def test_one_seed_or_one_world_gives_no_interval():
    returns = np.random.default_rng(0).normal(size=(1, 8))
    assert over_seeds_and_worlds(returns)["interval"] is over_seeds_and_worlds(returns.T)["interval"] is None


def test_a_measure_on_which_every_seed_ties_gets_no_interval():
    assert over_seeds([0.0, 0.0, 0.0])["interval"] is None
    spread = [0.1, 0.2, 0.6]
    assert over_seeds(spread)["interval"] == pytest.approx(scipy.stats.ttest_1samp(spread, 0).confidence_interval())
