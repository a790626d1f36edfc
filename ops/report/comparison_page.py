"""What `craftline compare` finds is shown as one self-contained page, whose plots can also be drawn alone.

An *entry* is one of the things compared: an experiment, a checkpoint, or one *variant* of a *sweep*, which is an
experiment that lists several values for some keys. A *player* is an agent that an entry evaluated. An entry's *verdict*
says whether the agent that reads a model's output beat its *controls*, the agents with a stand-in or with nothing. A
*condition* is a change that trained policies meet only in evaluation, such as another game.

The page's tables have every entry. A plot of many entries draws only a few, and says so in its title.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from ops.display.names import DisplayNames
from ops.display.pages import render_page
from ops.display.plot import Plot
from ops.display.text import listed
from ops.evaluation.comparison import ONE_CLAIM
from ops.policies.arms import ARMS, CONTROLS, REAL
from ops.randomness import evenly_spaced
from ops.report import plots
from ops.report.entries import EntriesComparison, EntryDifference, EntryResult
from ops.report.sweep import PooledVerdict, SweepAnswer, SweepCurves, SweepPoint
from ops.report.table import power_sentence
from ops.report.verdict import judged_family
from ops.settings import format_value

_Row = TypeVar("_Row", EntryResult, EntryDifference)

_MOST_ROWS = 40  # in a plot of intervals. With more, it shows a choice of entries
_ROWS_IN_A_CHOICE = 28
_LEAST_ENTRIES = 2  # in a choice
_MOST_CURVES = 10  # which is how many colours they have
_MOST_PANELS = 6


class Comparison(EntriesComparison):
    """A `Comparison` is the document that `craftline compare --json` prints, but for the path of the page."""

    answers: list[SweepAnswer]  # which value of each swept key is better
    pooled: dict[str, PooledVerdict]  # over `seed`, by the name of the variants without it
    sweeps: dict[str, SweepCurves]  # by swept key
    conditions: list[str]  # those that any entry's verdict is about, and that it is therefore shown under


def comparison_page(comparison: Comparison) -> str:
    """Render the comparison as HTML."""
    controls_that_ran = {control for verdict in comparison["verdicts"] for control in verdict["controls"]}
    return render_page(
        "report/comparison.html.jinja",
        comparison=comparison,
        entry_names=list(dict.fromkeys(result["name"] for result in comparison["results"])),
        settings=comparison["settings"],
        arms=ARMS,
        controls=[control for control in CONTROLS if control in controls_that_ran],
        results=_sorted_by_player(comparison["results"]),
        differences=_sorted_by_player(comparison["differences"]),
        figures=comparison_plots(comparison),
        power_sentence=power_sentence,
        shown=format_value,
    )


def comparison_plots(comparison: Comparison) -> dict[str, Plot]:
    """Draw the comparison's plots, by name: returns, differences, curves along training, and curves of a sweep.

    Each plot's table of numbers is whole, even where its figure leaves something out.
    """
    figures = {"returns": _interval_plot(comparison, comparison["results"], "mean return")}

    differences = [difference for difference in comparison["differences"] if difference["mean"] is not None]
    if differences:
        axis = f"difference in mean return from {comparison['reference']}"
        figures["differences"] = _interval_plot(
            comparison, differences, axis, mark_zero=True, confidence=comparison["confidence"]
        )

    for key, sweep in comparison["sweeps"].items():
        figures[f"return-by-{key}"] = _sweep_plot(sweep["returns"], key, "mean return", mark_zero=False)
        if sweep["gains"]:
            figures[f"gain-by-{key}"] = _sweep_plot(sweep["gains"], key, "return over the baseline's", mark_zero=True)

    if comparison["conditions"]:
        title = _title_of_conditions(comparison, are_mixed=bool(_conditions_by_entry(comparison)))
        figures = {name: _with_heading(figure, title) for name, figure in figures.items()}
    return figures | _curve_plots(comparison)


def _conditions_by_entry(comparison: Comparison) -> dict[str, str | None]:
    """Return the condition that each entry is judged under, or nothing if that is the same for all."""
    return comparison["settings"].get("evaluation.verdict_under", {})


def _interval_plot(
    comparison: Comparison,
    rows: Sequence[_Row],
    axis: str,
    *,
    mark_zero: bool = False,
    confidence: float = ONE_CLAIM.confidence,
) -> Plot:
    """Draw rows player by player. If they are too many to read, draw those of a few entries."""

    def plot_of(drawn_rows: Sequence[_Row]) -> Plot:
        rows_by_label = {_label_of(row, comparison): row for row in _sorted_by_player(drawn_rows)}
        return plots.interval_plot(rows_by_label, axis, mark_zero=mark_zero, confidence=confidence)

    rows_by_entry: dict[str, list[_Row]] = defaultdict(list)
    for row in rows:
        rows_by_entry[row["name"]].append(row)
    most_rows_of_an_entry = max(map(len, rows_by_entry.values()))
    entry_count = max(_ROWS_IN_A_CHOICE // most_rows_of_an_entry, _LEAST_ENTRIES)
    if len(rows) <= _MOST_ROWS or len(rows_by_entry) <= entry_count:
        return plot_of(rows)

    choice = _choose_entries(comparison, list(rows_by_entry), entry_count)
    chosen_rows = [row for name in choice.entries for row in rows_by_entry[name]]
    return replace(plot_of(chosen_rows), numbers=plot_of(rows).numbers, title=choice.title)


def _label_of(row: EntryResult | EntryDifference, comparison: Comparison) -> str:
    """Name a row. Entries that are judged under different conditions name theirs too."""
    label = f"{row['name']}: {row['player']}"
    condition = _conditions_by_entry(comparison).get(row["name"])
    if condition:
        label += f" under {condition}"
    against = row.get("against")
    if against not in (None, row["player"]):
        label += f" against {against}"
    return label


class _Choice(NamedTuple):
    """A `_Choice` lists the entries that a plot draws, with a title that says how they were chosen."""

    entries: list[str]
    title: Callable[[DisplayNames], str]


def _choose_entries(comparison: Comparison, entries: Sequence[str], count: int) -> _Choice:
    """Choose up to `count` entries: those in which the commonest player, such as `real`, earns most and least."""
    results = [result for result in comparison["results"] if result["name"] in entries]
    entry_counts = Counter(result["player"] for result in results)
    real = judged_family(entry_counts) + REAL.name
    player = max(entry_counts, key=lambda player: (entry_counts[player], player == real))

    mean_by_entry = {result["name"]: result["mean"] for result in results if result["player"] == player}
    best_first = sorted(mean_by_entry, key=lambda name: -mean_by_entry[name])
    best = best_first[: math.ceil(count / 2)]
    others = best_first[len(best) :]
    worst = others[-(count // 2) :]

    def title(names: DisplayNames) -> str:
        return (
            f"Of {len(entries)} entries, the {len(best)} in which {names.of(player)} earns most and the {len(worst)} "
            "in which it earns least. The rest are not drawn."
        )

    return _Choice([*best, *worst], title)


def _sweep_plot(points: Sequence[SweepPoint], key: str, axis: str, *, mark_zero: bool) -> Plot:
    """Draw a panel for each combination of the other keys' values, or for a few if they are too many to read."""
    whole_plot = plots.sweep_plot(points, key, axis, mark_zero=mark_zero)
    groups = list(dict.fromkeys(point["group"] for point in points))
    if len(groups) <= _MOST_PANELS:
        return whole_plot

    chosen_groups = {groups[position] for position in evenly_spaced(len(groups), _MOST_PANELS)}
    chosen_points = [point for point in points if point["group"] in chosen_groups]
    plot = plots.sweep_plot(chosen_points, key, axis, mark_zero=mark_zero)
    title = (
        f"Of {len(groups)} combinations of the other swept keys, {len(chosen_groups)} that are evenly spaced from the "
        "first to the last. The rest are not drawn."
    )
    return replace(plot, numbers=whole_plot.numbers, title=lambda names: title)


def _with_heading(plot: Plot, heading: Callable[[DisplayNames], str]) -> Plot:
    """Put a heading before whatever title a plot has."""

    def title(names: DisplayNames) -> str:
        if plot.title(names):
            return f"{heading(names)}. {plot.title(names)}"
        return heading(names)

    return plot.titled(title)


def _title_of_conditions(comparison: Comparison, *, are_mixed: bool) -> Callable[[DisplayNames], str]:
    conditions = comparison["conditions"]
    if are_mixed:
        return lambda names: (
            f"Each experiment under its verdict's condition, if any: {listed(map(names.of, conditions))}"
        )
    return lambda names: f"Experiments under the condition {names.of(conditions[0])}"


def _curve_plots(comparison: Comparison) -> dict[str, Plot]:
    """Draw each player's returns along training, which no condition touches."""
    entries_by_player: dict[str, list[str]] = defaultdict(list)
    for player_and_entry in comparison["curves"]:
        player, _, entry = player_and_entry.partition(" ")
        entries_by_player[player].append(entry)

    figures = {}
    for player, entries in entries_by_player.items():
        plot = _curves_of(comparison, player, entries)
        if len(entries) > _MOST_CURVES:
            choice = _choose_entries(comparison, entries, _MOST_CURVES)
            plot = replace(_curves_of(comparison, player, choice.entries), numbers=plot.numbers, title=choice.title)
        if comparison["conditions"]:
            plot = _with_heading(plot, plots.condition_title(None))
        figures[f"curves-{player}"] = plot
    return figures


def _curves_of(comparison: Comparison, player: str, entries: Sequence[str]) -> Plot:
    names = [f"{player} {entry}" for entry in entries]
    return plots.curves_plot({name: comparison["curves"][name] for name in names})


def _sorted_by_player(rows: Iterable[_Row]) -> list[_Row]:
    return sorted(rows, key=lambda row: row["player"])
