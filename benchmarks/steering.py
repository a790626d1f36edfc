"""These measure the test of steering: what it finds in the preset `steering`, and its false alarms.

A *false alarm* is a study in which no request has any true effect, and which still calls some behaviour steered.
"""

from pathlib import Path

import numpy as np
from scipy.special import expit

from benchmarks.measuring import run_and_read_summary
from ops.evaluation.comparison import Claims
from ops.evaluation.settings import NEW_GAME, SteeringTest
from ops.evaluation.steering import deal_wordings
from ops.evaluation.trials import LEAST_DRAWN_WORDINGS, ArmTrials, Trials, trials_by_arm
from ops.llm.text.behaviours import Behaviour
from ops.report.table import results_table
from pipeline import load_experiment, materialize
from resources.store.artifact import Artifact

_DATASETS = (0, 1, 2)
_SIMULATED_STUDIES = 400
_SIMULATED_SIZES = ((12, 8, 64, 8), (12, 3, 128, 8), (12, 2, 32, 4), (3, 5, 128, 2))  # as `simulate_arm` takes them

_SHUFFLED_STUDIES_PER_DATASET = 10
_SEEDS_PER_SHUFFLED_STUDY = 3
_SMALL_SHUFFLED_STUDY = ("dataset.shards=1", "awr={arms: [shuffled], steps: 300}", "steering.steps=12")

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
    wording_numbers = np.zeros((behaviours, worlds), int)
    for number, behaviour in enumerate(listed):
        wording_numbers[number] = [behaviour.wordings.index(wording) for wording in dealt[number]]

    def wording_effects(spread: float) -> np.ndarray:
        effects = generator.normal(0, spread, (behaviours, wordings, behaviours))
        return effects[np.arange(behaviours)[:, None], wording_numbers]

    # Arrays are (behaviours asked for, worlds, behaviours that happen), or broadcast to that.
    behaviour_effects = generator.normal(-1, _BEHAVIOUR_SPREAD, behaviours)
    world_effects = generator.normal(0, _WORLD_SPREAD, (worlds, behaviours))
    effects_of_asking = true_effect * np.eye(behaviours)[:, None]
    shared = behaviour_effects + world_effects + effects_of_asking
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
        if _is_any_steered(simulate_arm(generator, behaviours, seeds, worlds, wordings)):
            alarms += 1
    return alarms / studies


def _is_any_steered(arm: ArmTrials) -> bool:
    claims = Claims(len(arm.behaviours))
    return any(arm.lift(behaviour, claims).sign > 0 for behaviour in arm.behaviours)


def steering(folder: Path) -> None:
    """Run the preset `steering` on three datasets."""
    for seed in _DATASETS:
        print(results_table(run_and_read_summary("steering", folder, f"seed={seed}")))


def alarms(folder: Path) -> None:
    """Count false alarms in simulated studies of several sizes, and in small real ones with shuffled captions."""
    for size in _SIMULATED_SIZES:
        rate = false_alarm_rate(_SIMULATED_STUDIES, *size)
        print(f"(behaviours, seeds, worlds, wordings) of {size}: {rate:.2%} of {_SIMULATED_STUDIES}", flush=True)

    alarm_count = 0
    study_count = len(_DATASETS) * _SHUFFLED_STUDIES_PER_DATASET
    for study in range(study_count):
        if _is_any_steered(_run_shuffled_study(study, folder)):
            alarm_count += 1
        print(f"shuffled captions: {alarm_count} of {study + 1}", flush=True)


def _run_shuffled_study(number: int, home: Path) -> ArmTrials:
    """Train on shuffled captions with new training seeds, and ask for each behaviour in new worlds."""
    first_seed = number * _SEEDS_PER_SHUFFLED_STUDY
    overrides = [
        *_SMALL_SHUFFLED_STUDY,
        f"seed={_DATASETS[number % len(_DATASETS)]}",
        f"awr.seeds={list(range(first_seed, first_seed + _SEEDS_PER_SHUFFLED_STUDY))}",
        f"evaluation.seed={number}",
        "execution.workers=1",  # so that the game and the model are loaded once for all studies
    ]
    result = materialize(load_experiment("steering", overrides), home, assets=["steering"])
    artifacts = [Artifact.open(state.path) for state in result.assets if state.asset == "steering" and state.path]
    return trials_by_arm(artifacts)["shuffled"]
