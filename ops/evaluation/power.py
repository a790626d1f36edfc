"""Power analysis uses the noise that one study measured to predict what a study of another size would find.

Reports use it to say how small a gain they could have found, and `--until-decided` to choose how far to grow a study.

An *arm* is one of the agents that a study compares, and its *controls* are the arms that it has to beat. Each has a
table of returns, whose *axes* are datasets, training seeds and *worlds*, or numbered starts of the game. A *term* is
the variance that one axis, or one interaction of axes, brings to a mean. *Text luck* is the variance that comes from
words or sentences of the prompts that training never showed.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ops.evaluation.comparison import WORLDS, Difference, half_width_with_texts
from ops.evaluation.statistics import CONFIDENCE, EXACT, Axes, Term, terms_between, total_variance
from ops.randomness import generator_for

_POWER = 0.8  # the share of studies that must find a true effect
_SIMULATED_STUDIES = 4000

# No larger study is ever advised.
_MOST_SEEDS = 256
_MOST_WORLDS = 16_384


class TableSize(NamedTuple):
    """A study's `TableSize` is the shape of each arm's table of returns."""

    datasets: int
    seeds: int
    worlds: int

    def cost(self, episodes_per_training: int) -> int:
        """Return the cost of one arm in episodes, if training a policy costs as much as `episodes_per_training`."""
        return self.datasets * self.seeds * (episodes_per_training + self.worlds)


@dataclass(frozen=True)
class Noise:
    """`Noise` holds the variances in one episode's difference between an arm and each of its controls."""

    measured_size: TableSize  # of the study that they were measured on
    variances: dict[Axes, np.ndarray]  # (controls,) for each axis, and each interaction of axes
    text_luck: Term = EXACT  # of the mean; neither more seeds nor more worlds shrink it
    half_width_for_ties: float = 0  # the least that a 95% interval of that study needs, if nearly all its worlds tie

    @classmethod
    def of(cls, differences: Sequence[Difference]) -> Self:
        """Measure the noise in an arm's paired differences from its controls, all of which must have intervals."""
        control_tables = [difference.old.table for difference in differences]
        tables = np.array(np.broadcast_arrays(differences[0].new.table, *control_tables))

        text_terms = [difference.text_luck or EXACT for difference in differences]
        return cls(
            measured_size=TableSize(*tables.shape[1:]),
            variances=_variances_of_differences(tables),
            text_luck=Term(np.array([term.variance for term in text_terms]), min(term.df for term in text_terms)),
            half_width_for_ties=max(difference.least_half_width(CONFIDENCE) for difference in differences),
        )

    def detectable_effect(self, size: TableSize, confidence: float = CONFIDENCE, power: float = _POWER) -> float:
        """Return the true gain over every control that a share `power` of simulated studies of this size would find.

        A study finds a gain if all its intervals lie above zero.
        """
        expected_terms = self._expected_terms(size)
        control_count = len(expected_terms[(WORLDS,)].variance)
        shape = (_SIMULATED_STUDIES, control_count)
        generator = generator_for("power")

        # Half of each difference's luck is the arm's, which all the differences share.
        arm_luck = generator.normal(size=(_SIMULATED_STUDIES, 1))
        control_luck = generator.normal(size=shape)
        errors = (arm_luck + control_luck) / np.sqrt(2)
        errors *= np.sqrt(total_variance(expected_terms) + self.text_luck.variance)

        # Each study also estimates its variances with an error.
        estimated_terms = {
            axes: Term(term.variance * generator.chisquare(term.df, shape) / term.df, term.df)
            for axes, term in expected_terms.items()
        }
        needed_gains = half_width_with_texts(estimated_terms, self.text_luck, confidence) - errors
        effect = float(np.quantile(needed_gains.max(axis=1), power))
        return max(effect, self._least_half_width(size, confidence))

    def resolution(self, size: TableSize, confidence: float) -> float:
        """Return how far the truth must lie from a value, for an interval to exclude it four times in five."""
        terms = self._expected_terms(size)
        half_width = half_width_with_texts(terms, self.text_luck, confidence)
        # One end of an interval at this level is passed with the chance 1 - _POWER.
        allowance_for_luck = half_width_with_texts(terms, self.text_luck, 2 * _POWER - 1)
        return max(float(np.max(half_width + allowance_for_luck)), self._least_half_width(size, confidence))

    def cheapest_size_for(self, resolution: float, confidence: float) -> TableSize | None:
        """Find the cheapest study with this resolution. There may be none, as where the texts are too few."""
        sizes = sorted(larger_sizes(self.measured_size), key=lambda size: size.cost(self.measured_size.worlds))
        if self.resolution(sizes[-1], confidence) > resolution:
            return None
        return next(size for size in sizes if self.resolution(size, confidence) <= resolution)

    def _expected_terms(self, size: TableSize) -> dict[Axes, Term]:
        """Return the terms that a study of this size would measure on average."""
        terms = {}
        for axes in self.variances:
            sources = _supersets(axes, among=self.variances)
            variance = sum(self.variances[source] / _cell_count(size, source) for source in sources)
            terms[axes] = Term(variance, df=math.prod(size[axis] - 1 for axis in axes))
        return terms

    def _least_half_width(self, size: TableSize, confidence: float) -> float:
        """Scale the half-width that tied worlds need to another number of worlds and another confidence."""
        widening = math.log(1 - confidence) / math.log(1 - CONFIDENCE)
        return self.half_width_for_ties * widening * self.measured_size.worlds / size.worlds


def _variances_of_differences(tables: np.ndarray) -> dict[Axes, np.ndarray]:
    """Estimate `Noise.variances` from (1 + controls, datasets, seeds, worlds) returns, where the arm comes first."""
    arm_table, *control_tables = tables
    control_count = len(control_tables)

    # A few seeds say little of their spread, so all pairs of arms share one estimate.
    components_by_arm = [_variance_components(table - tables.mean(axis=0)) for table in tables]
    variances = {}
    for axes in components_by_arm[0]:
        shared_estimate = 2 * sum(components[axes] for components in components_by_arm) / control_count
        variances[axes] = np.full(control_count, max(shared_estimate, 0))

    # The episodes' own noise, which is the interaction of all axes, has data enough for each pair.
    all_axes = max(variances, key=len)
    variances[all_axes] = np.array([_variance_components(arm_table - table)[all_axes] for table in control_tables])
    return variances


def _variance_components(table: np.ndarray) -> dict[Axes, float]:
    """Estimate the variance that each axis, and each interaction, brings to one entry. An estimate may be negative."""
    terms = terms_between(table, np.zeros((1, 1, 1)), is_paired=[True] * table.ndim)
    components = {}
    for axes in terms:
        # A term also holds the interactions that its axes are part of. Inclusion and exclusion takes those out.
        signed = [(-1) ** (len(wider) - len(axes)) * terms[wider].variance for wider in _supersets(axes, among=terms)]
        components[axes] = sum(signed) * _cell_count(TableSize(*table.shape), axes)
    return components


def _supersets(axes: Axes, among: Iterable[Axes]) -> list[Axes]:
    """Return `axes` itself, and each interaction that includes all of them."""
    return [candidate for candidate in among if set(axes) <= set(candidate)]


def _cell_count(size: TableSize, axes: Axes) -> int:
    return math.prod(size[axis] for axis in axes)


def larger_sizes(size: TableSize) -> list[TableSize]:
    """List this size, and some with more seeds or more worlds, and with more datasets if those are pooled."""
    if size.datasets == 1:
        datasets = [1]
        seeds = _growing_counts(size.seeds, growth=1.2, most=_MOST_SEEDS)
    else:
        datasets = _growing_counts(size.datasets, growth=1.5, most=_MOST_SEEDS)
        seeds = _growing_counts(size.seeds, growth=2, most=_MOST_SEEDS)
    worlds = _growing_counts(size.worlds, growth=2, most=_MOST_WORLDS)
    return [TableSize(*counts) for counts in itertools.product(datasets, seeds, worlds)]


def _growing_counts(first: int, growth: float, most: int) -> list[int]:
    counts = [first]
    while math.ceil(growth * counts[-1]) <= most:
        counts.append(math.ceil(growth * counts[-1]))
    return counts
