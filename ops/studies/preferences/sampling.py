"""Choosing which pairs of segments to ask about."""

from collections.abc import Sequence

import numpy as np
from scipy.special import entr, expit

from ops.studies.preferences.episodes import Episode, Pair, Segment


def draw_pairs(episodes: Sequence[Episode], steps: int, count: int, generator: np.random.Generator) -> list[Pair]:
    """Each is from two different episodes, and each segment lies within one. Empty if two aren't long enough."""
    long_enough = [episode for episode in episodes if len(episode.actions) >= steps]
    if len(long_enough) < 2:
        return []

    def segment_of(number: int) -> Segment:
        start = int(generator.integers(len(long_enough[number].actions) - steps + 1))
        return Segment(long_enough[number], start, start + steps)

    chosen = (generator.choice(len(long_enough), 2, replace=False) for _ in range(count))
    return [(segment_of(first), segment_of(second)) for first, second in chosen]


def informativeness(sampler: str, advantages: np.ndarray) -> np.ndarray:
    """From each member's advantage of each pair's second segment, as (members, pairs)."""
    chances = expit(advantages.astype(float))
    if sampler == "disagreement":
        return chances.std(axis=0)
    return entr(chances.mean(axis=0)) + entr(1 - chances.mean(axis=0))
