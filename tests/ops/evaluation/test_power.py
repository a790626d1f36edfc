import re

import numpy as np
import pytest
import scipy.optimize
import scipy.stats

from benchmarks.coverage import REGIMES, draw_study
from ops.evaluation.power import Noise, power_of
from ops.report.table import power_sentence


def test_against_one_control_with_only_the_worlds_noise_it_is_a_paired_t_tests():
    def power(effect):
        return scipy.stats.nct.sf(scipy.stats.t.ppf(0.975, 31), 31, effect * np.sqrt(32) / 2)

    noise = Noise(seed=0, world=4, residual=np.array([1e-9]))
    expected = scipy.optimize.brentq(lambda effect: power(effect) - 0.8, 0.1, 2)
    assert noise.detectable_effect(seeds=3, worlds=32) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("regime", "words"),
    [
        ("worlds dominate", "More episodes .* with 64 episodes, against"),
        ("seeds dominate", "with 6 training seeds, ag"),
    ],
)
def test_the_advice_is_for_more_of_what_is_noisy(regime, words):
    real, *controls = draw_study(np.random.default_rng(0), REGIMES[regime], seeds=3)
    power = power_of(real, controls)
    assert power["larger_studies"][0]["detectable_effect"] < 0.8 * power["detectable_effect"]
    assert re.search(words, power_sentence(power))


def test_tied_arms_claim_no_perfect_power_and_one_seed_claims_none():
    assert power_of(np.ones((3, 32)), [np.ones((3, 32))])["detectable_effect"] > 0.05
    assert power_of(np.ones((1, 32)), [np.ones((1, 32))])["detectable_effect"] is None
