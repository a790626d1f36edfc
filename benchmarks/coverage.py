"""How often the report's intervals and its stated power are right, on simulated studies whose truth is known."""

from typing import NamedTuple

import numpy as np

from ops.evaluation.power import Noise
from ops.evaluation.statistics import over_seeds_and_worlds
from ops.policies.arms import CONTROLS, REAL
from ops.report.verdict import judge

EPISODES = 32


class Spreads(NamedTuple):
    """Standard deviations of what makes up an episode's return."""

    seed: float  # shared by the arms
    world: float  # likewise
    arm_by_seed: float
    arm_by_world: float
    rest: float


# The demo's episodes spread by 1.2, and its seeds' paired differences by 0.26.
MEASURED = Spreads(seed=0.05, world=0.7, arm_by_seed=0.1, arm_by_world=0.3, rest=0.9)
REGIMES = {
    "measured": MEASURED,
    "seeds dominate": Spreads(1, 0, 1, 0, 0.5),
    "worlds dominate": Spreads(0, 1, 0, 0.7, 0.1),
}


class Shares(NamedTuple):
    arm_covered: float
    difference_covered: float
    false_gains: float  # where `real` beats all but one control by far, which is the rule's hardest case
    power: float  # gains found, where the true one is what an earlier study stated as detectable


def draw_study(generator: np.random.Generator, spreads: Spreads, seeds: int) -> np.ndarray:
    """(arms, seeds, worlds) returns, `real` first, whose true means are all zero."""
    arms = 1 + len(CONTROLS)
    shapes = ((1, seeds, 1), (1, 1, EPISODES), (arms, seeds, 1), (arms, 1, EPISODES), (arms, seeds, EPISODES))
    return sum(generator.normal(0, spread, shape) for spread, shape in zip(spreads, shapes, strict=True))


def simulate(seeds: int, studies: int, spreads: Spreads = MEASURED, pilots: int = 100) -> Shares:
    generator, outcomes = np.random.default_rng(0), []
    earlier = (draw_study(generator, spreads, seeds) for _ in range(pilots))
    stated = [Noise.of(real, controls).detectable_effect(seeds, EPISODES) for real, *controls in earlier]
    for number in range(studies):
        real, *controls = draw_study(generator, spreads, seeds)
        intervals = np.array([over_seeds_and_worlds(real, control)["interval"] for control in controls])
        covered = [low <= 0 <= high for low, high in (over_seeds_and_worlds(real)["interval"], intervals[0])]
        all_but_one = 100.0 * (np.arange(len(controls)) > 0)[:, None]
        outcomes.append([*covered, _is_gain(intervals + all_but_one), _is_gain(intervals + stated[number % pilots])])
    return Shares(*np.mean(outcomes, axis=0).tolist())


def _is_gain(intervals: np.ndarray) -> bool:
    differences = {f"{REAL.name} - {name}": {"interval": own} for name, own in zip(CONTROLS, intervals, strict=True)}
    return judge(differences).word == "gain"
