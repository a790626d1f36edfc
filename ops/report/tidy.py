"""`craftline results` shows evaluations as one tidy table: a row for each, or for each player's seeds together.

Its columns say who played, then give the measures, then the settings, and last the hashes that identify the row.

A *player* is whatever chose the actions, such as a trained agent or random play. A *condition* is a change that trained
policies meet only in evaluation, such as another game. An experiment's *plan* lists the stored results that it needs. A
result's *fingerprint* is a hash of all that shaped it, and its *digest* is a hash of its content.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import polars as pl

from ops.display.names import DisplayNames
from ops.display.text import typeset_estimate
from ops.evaluation.comparison import Returns, difference_of, mean_of
from ops.evaluation.results import Results
from ops.evaluation.settings import REFERENCES, UNCHANGED
from ops.policies.arms import CONTROLS, ONLINE, REAL, arm_of
from ops.report.verdict import judged_family
from ops.settings import format_value

_WHO_COLUMNS = ("experiment", "player", "condition")
_LEAD_COLUMNS = ("lead", "lead_low", "lead_high")
_RETURN_COLUMNS = (
    *("training_seed", "seeds", "mean", "low", "high", "change", "change_low", "change_high"),
    *(*_LEAD_COLUMNS, "verdict"),
)
_IDENTITY_COLUMNS = ("dataset", "asset", "fingerprint", "digest", "checkpoint")

_NO_EXPERIMENT = "(none)"  # for an evaluation that no experiment's last plan has
_MOST_BRIEF_SETTINGS = 4  # in a brief table, before the experiments' names take their place

_Cells = dict[str, Any]  # by column; which there are depends on the study and on its settings


@dataclass(frozen=True, eq=False)
class EvaluationRecord:
    """An `EvaluationRecord` is one stored evaluation, with all that its row shows."""

    experiments: Sequence[str]  # those whose last plan has it
    player: str
    condition: str
    training_seed: int
    dataset: str | None  # a hash of its shards
    asset: str
    fingerprint: str
    digest: str
    checkpoint: str | None  # the fingerprint of the policy that played
    settings: dict[str, Any]  # flat, with its ancestors'
    measures: Mapping[str, Any]  # those of `results`, or else its manifest's summary
    results: Results | None  # a skill's attempts have no returns

    @cached_property
    def policy_key(self) -> Hashable:
        """Evaluations of the same policy share this key, whatever their conditions."""
        settings = {key: value for key, value in self.settings.items() if not key.startswith("condition.")}
        return self.player, self.dataset, format_value(sorted(settings.items())), self.training_seed, self.checkpoint

    @cached_property
    def setup_key(self) -> Hashable:
        """Evaluations that differ in the training seed alone share this key."""
        return self.player, self.condition, self.dataset, format_value(sorted(self.settings.items()))


class StoredReport(NamedTuple):
    """A `StoredReport` is what a table takes from the report of one experiment of the main study."""

    summary: Mapping[str, Any]
    inputs: Collection[str]  # their fingerprints


class _Group(NamedTuple):
    """A `_Group` holds the evaluations that make one row, and names the experiments that have them."""

    evaluations: Sequence[EvaluationRecord]
    experiments: Sequence[str]


def tidy_table(
    evaluations: Sequence[EvaluationRecord], reports: Mapping[str, StoredReport], *, over_seeds: bool
) -> pl.DataFrame:
    """Make a row for each evaluation, or with `over_seeds` for each player's training seeds together.

    Under a condition, `change` is the difference from the same policies with nothing changed. Merged rows also have
    the leads and verdicts in `reports`, which are by experiment.
    """
    if over_seeds:
        groups = _group_seeds_together(evaluations)
    else:
        groups = [_Group([evaluation], evaluation.experiments) for evaluation in evaluations]
    unchanged = {evaluation.policy_key: evaluation for evaluation in evaluations if evaluation.condition == UNCHANGED}
    rows = [_row(group, unchanged, over_seeds=over_seeds) for group in groups]
    if over_seeds:
        for row, group in zip(rows, groups, strict=True):
            row.update(_shared_findings(group, reports))

    columns = []
    for name in _column_names(rows):
        column = _column(name, [row.get(name) for row in rows])
        if column.dtype != pl.Null or name in _WHO_COLUMNS:  # other columns that no row fills are left out
            columns.append(column)
    return pl.DataFrame(columns)


def _group_seeds_together(evaluations: Sequence[EvaluationRecord]) -> list[_Group]:
    """Group evaluations as each experiment's report does. A group that several experiments have is listed once."""
    # After a partial run, even one experiment's plan holds evaluations with different settings. So those count too.
    by_experiment_and_setup: dict[tuple[str | None, Hashable], list[EvaluationRecord]] = defaultdict(list)
    times_seen: Counter[Hashable] = Counter()
    for evaluation in evaluations:
        setup = evaluation.setup_key
        for experiment in evaluation.experiments:
            by_experiment_and_setup[experiment, setup].append(evaluation)
        if not evaluation.experiments:
            # Two checkpoints that no setting tells apart, such as imported ones, are no two seeds.
            times_seen[setup, evaluation.training_seed] += 1
            repeat = times_seen[setup, evaluation.training_seed]
            by_experiment_and_setup[None, (setup, repeat)].append(evaluation)

    experiments_by_members: dict[tuple[EvaluationRecord, ...], list[str]] = {}
    for (name, _), members in by_experiment_and_setup.items():
        experiments = experiments_by_members.setdefault(tuple(members), [])
        if name is not None:
            experiments.append(name)
    return [_Group(members, experiments) for members, experiments in experiments_by_members.items()]


def _row(group: _Group, unchanged: Mapping[Hashable, EvaluationRecord], *, over_seeds: bool) -> _Cells:
    first = group.evaluations[0]
    row: _Cells = {
        "experiment": " ".join(group.experiments) or _NO_EXPERIMENT,
        "player": first.player,
        "condition": first.condition,
        "dataset": first.dataset,
        "asset": first.asset,
    }

    by_seed = _results_by_seed(group.evaluations)
    if over_seeds and by_seed:
        row["seeds"] = len(group.evaluations)
        row.update(Results.pool(list(by_seed.values())).measures())
    else:
        row["training_seed"] = first.training_seed
        row["checkpoint"] = first.checkpoint
        row.update(first.measures)
        row["fingerprint"] = first.fingerprint
        row["digest"] = first.digest

    if by_seed:
        is_one_policy = not over_seeds or first.player in REFERENCES
        row.update(_estimate_cells(group.evaluations, unchanged, is_one_policy=is_one_policy))
    row.update(first.settings)
    return row


def _shared_findings(group: _Group, reports: Mapping[str, StoredReport]) -> _Cells:
    """Return a row's lead or verdict, if it is the same in the reports of all the experiments that share the row."""
    findings = [_findings(group.evaluations, reports[name]) for name in group.experiments if name in reports]
    if not findings or any(finding != findings[0] for finding in findings):
        return {}
    return findings[0]


def _findings(evaluations: Sequence[EvaluationRecord], report: StoredReport) -> _Cells:
    """Return the verdict for the row of `real`, or for a control's row the return of `real` minus its own."""
    summary = report.summary
    player = evaluations[0].player
    is_judged = evaluations[0].condition == (summary.get("verdict_under") or UNCHANGED)
    if not is_judged or any(evaluation.fingerprint not in report.inputs for evaluation in evaluations):
        return {}

    family = judged_family([player])
    if player == family + REAL.name:
        verdict = (summary if family == ONLINE else summary.get("offline", summary))["verdict"]
        return {"verdict": f"{verdict} in steering" if "steering" in summary else verdict}

    lead = summary.get("on_returns", summary)["differences"].get(f"{family}{REAL.name} - {player}")
    if lead is None or arm_of(player) not in CONTROLS:
        return {}
    low, high = lead["interval"] or (None, None)
    return {"lead": lead["mean"], "lead_low": low, "lead_high": high}


def _results_by_seed(evaluations: Sequence[EvaluationRecord]) -> dict[int, Results]:
    return {evaluation.training_seed: evaluation.results for evaluation in evaluations if evaluation.results}


def _estimate_cells(
    evaluations: Sequence[EvaluationRecord], unchanged: Mapping[Hashable, EvaluationRecord], *, is_one_policy: bool
) -> _Cells:
    """Return the mean return with its interval, and its change if every policy was also evaluated unchanged."""
    first = evaluations[0]
    by_seed = _results_by_seed(evaluations)
    returns = Returns.of(first.player, by_seed, is_one_policy=is_one_policy)
    mean = mean_of(returns)
    cells: _Cells = {"mean": mean.mean}
    cells["low"], cells["high"] = mean.interval or (None, None)

    policy_keys = [evaluation.policy_key for evaluation in evaluations]
    unchanged_by_seed = _results_by_seed([unchanged[key] for key in policy_keys if key in unchanged])
    if first.condition != UNCHANGED and unchanged_by_seed.keys() == by_seed.keys():
        change = difference_of(returns, Returns.of(first.player, unchanged_by_seed, is_one_policy=is_one_policy))
        cells["change"] = change.mean
        cells["change_low"], cells["change_high"] = change.interval or (None, None)
    return cells


def _column_names(rows: Sequence[_Cells]) -> list[str]:
    """Put the columns in order. Measures keep the order in which rows have them, and settings are alphabetical."""
    fixed = (*_WHO_COLUMNS, *_RETURN_COLUMNS, *_IDENTITY_COLUMNS)
    others = dict.fromkeys(name for row in rows for name in row if name not in fixed)
    measures = [name for name in others if not _is_setting(name)]
    settings = sorted(name for name in others if _is_setting(name))
    return [*_WHO_COLUMNS, *_RETURN_COLUMNS, *measures, *settings, *_IDENTITY_COLUMNS]


def _is_setting(column: str) -> bool:
    return "." in column or column == "seed"


def _column(name: str, values: Sequence[Any]) -> pl.Series:
    """Make a column of numbers or booleans, or else of text, as for lists or for `awr.beta`, which may be "auto"."""
    types = {type(value) for value in values if value is not None}
    if types <= {int, float} or types == {bool}:
        return pl.Series(name, values, strict=False)
    return pl.Series(name, [None if value is None else format_value(value) for value in values], pl.String)


def in_brief(table: pl.DataFrame) -> pl.DataFrame:
    """Keep the columns that a reader needs: who played, the returns, and what tells a player's rows apart."""
    who: Sequence[str] = ("player", "condition")
    settings = _varying_settings(table, within=who)
    seed = ["training_seed"] if "training_seed" in table else []
    are_told_apart = not table.select(*who, *settings, *seed).is_duplicated().any()
    if len(settings) > _MOST_BRIEF_SETTINGS or not are_told_apart:
        who = _WHO_COLUMNS
        settings = _varying_settings(table, within=who)

    shown_who = [name for name in who if name == "player" or table[name].n_unique() > 1]
    figures = [name for name in (*_RETURN_COLUMNS, "fingerprint") if name in table]
    return table.select(*shown_who, *settings, *figures)


def with_leads_in_words(table: pl.DataFrame, names: DisplayNames) -> pl.DataFrame:
    """Put each lead and its interval in one column, for people to read."""
    if "lead" not in table:
        return table
    cells = []
    for row in table.iter_rows(named=True):
        interval = None if row.get("lead_low") is None else (row["lead_low"], row["lead_high"])
        lead = None if row["lead"] is None else {"mean": row["lead"], "interval": interval}
        cells.append(typeset_estimate(lead, is_difference=True))
    in_words = table.with_columns(lead=pl.Series(cells)).drop("lead_low", "lead_high", strict=False)
    return in_words.rename({"lead": f"{names.of(REAL.name)} − control"})


def with_display_names(table: pl.DataFrame, names: DisplayNames) -> pl.DataFrame:
    """Rename the players and the conditions in a table."""
    columns = [column for column in ("player", "condition") if column in table and names.texts]
    return table.with_columns(pl.Series(column, [names.of(name) for name in table[column]]) for column in columns)


def _varying_settings(table: pl.DataFrame, within: Sequence[str]) -> list[str]:
    """Return the settings that differ between any rows that agree in the columns `within`."""
    settings = [name for name in table.columns if _is_setting(name)]
    distinct_counts = table.group_by(within).agg(pl.col(settings).n_unique())
    return [name for name in settings if (distinct_counts[name] > 1).any()]
