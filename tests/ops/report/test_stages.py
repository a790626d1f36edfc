import numpy as np
import pytest

from benchmarks.coverage import FAR, MEASURED, Design, Luck, draw_study, simulate_stages, with_leads
from ops.evaluation.comparison import Claims
from ops.policies.arms import CONTROLS
from ops.report import stages
from ops.report.stages import Stage, next_stage
from ops.report.verdict import Evidence

FIRST = Stage.first(seeds=5, worlds=32)


def after_the_first(luck, lead=0, margin=0.05, **design):
    drawn = draw_study(np.random.default_rng(0), Design(seeds=5, **{"worlds": 32} | design), luck)
    players = with_leads({arm: drawn[arm] for arm in ("real", "baseline")}, {"baseline": lead})
    stage = Stage(1, 5, design.get("worlds", 32))
    return next_stage(stage, Evidence(players, margin=margin, claims=stage.claims), stage)


def test_it_spends_where_the_noise_is():
    for_seeds, for_worlds = after_the_first(Luck(seed=2)), after_the_first(Luck(seed=0, world=3))
    assert (for_seeds.seeds > 10, for_seeds.worlds) == (True, 32)
    assert (for_worlds.seeds < 7, for_worlds.worlds > 32) == (True, True)


def test_the_controls_come_only_once_real_has_beaten_the_baseline():
    assert not after_the_first(MEASURED).has_controls
    assert after_the_first(MEASURED, lead=3) == Stage(1, 5, 32, has_controls=True)


def test_it_stops_at_a_definite_verdict_and_where_only_more_texts_would_help():
    assert after_the_first(MEASURED, lead=-3) is None
    assert after_the_first(MEASURED, margin=3) is None
    assert after_the_first(Luck(text=3), worlds=128, texts=8, margin=None) is None


@pytest.mark.slow
def test_with_no_gain_it_says_so_for_under_half_the_cost_of_a_fixed_study():
    shares = simulate_stages({}, 0.3, MEASURED, studies=100)
    assert shares.noes > 0.9
    assert shares.cost <= 0.5


@pytest.mark.slow
def test_a_gain_of_the_margin_is_found_and_rarely_ruled_out():
    shares = simulate_stages(dict.fromkeys(CONTROLS, 0.3), 0.3, MEASURED, studies=200)
    assert (shares.covered >= 0.93, shares.gains >= 0.8, shares.noes <= 0.05) == (True, True, True)


@pytest.mark.slow
def test_false_gains_are_rare_because_it_allows_for_having_looked(monkeypatch):
    def false_gains():
        leads = dict.fromkeys(CONTROLS.keys() - {"lexical"}, FAR)
        return simulate_stages(leads, 0.2, Luck(seed=0.2), studies=150).gains

    allowing = false_gains()
    monkeypatch.setattr(stages.Stage, "claims", Claims())
    assert allowing <= 0.05 < false_gains()
