"""Choosing some of many rows."""

from collections.abc import Sequence

import numpy as np


def evenly_spaced(total: int, count: int) -> np.ndarray:
    return np.unique(np.linspace(0, total - 1, count, dtype=int))


def drawn_across(lengths: Sequence[int], count: int, generator: np.random.Generator) -> list[np.ndarray]:
    """Up to `count` distinct rows from shards of these lengths, as each shard's own row numbers, in order."""
    ends = np.cumsum(lengths)
    chosen = np.sort(generator.choice(ends[-1], min(count, ends[-1]), replace=False))
    parts = np.split(chosen, np.searchsorted(chosen, ends[:-1]))
    return [rows - start for rows, start in zip(parts, ends - lengths, strict=True)]
