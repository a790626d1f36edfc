"""A sweep over a number as curves: each player's return against it, and each one's lead over the baseline."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ops.evaluation.results import returns_table
from ops.policies.arms import BASELINE
from ops.report.comparison import Entry
from ops.report.conditions import estimate_tables
from ops.settings import shown

SEEDS = ("seed", "evaluation.seed", "labeller.generation_seed", "labeller.random_weights")  # names, and no amounts


def sweep_curves(mixes: Sequence[Mapping[str, Any]], entries: Sequence[Entry]) -> dict[str, dict[str, list[Any]]]:
    """For each swept number, its `returns` and its `gains`. Variants that differ in `seed` alone make one point."""
    finished = [(mix, entry) for mix, entry in zip(mixes, entries, strict=True) if not entry.missing]
    curves = {}
    for key in (key for key in mixes[0] if key not in SEEDS):
        numbered = [(mix, entry) for mix, entry in finished if type(mix[key]) in (int, float)]
        if len({mix[key] for mix, _ in numbered}) > 1:
            curves[key] = _curves(key, numbered)
    return curves


def _curves(key: str, variants: Sequence[tuple[Mapping[str, Any], Entry]]) -> dict[str, list[Any]]:
    points = defaultdict(list)
    for mix, entry in variants:
        others = (
            f"{name.rpartition('.')[2]} " * ("." in name) + shown(mix[name])
            for name in mix
            if name not in (key, "seed")
        )
        points[", ".join(others), mix[key]].append(entry)
    curves: dict[str, list[Any]] = {"returns": [], "gains": []}
    for (group, value), entries in points.items():
        first = entries[0]
        tables = {
            name: np.array([returns_table(own.results[name].values()) for own in entries]) for name in first.results
        }
        for player, table in tables.items():
            place, is_one = {"group": group, "value": value, "player": player}, first.is_one_policy(player)
            curves["returns"].append(place | _estimate(table, np.zeros_like(table), is_one))
            if BASELINE.name in tables and player != BASELINE.name and not is_one:
                curves["gains"].append(place | _estimate(table, tables[BASELINE.name], is_one))
    return curves


def _estimate(new: np.ndarray, old: np.ndarray, is_one_policy: bool) -> dict[str, Any]:
    """Of (datasets, seeds, worlds) tables."""
    if 1 in new.shape[:2]:
        new, old = np.concatenate(new), np.concatenate(old)
    return estimate_tables(new, old, is_one_policy=is_one_policy and len(new) == 1)
