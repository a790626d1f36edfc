import itertools

import numpy as np
import pytest
import scipy.stats
from scipy import sparse

from ops.evaluation.statistics import (
    half_width_of,
    interquartile_mean,
    t_interval,
    terms_between,
    text_term,
    total_variance,
)


@pytest.mark.parametrize("size", [5, 9, 33])
def test_averages_and_intervals_match_scipy(size):
    values = np.random.default_rng(size).exponential(size=size)
    assert t_interval(values) == pytest.approx(scipy.stats.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 32, 1001])
def test_the_interquartile_mean_is_scipys_to_the_last_bit(size):
    values = np.random.default_rng(size).exponential(size=size)
    assert interquartile_mean(values) == scipy.stats.trim_mean(values, 0.25)


def test_an_interval_over_seeds_and_worlds_is_that_of_a_two_way_analysis_of_variance():
    normal = np.random.default_rng(0).normal
    returns = normal(0, 0.5, (8, 1)) + normal(0, 0.7, 32) + normal(0, 0.9, (8, 32))
    (seeds, worlds), mean = returns.shape, returns.mean()
    rows = worlds * sum((row.mean() - mean) ** 2 for row in returns)
    columns = seeds * sum((column.mean() - mean) ** 2 for column in returns.T)
    degrees = np.array([seeds - 1, worlds - 1, (seeds - 1) * (worlds - 1)])
    squares = np.array([rows, columns, ((returns - mean) ** 2).sum() - rows - columns]) / degrees
    total = squares @ [1, 1, -1]
    _, expected = scipy.stats.t.interval(
        0.95, total**2 / (squares**2 / degrees).sum(), 0, np.sqrt(total / returns.size)
    )
    assert half_width_of(terms_between(returns, np.zeros((1, 1)), [True, True])) == pytest.approx(expected)


def test_the_variance_over_three_axes_is_the_squared_mean_less_the_products_that_share_no_luck():
    normal = np.random.default_rng(0).normal
    returns = normal(size=(3, 1, 1)) + normal(size=(4, 1)) + normal(size=5) + normal(size=(3, 4, 5))
    products = [
        returns[first] * returns[second]
        for first, second in itertools.product(np.ndindex(returns.shape), repeat=2)
        if all(ours != theirs for ours, theirs in zip(first, second, strict=True))
    ]
    terms = terms_between(returns, np.zeros((1, 1, 1)), [True] * 3)
    assert total_variance(terms) == pytest.approx(returns.mean() ** 2 - np.mean(products))


def test_where_each_world_shows_one_text_the_variance_is_that_between_the_texts_means():
    effects, texts = np.random.default_rng(0).normal(size=16), np.arange(512) % 16
    term = text_term(effects[texts], sparse.csr_array(np.eye(16, dtype=int)[texts]))
    of_worlds = effects[texts].var(ddof=1) / 512
    assert term.variance + of_worlds == pytest.approx(scipy.stats.sem(effects) ** 2, rel=0.01)
    assert term.df == pytest.approx(15)


def test_texts_that_no_two_worlds_share_add_nothing_and_those_that_all_share_cannot_be_measured():
    returns = np.random.default_rng(0).normal(size=8)
    assert text_term(returns, sparse.csr_array(np.eye(8, dtype=int))).variance == 0
    assert text_term(returns, sparse.csr_array(np.ones((8, 16), int))) is None
