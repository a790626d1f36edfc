"""Averages and 95% intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from ops.randomness import generator_for

Interval = tuple[float, float]

BOOTSTRAP_FROM = 10
RESAMPLES = 10_000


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


def t_interval(values: np.ndarray) -> Interval | None:
    """For the mean of independent values. One value gives no interval."""
    if len(values) < 2:
        return None
    margin = stdtrit(len(values) - 1, 0.975) * _standard_error(values)
    return float(values.mean() - margin), float(values.mean() + margin)


def interval_over_seeds(values: np.ndarray) -> Interval | None:
    """A t-interval, or from ten seeds up a studentised bootstrap, which also allows for skew.

    With few seeds any bootstrap is too narrow, and the percentile form still is at ten.
    """
    if len(values) < BOOTSTRAP_FROM:
        return t_interval(values)
    resamples = generator_for("bootstrap").choice(values, (RESAMPLES, len(values)))
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = (resamples.mean(axis=1) - values.mean()) / _standard_error(resamples)
    is_flat = np.ptp(resamples, axis=1) == 0
    if is_flat.mean() > 0.01:  # so many ties that the ratio's tails mean nothing
        return t_interval(values)
    low, high = values.mean() - np.quantile(ratios[~is_flat], [0.975, 0.025]) * _standard_error(values)
    return float(low), float(high)


def over_seeds(values: Sequence[float | None]) -> dict[str, Any] | None:
    """A measure of each training seed, summarised. None if any seed lacks it."""
    if None in values:
        return None
    known = np.array(values, float)
    return {"mean": float(known.mean()), "interval": interval_over_seeds(known), "seed_means": known.tolist()}


def _standard_error(values: np.ndarray) -> np.ndarray:
    return values.std(axis=-1, ddof=1) / np.sqrt(values.shape[-1])
