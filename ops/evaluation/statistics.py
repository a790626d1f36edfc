"""The arithmetic of intervals. `ops.evaluation.comparison` decides what it is applied to.

Returns come as a table whose axes were each drawn at random, such as training seeds and worlds, which are always last.
An interval has to cover the luck of them all, so the table is treated as a crossed random-effects design.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import ndtri, stdtrit

Interval = tuple[float, float]
Axes = tuple[int, ...]

CONFIDENCE = 0.95
ROUNDING = 1e-5  # of the largest return; float32 rewards that are summed in another order differ by less
MIN_UNTIED = 3
MOST_OVERLAPPING_WORLDS = 1024  # the luck of texts is measured on every pair of worlds among so many

# `benchmarks.coverage` shows what these three shares do. Larger ones cover more than an interval states.
INTERACTION_SHARE = 0.5
SINGLE_AXIS_SHARE = 0.7
TEXT_DOUBT_SHARE = 0.5


class Term(NamedTuple):
    """An estimate of the variance of a mean. `value` is an array where many studies are simulated at once."""

    value: Any
    df: Any

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """Estimate it from a list's spread, or from what no fewer of a table's axes explain. One value is exact."""
        df = math.prod(size - 1 for size in values.shape)
        if df == 0:
            return cls(0.0, np.inf)
        for axis in range(values.ndim):
            values = values - values.mean(axis=axis, keepdims=True)
        return cls((values**2).mean() / df, df)

    @property
    def doubt(self) -> Any:
        """Give half the variance of the estimate itself."""
        return self.value**2 / self.df

    def margin(self, confidence: float) -> Any:
        """Give half the width of Student's interval."""
        return stdtrit(self.df, (1 + confidence) / 2) * np.sqrt(self.value)

    def plus(self, other: Self) -> Self:
        """Add an independent estimate, as in Welch's test."""
        return self._sum(other, self.doubt + other.doubt)

    def plus_related(self, other: Self) -> Self:
        """Add an estimate that comes from the same values, and so errs with this one."""
        return self._sum(other, (np.sqrt(self.doubt) + np.sqrt(other.doubt)) ** 2)

    def _sum(self, other: Self, doubt: Any) -> Self:
        total = self.value + other.value
        return type(self)(total, _satterthwaite(total, doubt, np.minimum(self.df, other.df)))


EXACT = Term(0.0, np.inf)
Terms = Mapping[Axes, Term]
"""The term of each axis of a table, and of each interaction between axes."""


def _satterthwaite(total: Any, doubt: Any, least_df: Any) -> Any:
    return np.maximum(total**2 / np.maximum(doubt, np.finfo(float).tiny), least_df)


def subsets_of(axes: Sequence[int]) -> list[Axes]:
    """List each axis alone, and every combination of them."""
    return [subset for size in range(1, len(axes) + 1) for subset in itertools.combinations(axes, size)]


def terms_between(new: np.ndarray, old: np.ndarray, is_paired: Sequence[bool]) -> dict[Axes, Term]:
    """Split the variance of the difference between two tables' means. An axis of one entry meets all the other's."""
    axes = [axis for axis in range(new.ndim) if max(new.shape[axis], old.shape[axis]) > 1]
    terms = {}
    for subset in subsets_of(axes):
        averaged = tuple(axis for axis in range(new.ndim) if axis not in subset)
        new_means, old_means = new.mean(axis=averaged), old.mean(axis=averaged)
        if all(is_paired[axis] for axis in subset):
            terms[subset] = Term.of(new_means - old_means)
        else:
            terms[subset] = Term.of(new_means).plus(Term.of(old_means))
    return terms


def variance_of(terms: Terms) -> Any:
    """Add up the terms, so that an interaction counts once, though each of its axes' terms holds it."""
    total = sum(term.value if len(axes) % 2 else -term.value for axes, term in terms.items())
    return np.maximum(total, 0)


def margin(terms: Terms, confidence: float = CONFIDENCE) -> Any:
    """Give half an interval's width. It is Satterthwaite's, with two floors for axes that have few entries."""
    total = variance_of(terms)
    single_axes = [term for axes, term in terms.items() if len(axes) == 1]
    interactions = [term for axes, term in terms.items() if len(axes) > 1]
    least_df = np.inf
    for term in single_axes:
        least_df = np.minimum(least_df, term.df)
    df = _satterthwaite(total, sum(term.doubt for term in terms.values()), least_df)
    half_width = Term(total, df).margin(confidence)

    # Seeds that happen to tie can cancel the estimate.
    for term in interactions:
        half_width = np.maximum(half_width, np.sqrt(INTERACTION_SHARE) * term.margin(confidence))
    # An axis whose few entries happen to lie close would otherwise borrow the others' degrees of freedom.
    normal = ndtri((1 + confidence) / 2)
    for term in single_axes:
        rest = np.maximum(total - term.value, 0)
        floor = np.sqrt(SINGLE_AXIS_SHARE * term.margin(confidence) ** 2 + normal**2 * rest)
        half_width = np.maximum(half_width, floor)
    return half_width


def text_term(by_world: np.ndarray, shown: sparse.csr_array) -> Term | None:
    """Estimate what texts add to the variance of a mean over worlds, where `shown` counts each (world, text).

    Each text has a random effect. Two worlds then covary in proportion to the texts that they share, so a regression
    of products on overlaps gives the effects' variance (Haseman and Elston, 1972). The result is None if all pairs of
    worlds overlap alike, since nothing then tells the texts' luck from a true difference.
    """
    by_world, shown = by_world[:MOST_OVERLAPPING_WORLDS], shown[:MOST_OVERLAPPING_WORLDS]
    worlds = len(by_world)
    overlaps = (shown @ shown.T).toarray().astype(float)
    np.fill_diagonal(overlaps, 0)
    if not overlaps.any():
        return EXACT  # a text that one world shows is part of that world's luck
    if worlds < 4:
        return None

    # Rows that sum to zero make the regression blind to the unknown mean (Székely and Rizzo, 2014).
    row_sums = overlaps.sum(axis=1)
    centred = overlaps - (row_sums[:, None] + row_sums) / (worlds - 2) + row_sums.sum() / ((worlds - 1) * (worlds - 2))
    np.fill_diagonal(centred, 0)
    spread = (centred**2).sum()
    if spread < ROUNDING:
        return None
    deviations = by_world - by_world.mean()
    slope = deviations @ centred @ deviations / spread
    standard_error = np.sqrt(2 / spread) * deviations.var(ddof=1)
    text_variance = max(slope, 0) + TEXT_DOUBT_SHARE * standard_error

    weights = shown.sum(axis=0).astype(float) ** 2
    equivalent_texts = weights.sum() ** 2 / (weights**2).sum()
    mean_overlap = row_sums.sum() / (worlds * (worlds - 1))
    return Term(mean_overlap * text_variance, max(equivalent_texts - 1, 1))


def tie_margin(values: np.ndarray, scale: float, confidence: float = CONFIDENCE) -> float:
    """Give the least margin for a table of `values`, which come from returns as large as `scale`.

    Where nearly all of n worlds give the same value, their spread says little: three in n could still differ without
    one having been drawn. This is the rule of three.
    """
    by_world = values.reshape(-1, values.shape[-1]).mean(axis=0)
    rounding = ROUNDING * scale
    if (np.abs(by_world - np.median(by_world)) > rounding).sum() >= MIN_UNTIED:
        return 0.0
    size = next((size for size in (np.ptp(values), abs(values.mean()), scale) if size > rounding), 1.0)
    return float(-np.log(1 - confidence) / len(by_world) * size)


def t_interval(values: np.ndarray) -> Interval | None:
    """Give the interval for the mean of independent values. One value gives none."""
    if len(values) < 2:
        return None
    half_width = max(Term.of(values).margin(CONFIDENCE), tie_margin(values, np.abs(values).max()))
    return float(values.mean() - half_width), float(values.mean() + half_width)


def geometric_score(rates: Sequence[float]) -> float:
    """Give Crafter's score, in percent, from achievement rates between 0 and 1."""
    return float(np.expm1(np.log1p(100 * np.asarray(rates)).mean()))
