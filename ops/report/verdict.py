"""Comparing arms. The training seed is the unit of evidence, and differences are paired by it."""

from collections.abc import Mapping
from typing import NamedTuple, TypedDict

import numpy as np

from ops.evaluation.statistics import Interval, interval_over_seeds
from ops.online.settings import ONLINE, arm_of

SeedMeans = Mapping[str, Mapping[int, float]]
"""arm -> training seed -> mean return"""

COMPARISONS = (
    *(("real", control) for control in ("baseline", "shuffled", "zero")),
    *((arm, "baseline") for arm in ("shuffled", "zero", "bc")),
)


class Difference(TypedDict):
    mean: float
    interval: Interval | None


class Verdict(NamedTuple):
    word: str
    explanation: str


def paired_differences(means: SeedMeans) -> dict[str, Difference]:
    differences = {}
    online = [(ONLINE + arm, ONLINE + control) for arm, control in COMPARISONS]
    against_offline = [(player, arm_of(player)) for player in means if player.startswith(ONLINE)]
    for arm, control in (*COMPARISONS, *online, *against_offline):
        if arm in means and control in means:
            paired = np.array([mean - means[control][seed] for seed, mean in means[arm].items()])
            differences[f"{arm} - {control}"] = Difference(
                mean=float(paired.mean()), interval=interval_over_seeds(paired)
            )
    return differences


def judge(differences: Mapping[str, Difference], family: str = "") -> Verdict:
    """`family` is what the arms' names start with."""
    needed = [f"{family}real - {family}{control}" for control in ("baseline", "shuffled")]
    if not set(needed) <= differences.keys():
        return Verdict("no verdict", "A verdict needs the arms real, baseline and shuffled.")
    baseline, shuffled = (differences[name]["interval"] for name in needed)
    if baseline is None or shuffled is None:
        return Verdict("no verdict", "One training seed can't show how much of a difference is chance.")
    if baseline[0] > 0 and shuffled[0] > 0:
        return Verdict("gain", "The model's hidden states beat both the baseline and shuffled hidden states.")
    if baseline[1] < 0:
        return Verdict("loss", "With the model's hidden states, the agent did worse than the baseline.")
    if baseline[0] > 0:
        return Verdict(
            "inconclusive",
            "The real arm beat the baseline but not the shuffled control, so the model may not be the cause.",
        )
    return Verdict(
        "no measurable difference",
        "The interval for real minus baseline includes zero. That doesn't show that the arms are equal.",
    )
