"""Averages and intervals.

Returns come as a (seeds, worlds) table. Both were drawn at random, so an interval has to cover the luck of both:
the table is a crossed two-way random-effects design, and its degrees of freedom are Satterthwaite's.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

Interval = tuple[float, float]

CONFIDENCE = 0.95
ROUNDING = 1e-5  # of the largest return; float32 rewards that are summed in another order differ by less
MIN_UNTIED = 3


class Term(NamedTuple):
    """An estimate of the variance of a mean. `value` is an array where many studies are simulated at once."""

    value: Any
    df: Any

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """Of a list, its spread. Of a table, its residual: what no fewer of its axes explain. One value is exact."""
        if not (df := math.prod(size - 1 for size in values.shape)):
            return cls(0.0, np.inf)
        for axis in range(values.ndim):
            values = values - values.mean(axis=axis, keepdims=True)
        return cls((values**2).mean() / df, df)

    def crossed(self, other: Self, shared: Self) -> Self:
        """For two sources of luck. Each estimate holds the `shared` residual, so it is taken off once."""
        total = np.maximum(self.value + other.value - shared.value, 0)
        doubt = sum(term.value**2 / term.df for term in (self, other, shared))
        least = np.minimum(self.df, other.df)
        return type(self)(total, np.maximum(total**2 / np.maximum(doubt, np.finfo(float).tiny), least))

    def margin(self, confidence: float) -> Any:
        return stdtrit(self.df, (1 + confidence) / 2) * np.sqrt(self.value)

    def plus(self, other: Self) -> Self:
        """For independent means, as in Welch's test."""
        total, doubt = self.value + other.value, self.value**2 / self.df + other.value**2 / other.df
        return type(self)(total, total**2 / doubt if doubt else min(self.df, other.df))


def geometric_score(rates: Sequence[float]) -> float:
    """Crafter's score, in percent, from achievement rates between 0 and 1."""
    return float(np.expm1(np.log1p(100 * np.asarray(rates)).mean()))


def probability_of_improvement(new: np.ndarray, old: np.ndarray) -> float:
    """That a random one of `new` beats a random one of `old`, with ties as half (Agarwal et al., 2021)."""
    return float((np.sign(new[:, None] - old).mean() + 1) / 2)


def margin(seeds: Term, worlds: Term, residual: Term, confidence: float = CONFIDENCE) -> Any:
    """Half an interval's width.

    Seeds that happen to tie can cancel the estimate, so it is never under half the residual's. All of it would make
    intervals cover more than they state.
    """
    least = Term(residual.value / 2, residual.df)
    return np.maximum(seeds.crossed(worlds, residual).margin(confidence), least.margin(confidence))


def tie_margin(values: np.ndarray, scale: float, confidence: float = CONFIDENCE) -> float:
    """The least margin for (seeds, worlds) `values`, which come from returns as large as `scale`.

    Where nearly all of n worlds give the same value, their spread says little: three in n could still differ without
    one having been drawn. This is the rule of three.
    """
    by_world, rounding = values.mean(axis=0), ROUNDING * scale
    if (np.abs(by_world - np.median(by_world)) > rounding).sum() >= MIN_UNTIED:
        return 0.0
    size = next((size for size in (np.ptp(values), abs(values.mean()), scale) if size > rounding), 1.0)
    return float(-np.log(1 - confidence) / len(by_world) * size)


def difference_interval(
    new: np.ndarray,
    old: np.ndarray,
    *,
    same_seeds: bool = True,
    same_worlds: bool = True,
    confidence: float = CONFIDENCE,
) -> Interval | None:
    """For the difference between the means of two (seeds, worlds) tables, paired along the axes that they share.

    A table of one row is one policy, and not a sample of training runs. One world gives no interval.
    """
    if min(new.shape[1], old.shape[1]) < 2:
        return None

    def term(axis: int, is_paired: bool) -> Term:
        ours, theirs = new.mean(axis=axis), old.mean(axis=axis)
        return Term.of(ours - theirs) if is_paired else Term.of(ours).plus(Term.of(theirs))

    scale = max(np.abs(new).max(), np.abs(old).max())
    if same_seeds and same_worlds:
        residual, least = Term.of(new - old), tie_margin(new - old, scale, confidence)
    else:
        residual = Term.of(new).plus(Term.of(old))
        least = max(tie_margin(side, scale, confidence) for side in (new, old))
    half = max(margin(term(1, same_seeds), term(0, same_worlds), residual, confidence), least)
    mean = new.mean() - old.mean()
    return float(mean - half), float(mean + half)


def pooled_interval(new: np.ndarray, old: np.ndarray, confidence: float = CONFIDENCE) -> Interval:
    """For two (datasets, seeds, worlds) tables. Every dataset meets the same seeds, so all three are crossed."""
    differences = new - old

    def term(*averaged: int) -> Term:
        return Term.of(differences.mean(axis=averaged))

    runs, residual = term(1, 2).crossed(term(0, 2), term(2)), term(1).crossed(term(0), term())
    least = tie_margin(np.concatenate(differences), max(np.abs(new).max(), np.abs(old).max()), confidence)
    half = max(margin(runs, term(0, 1), residual, confidence), least)
    return float(differences.mean() - half), float(differences.mean() + half)


def t_interval(values: np.ndarray) -> Interval | None:
    """For the mean of independent values, such as one policy's returns. One value gives no interval."""
    return difference_interval(values[None], np.zeros((1, len(values))))


def over_seeds_and_worlds(
    returns: np.ndarray, minus: np.ndarray | None = None, confidence: float = CONFIDENCE
) -> dict[str, Any]:
    """A (seeds, worlds) table, or its paired difference from another, summarised. One seed gives no interval.

    A pooled table has datasets in front, and `seed_means` are then theirs.
    """
    minus = np.zeros_like(returns) if minus is None else minus
    seed_means = (returns - minus).reshape(len(returns), -1).mean(axis=1)
    find = difference_interval if returns.ndim == 2 else pooled_interval
    interval = find(returns, minus, confidence=confidence) if min(returns.shape) > 1 else None
    return {"mean": float(seed_means.mean()), "interval": interval, "seed_means": seed_means.tolist()}


def over_seeds(values: Sequence[float | None]) -> dict[str, Any] | None:
    """A measure of each training seed that no worlds were played for, summarised. None if any seed lacks it."""
    if None in values:
        return None
    known = np.array(values, float)
    interval = t_interval(known) if np.ptp(known) else None  # a few tied seeds say nothing of the spread
    return {"mean": float(known.mean()), "interval": interval, "seed_means": known.tolist()}
