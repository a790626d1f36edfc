"""How often the report's intervals cover the truth, on simulated studies whose truth is known."""

from typing import NamedTuple

import numpy as np

from ops.evaluation.statistics import interval_over_seeds
from ops.report.verdict import judge, paired_differences

EPISODES = 32
SEED_SPREAD, EPISODE_SPREAD = 1.0, 0.5  # seeds differ more than episodes do


class Shares(NamedTuple):
    arm_covered: float
    difference_covered: float
    called_different: float
    called_a_gain: float


def simulate(seeds: int, effect: float, studies: int) -> Shares:
    """`real` is truly better than the other arms by `effect`."""
    generator, outcomes = np.random.default_rng(0), []
    for _ in range(studies):
        shared_by_arms = generator.normal(0, SEED_SPREAD, (seeds, 1))
        means = {}
        for arm, truth in {"real": effect, "baseline": 0, "shuffled": 0}.items():
            policies = truth + shared_by_arms + generator.normal(0, SEED_SPREAD, (seeds, 1))
            means[arm] = dict(enumerate(generator.normal(policies, EPISODE_SPREAD, (seeds, EPISODES)).mean(axis=1)))
        differences = paired_differences(means)
        intervals = interval_over_seeds(np.array([*means["real"].values()])), differences["real - baseline"]["interval"]
        covered = [interval is not None and interval[0] <= effect <= interval[1] for interval in intervals]
        verdict = judge(differences).word
        outcomes.append([*covered, verdict != "no measurable difference", verdict == "gain"])
    return Shares(*np.mean(outcomes, axis=0).tolist())
