"""Evaluations as one tidy table: a row for each, or for each player's seeds together."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl

from ops.evaluation.results import Results
from ops.evaluation.settings import REFERENCES, UNCHANGED
from ops.report.conditions import estimate
from ops.settings import shown

WHO = ("experiment", "player", "condition")
MOST_SETTINGS = 4  # in a brief table, before the experiments' names take their place
_FIRST = (*WHO, "training_seed", "seeds", "mean", "low", "high", "change", "change_low", "change_high")
_LAST = ("dataset", "asset", "fingerprint", "digest", "checkpoint")


class Evaluated(NamedTuple):
    about: dict[str, Any]  # the columns that its other seeds share, but for the settings
    seed: int
    settings: dict[str, Any]  # flat, with its ancestors'
    own: dict[str, Any]  # its measures and fingerprints
    results: Results | None  # a skill's attempts have no returns


def tidy_table(evaluations: Sequence[Evaluated], *, over_seeds: bool) -> pl.DataFrame:
    """`change` is from the same policies with nothing changed, paired by seed and by world."""
    groups: dict[Any, dict[int, Evaluated]] = defaultdict(dict)
    seen: Counter[Any] = Counter()
    for one in evaluations:
        alike = shown([one.about["player"], one.about["dataset"], sorted(_without_condition(one.settings).items())])
        changes = shown([one.about["condition"], sorted(one.settings.items())]) * (one.about["condition"] != UNCHANGED)
        apart = None if over_seeds and one.results else (one.seed, one.own["checkpoint"])
        # Two checkpoints that no setting tells apart, such as imported ones, are no two seeds.
        seen[twins := (alike, apart, changes, one.seed)] += 1
        groups[(alike, apart, seen[twins]), changes][one.seed] = one
    rows = [
        _row(group, groups.get((policies, "")) if changes else None, over_seeds)
        for (policies, changes), group in groups.items()
    ]
    names = dict.fromkeys([*_FIRST, *(name for row in rows for name in row if name not in _LAST), *_LAST])
    columns = [_column(name, [row.get(name) for row in rows]) for name in sorted(names, key=_place)]
    return pl.DataFrame([column for column in columns if column.dtype != pl.Null or column.name in WHO])


def in_brief(table: pl.DataFrame) -> pl.DataFrame:
    """What a reader needs: who played, the returns, and the settings or experiments that tell a player's rows apart."""

    def varying(*within: str) -> list[str]:
        counts = table.group_by(within).agg(pl.col(list(filter(_is_setting, table.columns))).drop_nulls().n_unique())
        return [name for name in counts.columns if name not in within and (counts[name] > 1).any()]

    who: Sequence[str] = WHO[1:]
    if len(varying(*who)) > MOST_SETTINGS:
        who = WHO
    shown_who = [name for name in who if name == "player" or table[name].n_unique() > 1]
    return table.select(
        *shown_who, *varying(*who), *(name for name in (*_FIRST[len(WHO) :], "fingerprint") if name in table)
    )


def _row(group: Mapping[int, Evaluated], unchanged: Mapping[int, Evaluated] | None, over_seeds: bool) -> dict[str, Any]:
    first = next(iter(group.values()))
    row: dict[str, Any] = {}
    ours, before = (
        {seed: one.results for seed, one in (own or {}).items() if one.results} for own in (group, unchanged)
    )
    is_one = not over_seeds or first.about["player"] in REFERENCES
    if ours:
        row |= _spread(estimate(ours, is_one_policy=is_one), "mean", "")
    if ours and ours.keys() <= before.keys():
        row |= _spread(estimate(ours, before, is_one_policy=is_one), "change", "change_")
    if over_seeds and ours:
        return first.about | {"seeds": len(group)} | Results.pool(list(ours.values())).measures() | row | first.settings
    return first.about | {"training_seed": first.seed} | first.own | row | first.settings


def _spread(found: Mapping[str, Any], name: str, prefix: str) -> dict[str, Any]:
    low, high = found["interval"] or (None, None)
    return {name: found["mean"], f"{prefix}low": low, f"{prefix}high": high}


def _without_condition(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith("condition.")}


def _is_setting(name: str) -> bool:
    return "." in name or name == "seed"


def _place(name: str) -> tuple[int, str]:
    """Settings go between the measures and the fingerprints, in alphabetical order."""
    return (2, "") if name in _LAST else (1, name) if _is_setting(name) else (0, "")


def _column(name: str, values: Sequence[Any]) -> pl.Series:
    """Lists become JSON. So does a column such as `awr.beta`, which mixes numbers and words."""
    kinds = {type(value) for value in values if value is not None}
    if kinds <= {int, float} or kinds == {bool}:
        return pl.Series(name, values, strict=False)
    return pl.Series(name, [None if value is None else shown(value) for value in values], pl.String)
