"""Returns under each condition, beside those of the same policies with nothing changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ops.evaluation.results import ByPlayer, BySeed, returns_table
from ops.evaluation.settings import REFERENCES, UNCHANGED
from ops.evaluation.statistics import difference_interval, over_seeds_and_worlds


def estimate(ours: BySeed, minus: BySeed | None = None, *, is_one_policy: bool) -> dict[str, Any]:
    """A mean return, or its change, paired by seed and by world. One policy's interval is over worlds alone."""
    new = returns_table(ours.values())
    old = np.zeros_like(new) if minus is None else returns_table(minus[seed] for seed in ours)
    return estimate_tables(new, old, is_one_policy=is_one_policy)


def estimate_tables(new: np.ndarray, old: np.ndarray, *, is_one_policy: bool) -> dict[str, Any]:
    if is_one_policy:
        return {"mean": float(new.mean() - old.mean()), "interval": difference_interval(new, old)}
    return over_seeds_and_worlds(new, old)


def side_by_side(results: Mapping[str, ByPlayer]) -> dict[str, dict[str, Any]]:
    """By condition and then by player, each with its `change` from unchanged."""

    def row(condition: str, player: str) -> dict[str, Any]:
        own, before, is_one = results[condition][player], results[UNCHANGED][player], player in REFERENCES
        change = None if condition == UNCHANGED else estimate(own, before, is_one_policy=is_one)
        return estimate(own, is_one_policy=is_one) | {"change": change}

    return {condition: {player: row(condition, player) for player in own} for condition, own in results.items()}
