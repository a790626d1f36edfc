"""The share of the gap from random play to the true reward that a method closes, with Fieller's interval."""

from typing import Any

import numpy as np
from scipy.optimize import brentq

from ops.evaluation.comparison import Returns, difference_of_tables, mean_of

FURTHEST = 2.0**20  # gaps from the estimate; an end beyond that is taken to be at infinity


def gap_closed(method: np.ndarray, on_true_reward: np.ndarray, random: np.ndarray) -> dict[str, Any] | None:
    """From two (seeds, worlds) tables of returns, and random play's (worlds,). None unless the gap is measurable.

    The interval holds each share s for which `method - random` can't be told from s times the gap. That difference is
    a (seeds, worlds) table too, so it carries the luck of all three players. One seed gives no interval.
    """
    gain, gap = method - random, on_true_reward - random
    gaps = Returns.of_seeds(gap) if len(gap) > 1 else Returns.of_policy(gap[0])
    if mean_of(gaps).sign <= 0:
        return None
    share = float(gain.mean() / gap.mean())

    def room(candidate: float) -> float:
        """Positive within the interval."""
        low, high = difference_of_tables(gain, candidate * gap).interval or (0, 0)
        return min(-low, high)

    def end(step: float) -> float | None:
        while room(share + step) > 0:
            if abs(step := 2 * step) > FURTHEST:
                return None
        return float(brentq(room, share, share + step))

    ends = (end(-1), end(1)) if len(method) > 1 else (None, None)
    seed_means = (gain.mean(axis=1) / gap.mean()).tolist()
    return {"mean": share, "interval": None if None in ends else ends, "seed_means": seed_means}
