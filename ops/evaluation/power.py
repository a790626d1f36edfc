"""What a study of another size would find, from the noise that this one measured."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ops.evaluation.comparison import WORLDS, Difference, margin_with_texts
from ops.evaluation.statistics import CONFIDENCE, EXACT, Axes, Term, terms_between, variance_of
from ops.randomness import generator_for

POWER = 0.8
STUDIES = 4000
MOST_SEEDS, MOST_WORLDS = 256, 16_384  # that are ever advised


class Size(NamedTuple):
    """The shape of each arm's table of returns."""

    datasets: int
    seeds: int
    worlds: int

    def cost(self, episodes_per_training: int) -> int:
        """Give the cost of one arm, in episodes."""
        return self.datasets * self.seeds * (episodes_per_training + self.worlds)


@dataclass(frozen=True)
class Noise:
    """The variances in one episode's difference between an arm and each of its controls."""

    measured: Size
    variances: dict[Axes, np.ndarray]  # (controls,) for each axis, and each interaction of axes
    texts: Term = EXACT  # of the mean; neither more seeds nor more worlds shrink it
    tie_margin: float = 0

    @classmethod
    def of(cls, differences: Sequence[Difference]) -> Self:
        """Measure them on an arm's paired differences from its controls, all of which must have intervals."""
        arms = np.array(np.broadcast_arrays(differences[0].new.table, *(each.old.table for each in differences)))
        size = Size(*arms.shape[1:])
        # A few seeds say little of their spread, so all pairs of arms share one estimate.
        deviations = [_variances_in(arm - arms.mean(axis=0)) for arm in arms]
        variances = {}
        for axes in deviations[0]:
            shared = 2 * sum(of_arm[axes] for of_arm in deviations) / len(differences)
            variances[axes] = np.full(len(differences), max(shared, 0))
        residual = max(variances, key=len)
        variances[residual] = np.array([_variances_in(arms[0] - control)[residual] for control in arms[1:]])

        text_luck = [difference.text_luck or EXACT for difference in differences]
        texts = Term(np.array([term.value for term in text_luck]), min(term.df for term in text_luck))
        return cls(size, variances, texts, max(difference.least_margin(CONFIDENCE) for difference in differences))

    def _expected_terms(self, size: Size) -> dict[Axes, Term]:
        terms = {}
        for axes in self.variances:
            holding = [wider for wider in self.variances if set(axes) <= set(wider)]
            value = sum(self.variances[wider] / _entries(size, wider) for wider in holding)
            terms[axes] = Term(value, math.prod(size[axis] - 1 for axis in axes))
        return terms

    def _least_margin(self, size: Size, confidence: float) -> float:
        widening = math.log(1 - confidence) / math.log(1 - CONFIDENCE)
        return self.tie_margin * widening * self.measured.worlds / size.worlds

    def detectable_effect(self, size: Size, confidence: float = CONFIDENCE, power: float = POWER) -> float:
        """Give the gain over every control at which all intervals lie above zero in that share of simulated studies."""
        expected = self._expected_terms(size)
        generator = generator_for("power")
        shape = (STUDIES, len(expected[(WORLDS,)].value))
        # Half of each difference's luck is the arm's own, which all of them share.
        luck = (generator.normal(size=(STUDIES, 1)) + generator.normal(size=shape)) / np.sqrt(2)
        luck *= np.sqrt(variance_of(expected) + self.texts.value)
        drawn = {
            axes: Term(term.value * generator.chisquare(term.df, shape) / term.df, term.df)
            for axes, term in expected.items()
        }
        needed = margin_with_texts(drawn, self.texts, confidence) - luck
        return max(float(np.quantile(needed.max(axis=1), power)), self._least_margin(size, confidence))

    def resolution(self, size: Size, confidence: float) -> float:
        """Give how far the truth must lie from a value, for an interval to exclude it four times in five."""
        terms = self._expected_terms(size)
        distances = sum(margin_with_texts(terms, self.texts, level) for level in (confidence, 2 * POWER - 1))
        return max(float(np.max(distances)), self._least_margin(size, confidence))

    def cheapest_size_for(self, distance: float, confidence: float) -> Size | None:
        """Find the cheapest study with such a resolution. There may be none, as where the texts are too few."""
        sizes = sorted(larger_sizes(self.measured), key=lambda size: size.cost(self.measured.worlds))
        if self.resolution(sizes[-1], confidence) > distance:
            return None
        return next(size for size in sizes if self.resolution(size, confidence) <= distance)


def _entries(size: Size, axes: Axes) -> int:
    return math.prod(size[axis] for axis in axes)


def _variances_in(table: np.ndarray) -> dict[Axes, float]:
    """Estimate the variance that each axis brings, and each interaction. An estimate may be negative."""
    terms = terms_between(table, np.zeros((1, 1, 1)), is_paired=[True] * table.ndim)
    variances = {}
    for axes in terms:
        holding = [wider for wider in terms if set(axes) <= set(wider)]
        of_mean = sum((-1) ** (len(wider) - len(axes)) * terms[wider].value for wider in holding)
        variances[axes] = of_mean * _entries(Size(*table.shape), axes)
    return variances


def larger_sizes(size: Size) -> list[Size]:
    """List this size, and some with more seeds or more worlds, and with more datasets if those are pooled."""
    worlds = _counts(size.worlds, 2, MOST_WORLDS)
    if size.datasets == 1:
        return [Size(1, *counts) for counts in itertools.product(_counts(size.seeds, 1.2, MOST_SEEDS), worlds)]
    datasets, seeds = _counts(size.datasets, 1.5, MOST_SEEDS), _counts(size.seeds, 2, MOST_SEEDS)
    return [Size(*counts) for counts in itertools.product(datasets, seeds, worlds)]


def _counts(first: int, growth: float, most: int) -> list[int]:
    counts = [first]
    while math.ceil(growth * counts[-1]) <= most:
        counts.append(math.ceil(growth * counts[-1]))
    return counts
