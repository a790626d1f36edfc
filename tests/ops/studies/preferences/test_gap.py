import numpy as np
import pytest
from scipy import stats

from ops.studies.preferences.report import gap_closed, gaps_in_words


def test_where_only_the_worlds_differ_the_interval_is_fiellers():
    random, gain, gap = np.random.default_rng(0).normal([[0], [6], [10]], 4, (3, 12))
    found = gap_closed(np.tile(random + gain, (3, 1)), np.tile(random + gap, (3, 1)), random)
    means = np.array([gain.mean(), gap.mean()])
    form = np.outer(means, means) - stats.t.ppf(0.975, 11) ** 2 * np.cov(gain, gap) / 12
    np.testing.assert_allclose(found["interval"], sorted(np.roots([form[1, 1], -2 * form[0, 1], form[0, 0]])))
    assert found["mean"] == pytest.approx(gain.mean() / gap.mean())


def test_the_interval_covers_the_true_share_when_the_references_are_most_of_the_noise():
    normal, covered = np.random.default_rng(0).normal, 0
    for _ in range(200):
        luck = normal(size=16)
        method, true = (
            luck + mean + normal(0, spread, (5, 1)) + normal(size=(5, 16)) for mean, spread in ((5, 0.1), (10, 1))
        )
        low, high = gap_closed(method, true, luck + normal(0, 2, 16))["interval"]
        covered += low < 0.5 < high
    assert 184 <= covered <= 197


def test_a_gap_that_could_be_luck_gives_no_share_and_one_seed_gives_no_interval():
    method, true, [random] = (np.random.default_rng(n).normal(size=(seeds, 16)) for n, seeds in enumerate((3, 3, 1)))
    true += random.mean() - true.mean() + 0.1
    assert gap_closed(method, true, random) is gap_closed(method, true - 9, random) is None
    alone = gap_closed(method[:1], true[:1] + 9, random)
    assert (alone["interval"], len(alone["seed_means"])) == (None, 1)
    words = gaps_in_words({"pref_ppo": None, "pebble": {"mean": 0.9, "interval": (0.8, 1.02)}})
    assert "pebble 90% (80% to 102%). On the true reward, ppo did not measurably beat random play" in words
