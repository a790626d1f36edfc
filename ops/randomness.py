"""Random streams named by their purpose, so that no two uses share one by accident, and drawing from them."""

import hashlib
from collections.abc import Sequence

import numpy as np


def key_for(purpose: str, *numbers: int) -> np.ndarray:
    """A raw JAX key: (2,) uint32."""
    digest = hashlib.sha256(" ".join([purpose, *(str(int(number)) for number in numbers)]).encode()).digest()
    return np.frombuffer(digest[:8], "<u4").copy()


def generator_for(purpose: str, *numbers: int) -> np.random.Generator:
    return np.random.default_rng(key_for(purpose, *numbers))


def sample_actions(logits: np.ndarray, generators: list[np.random.Generator]) -> np.ndarray:
    """One action for each row of (N, actions) logits, by Gumbel-max, each from its own stream."""
    noise = np.stack([generator.gumbel(size=logits.shape[1]) for generator in generators])
    return (logits + noise).argmax(axis=1).astype(np.int32)


def evenly_spaced(total: int, count: int) -> np.ndarray:
    return np.unique(np.linspace(0, total - 1, count, dtype=int))


def drawn_across(lengths: Sequence[int], count: int, generator: np.random.Generator) -> list[np.ndarray]:
    """Up to `count` distinct rows from shards of these lengths, as each shard's own row numbers, in order."""
    ends = np.cumsum(lengths)
    chosen = np.sort(generator.choice(ends[-1], min(count, ends[-1]), replace=False))
    parts = np.split(chosen, np.searchsorted(chosen, ends[:-1]))
    return [rows - start for rows, start in zip(parts, ends - lengths, strict=True)]
