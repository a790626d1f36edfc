"""A study that goes on until it is decided grows in stages. The returns of each stage choose the size of the next.

`craftline run --until-decided` calls `next_stage` after each one. A stage adds training seeds, or *worlds*, which are
the starts of the game that evaluation plays. The study is *decided* once its verdict is a gain, a loss or no useful
gain.

An *arm* is one of the agents compared. The arm `real` reads a model's hidden states, and must beat the *controls*, of
which the *baseline* reads only the observation. A *lead* is the return of `real` minus that of a control, and the
*margin* is the smallest gain worth having. A size's *resolution* is the least lead that it would likely tell from zero.
"""

from dataclasses import dataclass, replace
from typing import Self

from ops.evaluation.comparison import Claims
from ops.evaluation.power import Noise, TableSize, larger_sizes
from ops.policies.arms import BASELINE
from ops.report.settings import DEFINITE
from ops.report.verdict import Evidence

MOST_STAGES = 8

# Fewer than these say too little of the noise to plan on.
_LEAST_SEEDS = 3
_LEAST_WORLDS = 16

# From one stage to the next, the study's cost grows by a factor between these.
_LEAST_GROWTH = 1.5
_MOST_GROWTH = 5

_LEAST_NARROWING = 0.9  # a stage that would leave the interval wider than this share is not worth its cost


@dataclass(frozen=True)
class Stage:
    """A `Stage` says how large the study is when it is looked at for the `number`th time."""

    number: int
    seeds: int
    worlds: int
    has_controls: bool = False  # other than the baseline, which every stage has

    @classmethod
    def first(cls, seeds: int, worlds: int) -> Self:
        """Return the first stage, which has the experiment's size unless that is too small to plan on."""
        return cls(1, max(seeds, _LEAST_SEEDS), max(worlds, _LEAST_WORLDS))

    @property
    def size(self) -> TableSize:
        """Each arm's table of returns has this shape."""
        return TableSize(datasets=1, seeds=self.seeds, worlds=self.worlds)

    @property
    def claims(self) -> Claims:
        """These claims widen the stage's intervals, to allow for looking at the study after every stage."""
        return Claims(stage=self.number)


def next_stage(stage: Stage, evidence: Evidence, first: Stage) -> Stage | None:
    """Choose what to build after `stage`. Return None if the study is decided, or if more of it would not help."""
    if evidence.verdict.word in DEFINITE or not evidence.is_enough_for_a_verdict:
        return None
    if evidence.leads[BASELINE.name].sign > 0 and not stage.has_controls:
        return replace(stage, has_controls=True)
    if stage.number == MOST_STAGES:
        return None

    size = _next_size(stage, evidence, episodes_per_training=first.worlds)
    if size is None:
        return None
    return Stage(stage.number + 1, size.seeds, size.worlds, stage.has_controls)


def _next_size(stage: Stage, evidence: Evidence, episodes_per_training: int) -> TableSize | None:
    """Find the cheapest size that is likely to decide, or else the one that narrows the weakest lead most."""
    weakest_control = min(evidence.leads, key=lambda control: evidence.leads[control].mean)
    lead = evidence.leads[weakest_control].mean
    # The study is decided once the interval leaves out zero, or lies below the margin.
    needed_resolution = abs(lead) if evidence.margin is None else max(lead, evidence.margin - lead)
    noise = Noise.of([evidence.differences[weakest_control]])
    confidence = Claims(stage=stage.number + 1).confidence

    def cost_growth(size: TableSize) -> float:
        cost = size.cost(episodes_per_training)
        if size.worlds > stage.worlds:  # an evaluation is never extended, so its episodes are played again
            cost += stage.seeds * stage.worlds
        return cost / stage.size.cost(episodes_per_training)

    candidates = [size for size in larger_sizes(stage.size) if _LEAST_GROWTH <= cost_growth(size) <= _MOST_GROWTH]
    if not candidates:
        return None
    resolutions = {size: noise.resolution(size, confidence) for size in candidates}

    likely_to_decide = [size for size in candidates if resolutions[size] <= needed_resolution]
    if likely_to_decide:
        return min(likely_to_decide, key=cost_growth)

    narrowest = min(candidates, key=lambda size: resolutions[size])
    if resolutions[narrowest] > _LEAST_NARROWING * noise.resolution(stage.size, confidence):
        return None
    return narrowest
