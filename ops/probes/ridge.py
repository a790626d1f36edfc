"""A probe is a ridge regression from some features to a target.

Steps of one episode are alike, so whole episodes are split three ways: to fit, to choose the penalty, and to score.

`probes.py` uses it to compare what can be read from observations and from *labels*, which are a model's hidden states
for the same steps. A *row* is one step.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np

from ops.evaluation.statistics import Interval, t_interval
from ops.llm.labels.moments import Moments
from ops.randomness import generator_for

PENALTIES = np.logspace(-5, 3, 9)  # as multiples of the mean eigenvalue
_MIN_TEST_EPISODES = 5  # fewer give no interval
_RANK_TOLERANCE = 1e-10  # of the largest eigenvalue; smaller ones are rounding


class ProbeTarget(NamedTuple):
    """A `ProbeTarget` is what a probe tries to read: numbers, or a choice among classes."""

    values: np.ndarray  # (rows, columns); one-hot for a choice
    is_choice: bool = False  # then the error is the count of wrong choices, and not the squared error


class Score(TypedDict):
    """A `Score` is the share of a constant guess's error that a probe removes: 1 is perfect, and 0 is no better."""

    score: float
    interval: Interval | None  # 95%, over the test episodes


class ProbeErrors(NamedTuple):
    """`ProbeErrors` are a fitted probe's errors, beside those of the best constant guess."""

    probe: np.ndarray  # (test episodes,), each summed over its rows
    constant: np.ndarray  # the same, for the constant guess
    tuning: float  # the probe's total on the episodes that chose its penalty


@dataclass(frozen=True)
class EpisodeSplit:
    """An `EpisodeSplit` gives each row to one of three parts, by its episode. Every array is (rows,)."""

    episodes: np.ndarray  # each row's, numbered from 0
    fit: np.ndarray  # these three are masks
    tune: np.ndarray
    test: np.ndarray


def split_by_episode(episodes: np.ndarray) -> EpisodeSplit:
    """Give a fifth of the episodes to testing, a fifth to tuning, and the rest to fitting.

    `episodes` names the episode of each row. There must be at least three.
    """
    _, episode_numbers = np.unique(episodes, return_inverse=True)
    episode_count = episode_numbers.max() + 1
    ranks = generator_for("probe split").permutation(episode_count)[episode_numbers]
    fifth = max(episode_count // 5, 1)
    return EpisodeSplit(
        episodes=episode_numbers,
        fit=ranks >= 2 * fifth,
        tune=(ranks >= fifth) & (ranks < 2 * fifth),
        test=ranks < fifth,
    )


class Probe:
    """A `Probe` reads targets from (rows, columns) features. One decomposition serves every target and penalty."""

    def __init__(self, features: np.ndarray, split: EpisodeSplit, *, standardise: bool) -> None:
        moments = Moments.of(features[split.fit])
        varies = ~moments.is_constant
        scale = moments.safe_std[varies] if standardise else 1
        scaled = (features[:, varies] - moments.mean[varies]) / scale

        self._split = split
        self._eigenvalues, axes = _principal_axes(scaled[split.fit])
        self._components = scaled @ axes  # (rows, rank)

    def score(self, target: ProbeTarget) -> Score | None:
        """Fit the target and score it on the test episodes. Return None if it doesn't vary in them."""
        errors = self.errors(target)
        if errors is None:
            return None
        return share_of_error_removed(errors)

    def errors(self, target: ProbeTarget) -> ProbeErrors | None:
        """Fit the target with the best penalty, and measure the errors. Return None if its test rows don't vary."""
        split = self._split
        if not np.ptp(target.values[split.test], axis=0).any():
            return None
        mean = target.values[split.fit].mean(axis=0)
        products = self._components[split.fit].T @ (target.values[split.fit] - mean)

        def row_errors(rows: np.ndarray, penalty: float) -> np.ndarray:
            weights = products / (self._eigenvalues + penalty)[:, None]
            guess = mean + self._components[rows] @ weights
            truth = target.values[rows]
            if target.is_choice:
                return (guess.argmax(axis=1) != truth.argmax(axis=1)).astype(float)
            return ((guess - truth) ** 2).sum(axis=1)

        # An infinite penalty is the constant guess. The strongest come first, so that they win ties.
        mean_eigenvalue = self._eigenvalues.sum() / max(len(self._eigenvalues), 1)
        penalties = [np.inf, *(mean_eigenvalue * PENALTIES[::-1])]
        best_penalty = min(penalties, key=lambda penalty: row_errors(split.tune, penalty).sum())

        _, test_episodes = np.unique(split.episodes[split.test], return_inverse=True)
        return ProbeErrors(
            probe=np.bincount(test_episodes, row_errors(split.test, best_penalty)),
            constant=np.bincount(test_episodes, row_errors(split.test, np.inf)),
            tuning=row_errors(split.tune, best_penalty).sum(),
        )


def _principal_axes(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (rank,) eigenvalues and (columns, rank) eigenvectors of `centred.T @ centred`, without the zeros."""
    row_count, column_count = centred.shape
    is_wide = column_count > row_count  # then the product the other way round is smaller, and has the same eigenvalues
    eigenvalues, eigenvectors = np.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)

    is_kept = eigenvalues > _RANK_TOLERANCE * eigenvalues.max(initial=0)
    eigenvalues = eigenvalues[is_kept]
    eigenvectors = eigenvectors[:, is_kept]
    if is_wide:
        return eigenvalues, centred.T @ eigenvectors / np.sqrt(eigenvalues)
    return eigenvalues, eigenvectors


def share_of_error_removed(errors: ProbeErrors, beyond: ProbeErrors | None = None) -> Score:
    """Return the share of a constant guess's error that a probe removes, or removes `beyond` another probe.

    Steps of one episode are alike, so the interval is over episodes, by the delta method for a ratio.
    """
    errors_before = beyond.probe if beyond else errors.constant
    removed = errors_before - errors.probe
    share = float(removed.sum() / errors.constant.sum())
    if len(removed) < _MIN_TEST_EPISODES:
        return Score(score=share, interval=None)

    share_by_episode = share + (removed - share * errors.constant) / errors.constant.mean()
    return Score(score=share, interval=t_interval(share_by_episode))


def joint_features(observations: np.ndarray, labels: np.ndarray, split: EpisodeSplit) -> np.ndarray:
    """Put the columns of the observations and of the labels side by side.

    The labels are standardised, and scaled to the observations' total variance, so that neither swamps the other.
    """
    observation_variance = Moments.of(observations[split.fit]).variance.sum() or 1
    label_moments = Moments.of(labels[split.fit])
    varying_columns = max((~label_moments.is_constant).sum(), 1)
    weight = np.sqrt(observation_variance / varying_columns)
    scaled_labels = (labels - label_moments.mean) / label_moments.safe_std * weight
    return np.hstack([observations, scaled_labels], dtype=np.float32)


def rows_of_other_episodes(episodes: np.ndarray) -> np.ndarray:
    """Pick for each row a random row of another episode. Each episode's rows must lie together in `episodes`."""
    row_count = len(episodes)
    starts = np.flatnonzero(np.diff(episodes, prepend=episodes[0] - 1))
    lengths = np.diff(starts, append=row_count)
    end_by_row = np.repeat(starts + lengths, lengths)
    length_by_row = np.repeat(lengths, lengths)

    # Count on from the end of the row's episode, wrapping around, and stop short of its start.
    offsets = generator_for("other episodes").integers(row_count - length_by_row)
    return (end_by_row + offsets) % row_count
