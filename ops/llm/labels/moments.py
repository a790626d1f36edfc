"""`Moments` are a mean and a variance in float64, which can be merged with Chan, Golub and LeVeque's update."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_CONSTANT_BELOW = 1e-6  # a spread this small beside the mean is float32 rounding, not signal


@dataclass(frozen=True)
class Moments:
    """`Moments` summarise each column of some rows, so that the rows need never be in memory all at once."""

    count: int
    mean: np.ndarray  # (width,)
    squared_deviations: np.ndarray  # (width,): the sum of squared distances from the mean

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        """Compute the moments of (N, width) rows."""
        rows = rows.astype(np.float64)
        mean = rows.mean(axis=0)
        return cls(len(rows), mean, ((rows - mean) ** 2).sum(axis=0))

    def merge(self, other: Self) -> Self:
        """Return the moments of these rows and `other`'s together."""
        count = self.count + other.count
        shift = other.mean - self.mean
        mean = self.mean + shift * (other.count / count)
        between_groups = shift**2 * (self.count * other.count / count)
        return type(self)(count, mean, self.squared_deviations + other.squared_deviations + between_groups)

    @property
    def variance(self) -> np.ndarray:
        """Each column's variance is that of the rows themselves, divided by N and not by N - 1."""
        return self.squared_deviations / self.count

    @property
    def is_constant(self) -> np.ndarray:
        """A column is constant if its spread is no more than rounding would give it."""
        return np.sqrt(self.variance) <= _CONSTANT_BELOW * np.abs(self.mean) + np.finfo(np.float32).tiny

    @property
    def safe_std(self) -> np.ndarray:
        """The safe standard deviation is 1 for a constant column, so that dividing by it can't blow up."""
        return np.where(self.is_constant, 1.0, np.sqrt(self.variance))
