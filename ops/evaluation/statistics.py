"""These functions do the arithmetic of intervals. `ops.evaluation.comparison` decides what it is applied to.

Returns come as a table whose axes were each drawn at random, such as training seeds and worlds, which are always last.
An interval has to cover the luck of them all, so the table is treated as a crossed random-effects design.

A *world* is one numbered start of the game, and *luck* is the randomness of a draw. A *term* is the variance that one
axis, or one interaction of axes, brings to a mean. A *text* is a word or sentence that prompts showed in evaluation but
never in training. Worlds that show the same text share its effect, so they are not independent.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import ndtri, stdtrit

Interval = tuple[float, float]
Axes = tuple[int, ...]  # one axis of a table, or several for their interaction

CONFIDENCE = 0.95

_ROUNDING = 1e-5  # of the largest return; float32 rewards that are summed in another order differ by less
_MIN_UNTIED_WORLDS = 3  # with fewer, the worlds' spread is not trusted
_MOST_OVERLAPPING_WORLDS = 1024  # the luck of texts is measured on every pair of worlds among so many

# These widen intervals for small studies. The first two weigh the floors in `half_width_of`, and the third is the share
# of a standard error that `text_term` adds. `benchmarks.coverage` shows that larger ones cover more than is stated.
INTERACTION_SHARE = 0.5
SINGLE_AXIS_SHARE = 0.7
TEXT_DOUBT_SHARE = 0.5


class Term(NamedTuple):
    """A `Term` is an estimate of the variance of a mean, with its degrees of freedom.

    Its fields are numbers, or arrays where many studies are simulated at once.
    """

    variance: Any
    df: Any

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """Estimate the variance of the mean of `values`. A single value counts as exact.

        For a list, this uses its spread. For a table, it uses the interaction of all its axes: the spread that is left
        once the means along each axis are taken out.
        """
        df = math.prod(size - 1 for size in values.shape)
        if df == 0:
            return cls(0.0, np.inf)
        residuals = values
        for axis in range(values.ndim):
            residuals = residuals - residuals.mean(axis=axis, keepdims=True)
        return cls((residuals**2).mean() / df, df)

    @property
    def uncertainty(self) -> Any:
        """The uncertainty is half the variance of the estimate itself, as Satterthwaite's formula needs it."""
        return self.variance**2 / self.df

    def half_width(self, confidence: float) -> Any:
        """Return half the width of Student's interval."""
        return stdtrit(self.df, (1 + confidence) / 2) * np.sqrt(self.variance)

    def plus(self, other: Self) -> Self:
        """Add an independent estimate, as in Welch's test."""
        return self._sum(other, self.uncertainty + other.uncertainty)

    def plus_related(self, other: Self) -> Self:
        """Add an estimate that comes from the same values, and so errs with this one."""
        return self._sum(other, (np.sqrt(self.uncertainty) + np.sqrt(other.uncertainty)) ** 2)

    def _sum(self, other: Self, uncertainty: Any) -> Self:
        variance = self.variance + other.variance
        return type(self)(variance, _satterthwaite_df(variance, uncertainty, np.minimum(self.df, other.df)))


EXACT = Term(0.0, np.inf)

Terms = Mapping[Axes, Term]
"""A table has a term for each of its axes, and for each interaction between axes."""


def _satterthwaite_df(variance: Any, uncertainty: Any, least_df: Any) -> Any:
    """Return the degrees of freedom of a sum of estimates, but no fewer than `least_df`."""
    return np.maximum(variance**2 / np.maximum(uncertainty, np.finfo(float).tiny), least_df)


def terms_between(new: np.ndarray, old: np.ndarray, is_paired: Sequence[bool]) -> dict[Axes, Term]:
    """Split the variance of the difference between two tables' means into its terms.

    `is_paired` has an entry for each axis. Where one table has a single entry on an axis, it meets all the other's.
    """
    varying_axes = [axis for axis in range(new.ndim) if max(new.shape[axis], old.shape[axis]) > 1]
    terms = {}
    for axes in _nonempty_subsets(varying_axes):
        other_axes = tuple(axis for axis in range(new.ndim) if axis not in axes)
        new_means = new.mean(axis=other_axes)
        old_means = old.mean(axis=other_axes)
        if all(is_paired[axis] for axis in axes):
            terms[axes] = Term.of(new_means - old_means)
        else:
            terms[axes] = Term.of(new_means).plus(Term.of(old_means))
    return terms


def _nonempty_subsets(axes: Sequence[int]) -> list[Axes]:
    return [subset for size in range(1, len(axes) + 1) for subset in itertools.combinations(axes, size)]


def total_variance(terms: Terms) -> Any:
    """Add up the terms by inclusion and exclusion, since the term of each axis also holds its interactions."""
    signed = [term.variance if len(axes) % 2 == 1 else -term.variance for axes, term in terms.items()]
    return np.maximum(sum(signed), 0)


def half_width_of(terms: Terms, confidence: float = CONFIDENCE) -> Any:
    """Return half an interval's width. It is Satterthwaite's, with two floors for axes that have few entries."""
    variance = total_variance(terms)
    single_axes = [term for axes, term in terms.items() if len(axes) == 1]
    interactions = [term for axes, term in terms.items() if len(axes) > 1]

    least_df = np.inf
    for term in single_axes:
        least_df = np.minimum(least_df, term.df)
    df = _satterthwaite_df(variance, sum(term.uncertainty for term in terms.values()), least_df)
    half_width = Term(variance, df).half_width(confidence)

    # Seeds that happen to tie can cancel the estimate.
    for term in interactions:
        half_width = np.maximum(half_width, np.sqrt(INTERACTION_SHARE) * term.half_width(confidence))

    # An axis whose few entries happen to lie close would otherwise borrow the others' degrees of freedom.
    normal_quantile = ndtri((1 + confidence) / 2)
    for term in single_axes:
        other_variance = np.maximum(variance - term.variance, 0)
        floor = np.sqrt(SINGLE_AXIS_SHARE * term.half_width(confidence) ** 2 + normal_quantile**2 * other_variance)
        half_width = np.maximum(half_width, floor)
    return half_width


def text_term(by_world: np.ndarray, text_counts: sparse.csr_array) -> Term | None:
    """Estimate what texts add to the variance of the mean of `by_world`, which is (worlds,).

    `text_counts` is (worlds, texts), and says how often each world showed each text.

    Each text has a random effect. Two worlds then covary in proportion to the texts that they share, so a regression
    of products on overlaps gives the effects' variance (Haseman and Elston, 1972). The result is None if all pairs of
    worlds overlap alike, since nothing then tells the texts' luck from a true difference.
    """
    by_world = by_world[:_MOST_OVERLAPPING_WORLDS]
    text_counts = text_counts[:_MOST_OVERLAPPING_WORLDS]
    worlds = len(by_world)
    overlaps = (text_counts @ text_counts.T).toarray().astype(float)  # (worlds, worlds)
    np.fill_diagonal(overlaps, 0)
    if not overlaps.any():
        return EXACT  # a text that one world shows is part of that world's luck
    if worlds < 4:  # too few to centre
        return None

    # Rows that sum to zero make the regression blind to the unknown mean (Székely and Rizzo, 2014).
    row_sums = overlaps.sum(axis=1)
    centred = overlaps - (row_sums[:, None] + row_sums) / (worlds - 2) + row_sums.sum() / ((worlds - 1) * (worlds - 2))
    np.fill_diagonal(centred, 0)
    overlap_spread = (centred**2).sum()
    if overlap_spread < _ROUNDING:
        return None

    deviations = by_world - by_world.mean()
    slope = deviations @ centred @ deviations / overlap_spread
    standard_error = np.sqrt(2 / overlap_spread) * deviations.var(ddof=1)
    effect_variance = max(slope, 0) + TEXT_DOUBT_SHARE * standard_error

    # A few common texts among many rare ones give about as many degrees of freedom as the common ones alone.
    text_weights = text_counts.sum(axis=0).astype(float) ** 2
    equivalent_texts = text_weights.sum() ** 2 / (text_weights**2).sum()
    mean_overlap = row_sums.sum() / (worlds * (worlds - 1))
    return Term(mean_overlap * effect_variance, max(equivalent_texts - 1, 1))


def half_width_for_ties(values: np.ndarray, scale: float, confidence: float = CONFIDENCE) -> float:
    """Return the least half-width for a (..., worlds) table of `values`, which come from returns as large as `scale`.

    Where nearly all of n worlds give the same value, their spread says little: three in n could still differ without
    one having been drawn. This is the rule of three. Where enough worlds differ, the result is 0.
    """
    by_world = values.reshape(-1, values.shape[-1]).mean(axis=0)
    rounding = _ROUNDING * scale
    untied_worlds = (np.abs(by_world - np.median(by_world)) > rounding).sum()
    if untied_worlds >= _MIN_UNTIED_WORLDS:
        return 0.0

    # How far such a world would differ is unknown, so the first of these that isn't zero stands in for it.
    stand_ins = (np.ptp(values), abs(values.mean()), scale)
    deviation = next((size for size in stand_ins if size > rounding), 1.0)
    return float(-np.log(1 - confidence) / len(by_world) * deviation)


def t_interval(values: np.ndarray) -> Interval | None:
    """Return the 95% interval for the mean of independent values. One value gives none."""
    if len(values) < 2:
        return None
    half_width = max(Term.of(values).half_width(CONFIDENCE), half_width_for_ties(values, np.abs(values).max()))
    return float(values.mean() - half_width), float(values.mean() + half_width)


def interquartile_mean(values: np.ndarray) -> float:
    """Return the mean of the middle half of the values, as SciPy's `trim_mean` does, which is slow to import."""
    start = len(values) // 4
    stop = len(values) - start
    return float(np.partition(values, (start, stop - 1))[start:stop].mean())


def geometric_score(rates: Sequence[float]) -> float:
    """Return Crafter's score, in percent, from achievement rates between 0 and 1."""
    return float(np.expm1(np.log1p(100 * np.asarray(rates)).mean()))
