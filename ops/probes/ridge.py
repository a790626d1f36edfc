"""Ridge probes. Episodes are split three ways: to fit, to choose the penalty, and to score."""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np

from ops.evaluation.statistics import Interval, t_interval
from ops.llm.labels.moments import Moments
from ops.randomness import generator_for

PENALTIES = np.logspace(-5, 3, 9)  # as multiples of the mean eigenvalue
MIN_TEST_EPISODES = 5  # fewer give no interval


class Target(NamedTuple):
    values: np.ndarray  # (N, columns); one-hot for a choice
    is_choice: bool = False


class Score(TypedDict):
    score: float
    interval: Interval | None


class Errors(NamedTuple):
    probe: np.ndarray  # a sum for each test episode
    constant: np.ndarray  # the same, for the best constant guess
    tuning: float  # the probe's, on the episodes that chose its penalty


@dataclass(frozen=True)
class Split:
    episodes: np.ndarray  # each row's
    fit: np.ndarray  # masks of rows
    tune: np.ndarray
    test: np.ndarray


def split_by_episode(episodes: np.ndarray) -> Split:
    """Three fifths, a fifth and a fifth. It takes three episodes."""
    _, numbers = np.unique(episodes, return_inverse=True)
    rank = generator_for("probe split").permutation(numbers.max() + 1)[numbers]
    fifth = max((numbers.max() + 1) // 5, 1)
    return Split(numbers, rank >= 2 * fifth, (rank >= fifth) & (rank < 2 * fifth), rank < fifth)


class Probe:
    """One decomposition of the features serves every target and penalty."""

    def __init__(self, features: np.ndarray, split: Split, *, standardise: bool) -> None:
        moments = Moments.of(features[split.fit])
        varies = ~moments.is_constant
        scaled = (features[:, varies] - moments.mean[varies]) / (moments.safe_std[varies] if standardise else 1)
        fitted = scaled[split.fit]
        is_wide = varies.sum() > split.fit.sum()
        values, vectors = np.linalg.eigh(fitted @ fitted.T if is_wide else fitted.T @ fitted)
        kept = values > 1e-10 * values.max(initial=0)
        self._split, self._eigenvalues = split, values[kept]
        axes = fitted.T @ vectors[:, kept] / np.sqrt(values[kept]) if is_wide else vectors[:, kept]
        self._components = scaled @ axes

    def score(self, target: Target) -> Score | None:
        return share_removed(errors) if (errors := self.errors(target)) else None

    def errors(self, target: Target) -> Errors | None:
        """None if the target doesn't vary in the test episodes."""
        split = self._split
        mean = target.values[split.fit].mean(axis=0)
        products = self._components[split.fit].T @ (target.values[split.fit] - mean)

        def errors(rows: np.ndarray, penalty: float) -> np.ndarray:
            weights = products / (self._eigenvalues + penalty)[:, None]
            guess = mean + self._components[rows] @ weights
            truth = target.values[rows]
            if target.is_choice:
                return (guess.argmax(axis=1) != truth.argmax(axis=1)).astype(float)
            return ((guess - truth) ** 2).sum(axis=1)

        scale = self._eigenvalues.sum() / max(len(self._eigenvalues), 1)
        best = min([np.inf, *(scale * PENALTIES[::-1])], key=lambda penalty: errors(split.tune, penalty).sum())
        if not np.ptp(target.values[split.test], axis=0).any():
            return None
        _, episodes = np.unique(split.episodes[split.test], return_inverse=True)
        probe, constant = (np.bincount(episodes, errors(split.test, penalty)) for penalty in (best, np.inf))
        return Errors(probe, constant, errors(split.tune, best).sum())


def share_removed(errors: Errors, beyond: Errors | None = None) -> Score:
    """The share of a constant guess's error that a probe removes, or removes `beyond` another probe.

    Steps of one episode are alike, so the interval is over episodes, by the delta method for a ratio.
    """
    removed = (beyond.probe if beyond else errors.constant) - errors.probe
    share = float(removed.sum() / errors.constant.sum())
    if len(removed) < MIN_TEST_EPISODES:
        return Score(score=share, interval=None)
    return Score(score=share, interval=t_interval(share + (removed - share * errors.constant) / errors.constant.mean()))


def side_by_side(observations: np.ndarray, labels: np.ndarray, split: Split) -> np.ndarray:
    """The labels are standardised, and scaled to the observations' whole variance, so that neither swamps the other."""
    seen, moments = Moments.of(observations[split.fit]), Moments.of(labels[split.fit])
    weight = np.sqrt((seen.variance.sum() or 1) / max((~moments.is_constant).sum(), 1))
    return np.hstack([observations, (labels - moments.mean) / moments.safe_std * weight], dtype=np.float32)


def from_other_episodes(episodes: np.ndarray) -> np.ndarray:
    """For each row, a random row of another episode. Each episode's rows must lie together."""
    starts = np.flatnonzero(np.diff(episodes, prepend=episodes[0] - 1))
    sizes = np.diff(starts, append=len(episodes))
    start, size = np.repeat(starts, sizes), np.repeat(sizes, sizes)
    return (start + size + generator_for("other episodes").integers(len(episodes) - size)) % len(episodes)
