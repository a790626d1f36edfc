"""The stages of a study that goes on until it is decided. Each follows from the returns of the one before alone."""

from dataclasses import dataclass, replace
from typing import Self

from ops.evaluation.comparison import Claims
from ops.evaluation.power import Noise, Size, larger_sizes
from ops.policies.arms import BASELINE
from ops.report.settings import DEFINITE
from ops.report.verdict import Evidence

LEAST_SEEDS, LEAST_WORLDS = 3, 16  # fewer say too little of the noise to plan on
MOST_STAGES = 8
LEAST_GROWTH, MOST_GROWTH = 1.5, 5  # of the study's cost, from one stage to the next
LEAST_NARROWING = 0.9  # a stage that would narrow the interval by less than this is not worth its cost


@dataclass(frozen=True)
class Stage:
    """How large the study is when it is looked at for the `number`th time."""

    number: int
    seeds: int
    worlds: int
    has_controls: bool = False  # other than the baseline

    @classmethod
    def first(cls, seeds: int, worlds: int) -> Self:
        """Start from the experiment's own size."""
        return cls(1, max(seeds, LEAST_SEEDS), max(worlds, LEAST_WORLDS))

    @property
    def size(self) -> Size:
        """Give the shape of each arm's returns."""
        return Size(1, self.seeds, self.worlds)

    @property
    def claims(self) -> Claims:
        """Give the family that allows for every look."""
        return Claims(stage=self.number)


def next_stage(stage: Stage, evidence: Evidence, first: Stage) -> Stage | None:
    """Choose what to build next. There is nothing if the study is decided, or if more of it would not help."""
    if evidence.verdict.word in DEFINITE or not evidence.has_intervals:
        return None
    if evidence.leads[BASELINE.name].sign > 0 and not stage.has_controls:
        return replace(stage, has_controls=True)
    if stage.number == MOST_STAGES:
        return None
    size = _next_size(stage, evidence, episodes_per_training=first.worlds)
    if size is None:
        return None
    return Stage(stage.number + 1, size.seeds, size.worlds, stage.has_controls)


def _next_size(stage: Stage, evidence: Evidence, episodes_per_training: int) -> Size | None:
    """Find the cheapest size that is likely to decide, or else the one that narrows the weakest lead most."""
    weakest = min(evidence.leads, key=lambda control: evidence.leads[control].mean)
    lead = evidence.leads[weakest].mean
    distance = abs(lead) if evidence.margin is None else max(lead, evidence.margin - lead)
    noise = Noise.of([evidence.differences[weakest]])
    confidence = Claims(stage=stage.number + 1).confidence
    spent = stage.size.cost(episodes_per_training)

    def growth(size: Size) -> float:
        played_again = stage.seeds * stage.worlds if size.worlds > stage.worlds else 0
        return (size.cost(episodes_per_training) + played_again) / spent

    sizes = [size for size in larger_sizes(stage.size) if LEAST_GROWTH <= growth(size) <= MOST_GROWTH]
    resolutions = {size: noise.resolution(size, confidence) for size in sizes}
    enough = [size for size in sizes if resolutions[size] <= distance]
    if enough:
        return min(enough, key=growth)
    narrowest = min(sizes, key=resolutions.__getitem__, default=None)
    if narrowest is None or resolutions[narrowest] > LEAST_NARROWING * noise.resolution(stage.size, confidence):
        return None
    return narrowest
