"""A running mean and variance that can be merged (Chan, Golub and LeVeque's update), in float64."""

from dataclasses import dataclass
from typing import Self

import numpy as np

CONSTANT_BELOW = 1e-6
"""A spread this small beside the mean is float32 rounding, not signal."""


@dataclass(frozen=True)
class Moments:
    count: int
    mean: np.ndarray
    squares: np.ndarray  # summed squared distances from the mean

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        rows = rows.astype(np.float64)
        mean = rows.mean(axis=0)
        return cls(len(rows), mean, ((rows - mean) ** 2).sum(axis=0))

    def merge(self, other: Self) -> Self:
        count, shift = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + shift**2 * (self.count * other.count / count)
        return type(self)(count, self.mean + shift * (other.count / count), squares)

    @property
    def variance(self) -> np.ndarray:
        return self.squares / self.count

    @property
    def is_constant(self) -> np.ndarray:
        return np.sqrt(self.variance) <= CONSTANT_BELOW * np.abs(self.mean) + np.finfo(np.float32).tiny

    @property
    def safe_std(self) -> np.ndarray:
        """1 for a constant dimension, so that dividing by it can't blow up."""
        return np.where(self.is_constant, 1.0, np.sqrt(self.variance))
