"""These measure the test of steering: its false alarms, the `steering` preset, and a slow endpoint.

A *false alarm* is a study in which no request has any true effect, and which still calls some behaviour steered.
"""

import numpy as np
from scipy.special import expit

from ops.evaluation.comparison import Claims
from ops.evaluation.settings import NEW_GAME, SteeringTest
from ops.evaluation.steering import deal_wordings
from ops.evaluation.trials import LEAST_DRAWN_WORDINGS, ArmTrials, Trials
from ops.llm.text.behaviours import Behaviour

# These are spreads of log-odds. A trial's chance of showing a behaviour is the sum of one draw of each.
_BEHAVIOUR_SPREAD = 1.0
_WORLD_SPREAD = 1.5
_SEED_SPREAD = 0.3
_REQUEST_BY_SEED_SPREAD = 0.3  # a policy's chance response to all of a behaviour's wordings
_WORDING_BY_SEED_SPREAD = 0.3
_WORDING_SPREAD = 0.5  # a chance response to one wording, which every seed shares
_SHARED_NOISE = 0.5  # the share of trials whose luck is their world's, as common action noise makes it


def simulate_arm(
    generator: np.random.Generator, behaviours: int, seeds: int, worlds: int, wordings: int, true_effect: float = 0
) -> ArmTrials:
    """Draw the trials of an arm for which asking adds `true_effect` to a behaviour's log-odds."""
    listed = []
    for number in range(behaviours):
        texts = tuple(f"{number} {wording}" for wording in range(wordings))
        listed.append(Behaviour(name=str(number), measure=str(number), wordings=texts))
    test = SteeringTest(behaviours=tuple(listed), split="test", steps=1, start=NEW_GAME)
    dealt = [deal_wordings(behaviour, worlds) for behaviour in listed]
    wording_numbers = np.array(
        [[*map(behaviour.wordings.index, row)] for behaviour, row in zip(listed, dealt, strict=True)]
    )

    def wording_effects(spread: float) -> np.ndarray:
        effects = generator.normal(0, spread, (behaviours, wordings, behaviours))
        return effects[np.arange(behaviours)[:, None], wording_numbers]

    # Arrays are (behaviours asked for, worlds, behaviours that happen), or broadcast to that.
    shared = generator.normal(-1, _BEHAVIOUR_SPREAD, behaviours) + generator.normal(
        0, _WORLD_SPREAD, (worlds, behaviours)
    )
    shared = shared + true_effect * np.eye(behaviours)[:, None]
    if wordings >= LEAST_DRAWN_WORDINGS:  # fewer are taken as given, and their own effects are then true ones
        shared = shared + wording_effects(_WORDING_SPREAD)

    by_seed = {}
    for seed in range(seeds):
        log_odds = shared + generator.normal(0, _SEED_SPREAD, behaviours) + wording_effects(_WORDING_BY_SEED_SPREAD)
        log_odds += generator.normal(0, _REQUEST_BY_SEED_SPREAD, (behaviours, 1, behaviours))
        is_shared = generator.random(log_odds.shape) < _SHARED_NOISE
        luck = np.where(is_shared, generator.random((worlds, behaviours)), generator.random(log_odds.shape))
        happened = (luck < expit(log_odds)).astype(float)
        with_nothing_asked = np.concatenate([happened, happened[:1]])
        by_seed[seed] = Trials(test, with_nothing_asked, np.zeros((behaviours + 1, worlds)), dealt)
    return ArmTrials("real", by_seed)


def false_alarm_rate(studies: int, behaviours: int, seeds: int, worlds: int, wordings: int) -> float:
    """Return the share of simulated studies with no true effect in which any behaviour is called steered."""
    generator = np.random.default_rng(0)
    alarms = 0
    for _ in range(studies):
        arm = simulate_arm(generator, behaviours, seeds, worlds, wordings)
        if any(arm.lift(behaviour, Claims(behaviours)).sign > 0 for behaviour in arm.behaviours):
            alarms += 1
    return alarms / studies
