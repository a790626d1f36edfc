"""Averages and intervals.

Returns come as a (seeds, worlds) table. Both were drawn at random, so an interval has to cover the luck of both:
the table is a crossed two-way random-effects design, and its degrees of freedom are Satterthwaite's.
"""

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
    df: float

    @classmethod
    def of_mean(cls, values: np.ndarray) -> Self:
        """One value is taken as exact."""
        return cls(values.var(ddof=1) / len(values), len(values) - 1) if len(values) > 1 else cls(0.0, np.inf)

    @classmethod
    def residual(cls, returns: np.ndarray) -> Self:
        """What neither seeds nor worlds explain."""
        if not (df := (returns.shape[0] - 1) * (returns.shape[1] - 1)):
            return cls(0.0, np.inf)
        rest = returns - returns.mean(axis=0) - returns.mean(axis=1, keepdims=True) + returns.mean()
        return cls((rest**2).sum() / df / returns.size, df)

    def plus(self, other: Self) -> Self:
        """For independent means, as in Welch's test."""
        total, doubt = self.value + other.value, self.value**2 / self.df + other.value**2 / other.df
        return type(self)(total, total**2 / doubt if doubt else min(self.df, other.df))


def interquartile_mean(values: np.ndarray) -> float:
    """The mean once the lowest and highest quarters, rounded down, are dropped."""
    dropped = len(values) // 4
    return float(np.sort(values)[dropped : len(values) - dropped].mean())


def geometric_score(rates: Sequence[float]) -> float:
    """Crafter's score, in percent, from achievement rates between 0 and 1."""
    return float(np.expm1(np.log1p(100 * np.asarray(rates)).mean()))


def probability_of_improvement(new: np.ndarray, old: np.ndarray) -> float:
    """That a random one of `new` beats a random one of `old`, with ties as half (Agarwal et al., 2021)."""
    return float((np.sign(new[:, None] - old).mean() + 1) / 2)


def margin(seeds: Term, worlds: Term, residual: Term, confidence: float = CONFIDENCE) -> Any:
    """Half an interval's width. The seeds' means and the worlds' both hold the residual, so it is taken off once."""
    variance = np.maximum(seeds.value + worlds.value - residual.value, np.minimum(seeds.value, worlds.value))
    doubt = sum(term.value**2 / term.df for term in (seeds, worlds, residual))
    df = np.maximum(variance**2 / np.maximum(doubt, np.finfo(float).tiny), min(seeds.df, worlds.df))
    return stdtrit(df, (1 + confidence) / 2) * np.sqrt(variance)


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
        return Term.of_mean(ours - theirs) if is_paired else Term.of_mean(ours).plus(Term.of_mean(theirs))

    scale = max(np.abs(new).max(), np.abs(old).max())
    if same_seeds and same_worlds:
        residual, least = Term.residual(new - old), tie_margin(new - old, scale, confidence)
    else:
        residual = Term.residual(new).plus(Term.residual(old))
        least = max(tie_margin(side, scale, confidence) for side in (new, old))
    half = max(margin(term(1, same_seeds), term(0, same_worlds), residual, confidence), least)
    mean = new.mean() - old.mean()
    return float(mean - half), float(mean + half)


def t_interval(values: np.ndarray) -> Interval | None:
    """For the mean of independent values, such as one policy's returns. One value gives no interval."""
    return difference_interval(values[None], np.zeros((1, len(values))))


def over_seeds_and_worlds(
    returns: np.ndarray, minus: np.ndarray | None = None, confidence: float = CONFIDENCE
) -> dict[str, Any]:
    """A (seeds, worlds) table, or its paired difference from another, summarised. One seed gives no interval."""
    minus = np.zeros_like(returns) if minus is None else minus
    seed_means = (returns - minus).mean(axis=1)
    interval = difference_interval(returns, minus, confidence=confidence) if len(returns) > 1 else None
    return {"mean": float(seed_means.mean()), "interval": interval, "seed_means": seed_means.tolist()}


def over_seeds(values: Sequence[float | None]) -> dict[str, Any] | None:
    """A measure of each training seed that no worlds were played for, summarised. None if any seed lacks it."""
    if None in values:
        return None
    known = np.array(values, float)
    return {"mean": float(known.mean()), "interval": t_interval(known), "seed_means": known.tolist()}
