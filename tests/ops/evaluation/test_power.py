import re

import numpy as np
import pytest
import scipy.optimize
import scipy.stats

from benchmarks.coverage import MEASURED, Design, Luck, draw_study, simulate_power
from ops.evaluation.comparison import ONE_CLAIM, SEEDS, WORLDS, Returns, difference_of
from ops.evaluation.power import Noise, TableSize
from ops.report.settings import ReportRecipe
from ops.report.summary import conclude
from ops.report.table import power_sentence


def conclusion(players, **settings):
    return conclude(players, ReportRecipe(**settings), ONE_CLAIM, ["training", "the worlds"])


def study(luck, **size):
    return draw_study(np.random.default_rng(0), Design(**size), luck)


def test_against_one_control_with_only_the_worlds_noise_it_is_a_paired_t_tests():
    def power(effect):
        return scipy.stats.nct.sf(scipy.stats.t.ppf(0.975, 31), 31, effect * np.sqrt(32) / 2)

    variances = {(SEEDS,): np.zeros(1), (WORLDS,): np.array([4]), (SEEDS, WORLDS): np.array([1e-9])}
    expected = scipy.optimize.brentq(lambda effect: power(effect) - 0.8, 0.1, 2)
    size = TableSize(datasets=1, seeds=3, worlds=32)
    assert Noise(size, variances).detectable_effect(size) == pytest.approx(expected, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_with_the_measured_noise_the_power_is_as_stated(seeds):
    assert simulate_power(Design(seeds=seeds, worlds=32), MEASURED, studies=600) == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(
    ("luck", "words"),
    [
        (Luck(world=0.7, seed=0, episode=0.1), "More episodes .* with 64 episodes, against"),
        (Luck(world=0, seed=1, episode=0.5), "with 6 training seeds, ag"),
    ],
)
def test_the_advice_is_for_more_of_what_is_noisy(luck, words):
    found = conclusion(study(luck, worlds=32))
    assert found["larger_studies"][0]["detectable_effect"] < 0.8 * found["detectable_effect"]
    assert re.search(words, power_sentence(found))


def test_a_study_of_the_advised_size_rules_out_the_margin_about_four_times_in_five():
    found = conclusion(study(MEASURED, seeds=8, worlds=32), margin=0.1)
    size = found["margin_needs"]
    assert f"about {size['seeds']} training seeds and {size['episodes']} episodes" in power_sentence(found)
    generator, ruled_out = np.random.default_rng(1), []
    for _ in range(100):
        players = draw_study(generator, Design(seeds=size["seeds"], worlds=size["episodes"]), MEASURED)
        ruled_out.append(difference_of(players["real"], players["baseline"]).interval[1] < 0.1)
    assert 0.65 < np.mean(ruled_out) < 0.97


def test_where_the_texts_are_too_few_for_the_margin_the_advice_is_for_more_texts():
    found = conclusion(study(Luck(text=1), texts=8), margin=0.1)
    assert found["margin_needs"] is None
    assert "more unseen texts" in power_sentence(found)
    assert "more unseen texts" in power_sentence(conclusion(study(Luck(text=3), texts=8, worlds=256)))


def test_tied_arms_claim_no_perfect_power_and_one_seed_claims_none():
    def effect(seeds):
        tied = dict.fromkeys(("real", "baseline"), Returns.of_seeds(np.ones((seeds, 32))))
        return conclusion(tied)["detectable_effect"]

    assert effect(3) > 0.05
    assert effect(1) is None
