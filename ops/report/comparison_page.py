"""What `craftline compare` finds is shown as one self-contained page, whose plots can also be drawn alone.

An *entry* is one of the things compared: an experiment, a checkpoint, or one *variant* of a *sweep*, which is an
experiment that lists several values for some keys. A *player* is an agent that an entry evaluated. An entry's *verdict*
says whether the agent that reads a model's output beat its *controls*, the agents with a stand-in or with nothing. A
*condition* is a change that trained policies meet only in evaluation, such as another game.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from ops.display.names import DisplayNames
from ops.display.pages import render_page
from ops.display.plot import Plot
from ops.display.text import listed
from ops.policies.arms import ARMS, CONTROLS
from ops.report import plots
from ops.report.entries import EntriesComparison, EntryDifference, EntryResult
from ops.report.summary import CurvePoint
from ops.report.sweep import PooledVerdict, SweepAnswer, SweepCurves
from ops.report.table import power_sentence
from ops.settings import format_value

_Row = TypeVar("_Row", EntryResult, EntryDifference)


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
    """Draw the comparison's plots, by name: returns, differences, curves along training, and curves of a sweep."""
    # Entries that are judged under different conditions name theirs beside their rows.
    conditions_by_entry = comparison["settings"].get("evaluation.verdict_under", {})

    def label(name: str, player: str, against: str | None = None) -> str:
        text = f"{name}: {player}"
        if conditions_by_entry.get(name):
            text += f" under {conditions_by_entry[name]}"
        if against not in (None, player):
            text += f" against {against}"
        return text

    results = {label(result["name"], result["player"]): result for result in _sorted_by_player(comparison["results"])}
    figures = {"returns": plots.interval_plot(results, "mean return")}

    differences = {
        label(difference["name"], difference["player"], difference["against"]): difference
        for difference in _sorted_by_player(comparison["differences"])
        if difference["mean"] is not None
    }
    if differences:
        axis = f"difference in mean return from {comparison['reference']}"
        figures["differences"] = plots.interval_plot(
            differences, axis, mark_zero=True, confidence=comparison["confidence"]
        )

    for key, sweep in comparison["sweeps"].items():
        figures[f"return-by-{key}"] = plots.sweep_plot(sweep["returns"], key, "mean return")
        if sweep["gains"]:
            axis = "return over the baseline's"
            figures[f"gain-by-{key}"] = plots.sweep_plot(sweep["gains"], key, axis, mark_zero=True)

    if comparison["conditions"]:
        title = _title_of_conditions(comparison, are_mixed=bool(conditions_by_entry))
        figures = {name: figure.titled(title) for name, figure in figures.items()}
    return figures | _curve_plots(comparison)


def _title_of_conditions(comparison: Comparison, *, are_mixed: bool) -> Callable[[DisplayNames], str]:
    conditions = comparison["conditions"]
    if are_mixed:
        return lambda names: (
            f"Each experiment under its verdict's condition, if any: {listed(map(names.of, conditions))}"
        )
    return lambda names: f"Experiments under the condition {names.of(conditions[0])}"


def _curve_plots(comparison: Comparison) -> dict[str, Plot]:
    """Draw each player's returns along training, which no condition touches."""
    curves_by_player: dict[str, dict[str, list[CurvePoint]]] = defaultdict(dict)
    for player_and_entry, curve in comparison["curves"].items():
        player = player_and_entry.split()[0]
        curves_by_player[player][player_and_entry] = curve

    figures = {f"curves-{player}": plots.curves_plot(curves) for player, curves in curves_by_player.items()}
    if comparison["conditions"]:
        return {name: figure.titled(plots.condition_title(None)) for name, figure in figures.items()}
    return figures


def _sorted_by_player(rows: Iterable[_Row]) -> list[_Row]:
    return sorted(rows, key=lambda row: row["player"])
