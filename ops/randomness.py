"""Random streams are named by their purpose, so that no two uses share one by accident."""

import hashlib
from collections.abc import Sequence

import numpy as np


def key_for(purpose: str, *numbers: int) -> np.ndarray:
    """Return the raw JAX key, (2,) uint32, for a purpose and numbers such as a seed and a world.

    The purpose is hashed into the key, so rewording one changes every result that was drawn from it.
    """
    words = [purpose, *(str(int(number)) for number in numbers)]
    digest = hashlib.sha256(" ".join(words).encode()).digest()
    return np.frombuffer(digest[:8], "<u4").copy()


def generator_for(purpose: str, *numbers: int) -> np.random.Generator:
    """Return a new NumPy generator whose stream depends only on a purpose and numbers such as a seed."""
    return np.random.default_rng(key_for(purpose, *numbers))


def sample_actions(logits: np.ndarray, generators: list[np.random.Generator]) -> np.ndarray:
    """Sample (N,) actions from (N, actions) logits by the Gumbel-max trick, each row with its own generator."""
    noise = np.stack([generator.gumbel(size=logits.shape[1]) for generator in generators])
    return (logits + noise).argmax(axis=1).astype(np.int32)


def evenly_spaced(total: int, count: int) -> np.ndarray:
    """Return up to `count` distinct indices, spread evenly from 0 to `total - 1`."""
    return np.unique(np.linspace(0, total - 1, count, dtype=int))


def draw_rows_across_shards(lengths: Sequence[int], count: int, generator: np.random.Generator) -> list[np.ndarray]:
    """Draw up to `count` distinct rows from shards of these lengths.

    The result has an array for each shard, of the rows drawn from it, in order and counted from its start.
    """
    ends = np.cumsum(lengths)
    starts = ends - lengths
    total = ends[-1]

    rows = np.sort(generator.choice(total, min(count, total), replace=False))
    rows_by_shard = np.split(rows, np.searchsorted(rows, ends[:-1]))
    return [shard_rows - start for shard_rows, start in zip(rows_by_shard, starts, strict=True)]
