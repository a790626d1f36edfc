"""Evaluations as one tidy table: a row for each, or for each player's seeds together."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from ops.evaluation.comparison import Estimate, Returns, difference_of, mean_of
from ops.evaluation.results import Results
from ops.evaluation.settings import REFERENCES, UNCHANGED
from ops.settings import shown

WHO = ("experiment", "player", "condition")
NO_EXPERIMENT = "(none)"  # for an evaluation that no experiment's last plan has
MOST_SETTINGS = 4  # in a brief table, before the experiments' names take their place
_FIRST = (*WHO, "training_seed", "seeds", "mean", "low", "high", "change", "change_low", "change_high")
_LAST = ("dataset", "asset", "fingerprint", "digest", "checkpoint")


@dataclass(frozen=True, eq=False)
class Evaluated:
    """One evaluation, with all that its row shows."""

    experiments: Sequence[str]  # those whose last plan has it
    player: str
    condition: str
    seed: int
    dataset: str | None  # a hash of its shards
    asset: str
    checkpoint: str | None
    settings: dict[str, Any]  # flat, with its ancestors'
    measures: dict[str, Any]  # with its fingerprint and digest
    results: Results | None  # a skill's attempts have no returns

    @cached_property
    def setup(self) -> str:
        """Give what it shares with its other seeds, under any condition."""
        settings = {key: value for key, value in self.settings.items() if not key.startswith("condition.")}
        return shown([self.player, self.dataset, sorted(settings.items())])

    @property
    def policy(self) -> Hashable:
        """Give what it shares with the same policy under other conditions."""
        return self.setup, self.seed, self.checkpoint


def tidy_table(evaluations: Sequence[Evaluated], *, over_seeds: bool) -> pl.DataFrame:
    """Make the table. `change` is from the same policies with nothing changed."""
    unchanged = {evaluation.policy: evaluation for evaluation in evaluations if evaluation.condition == UNCHANGED}
    if over_seeds:
        groups = _seeds_together(evaluations)
    else:
        groups = {(evaluation,): list(evaluation.experiments) for evaluation in evaluations}
    rows = [_row(group, experiments, unchanged, over_seeds) for group, experiments in groups.items()]
    names = dict.fromkeys([*_FIRST, *(name for row in rows for name in row if name not in _LAST), *_LAST])
    columns = [_column(name, [row.get(name) for row in rows]) for name in sorted(names, key=_place)]
    return pl.DataFrame([column for column in columns if column.dtype != pl.Null or column.name in WHO])


def _seeds_together(evaluations: Sequence[Evaluated]) -> dict[tuple[Evaluated, ...], list[str]]:
    """Group evaluations as each experiment's report does, and name the experiments that have each group."""
    members: dict[tuple[str | None, Hashable], list[Evaluated]] = defaultdict(list)
    repeats: Counter[Hashable] = Counter()
    for evaluation in evaluations:
        # After a partial run, even one experiment's plan holds evaluations with different settings.
        alike = (
            evaluation.player,
            evaluation.condition,
            evaluation.dataset,
            shown(sorted(evaluation.settings.items())),
        )
        for experiment in evaluation.experiments:
            members[experiment, alike].append(evaluation)
        if not evaluation.experiments:
            # Two checkpoints that no setting tells apart, such as imported ones, are no two seeds.
            repeats[alike, evaluation.seed] += 1
            members[None, (alike, repeats[alike, evaluation.seed])].append(evaluation)
    groups: dict[tuple[Evaluated, ...], list[str]] = {}
    for (name, _), group in members.items():
        experiments = groups.setdefault(tuple(group), [])
        if name is not None:
            experiments.append(name)
    return groups


def _row(
    group: Sequence[Evaluated], experiments: Sequence[str], unchanged: Mapping[Hashable, Evaluated], over_seeds: bool
) -> dict[str, Any]:
    first = group[0]
    row: dict[str, Any] = {
        "experiment": " ".join(experiments) or NO_EXPERIMENT,
        "player": first.player,
        "condition": first.condition,
        "dataset": first.dataset,
        "asset": first.asset,
    }
    by_seed = {evaluation.seed: evaluation.results for evaluation in group if evaluation.results}
    if over_seeds and by_seed:
        row |= {"seeds": len(group)} | Results.pool(list(by_seed.values())).measures()
    else:
        row |= {"training_seed": first.seed, "checkpoint": first.checkpoint} | first.measures
    if by_seed:
        is_one_policy = not over_seeds or first.player in REFERENCES
        returns = Returns.of(first.player, by_seed, is_one_policy=is_one_policy)
        row |= _cells(mean_of(returns), "mean", "")
        earlier = [unchanged.get(evaluation.policy) for evaluation in group]
        before = {evaluation.seed: evaluation.results for evaluation in earlier if evaluation and evaluation.results}
        if first.condition != UNCHANGED and before.keys() == by_seed.keys():
            change = difference_of(returns, Returns.of(first.player, before, is_one_policy=is_one_policy))
            row |= _cells(change, "change", "change_")
    return row | first.settings


def _cells(estimate: Estimate, name: str, prefix: str) -> dict[str, Any]:
    low, high = estimate.interval or (None, None)
    return {name: estimate.mean, f"{prefix}low": low, f"{prefix}high": high}


def in_brief(table: pl.DataFrame) -> pl.DataFrame:
    """Keep what a reader needs: who played, the returns, and what tells a player's rows apart."""
    settings = list(filter(_is_setting, table.columns))

    def varying(who: Sequence[str]) -> list[str]:
        counts = table.group_by(who).agg(pl.col(settings).n_unique())
        return [name for name in settings if (counts[name] > 1).any()]

    who: Sequence[str] = WHO[1:]
    are_told_apart = not table.select(*who, *varying(who), "^training_seed$").is_duplicated().any()
    if len(varying(who)) > MOST_SETTINGS or not are_told_apart:
        who = WHO
    shown_who = [name for name in who if name == "player" or table[name].n_unique() > 1]
    figures = [name for name in (*_FIRST[len(WHO) :], "fingerprint") if name in table]
    return table.select(*shown_who, *varying(who), *figures)


def _is_setting(name: str) -> bool:
    return "." in name or name == "seed"


def _place(name: str) -> tuple[int, str]:
    """Settings go between the measures and the fingerprints, in alphabetical order."""
    if name in _LAST:
        return 2, ""
    return (1, name) if _is_setting(name) else (0, "")


def _column(name: str, values: Sequence[Any]) -> pl.Series:
    """Lists become JSON. So does a column such as `awr.beta`, which mixes numbers and words."""
    kinds = {type(value) for value in values if value is not None}
    if kinds <= {int, float} or kinds == {bool}:
        return pl.Series(name, values, strict=False)
    return pl.Series(name, [None if value is None else shown(value) for value in values], pl.String)
