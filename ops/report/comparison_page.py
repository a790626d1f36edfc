"""What `craftline compare` finds is shown as one self-contained page, whose plots can also be drawn alone.

An *entry* is one of the things compared: an experiment, a checkpoint, or one *variant* of a *sweep*, which is an
experiment that lists several values for some keys. A *player* is an agent that an entry evaluated. An entry's *verdict*
says whether the agent that reads a model's output beat its *controls*, the agents with a stand-in or with nothing. A
*condition* is a change that trained policies meet only in evaluation, such as another game.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from ops.display.pages import render_page
from ops.display.plot import Plot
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
    results = {_label(result["name"], result["player"]): result for result in _sorted_by_player(comparison["results"])}
    figures = {"returns": plots.interval_plot(results, "mean return")}

    differences = {
        _label(difference["name"], difference["player"], difference["against"]): difference
        for difference in _sorted_by_player(comparison["differences"])
        if difference["mean"] is not None
    }
    if differences:
        figures["differences"] = plots.interval_plot(differences, "difference in mean return", mark_zero=True)

    curves_by_player: dict[str, dict[str, list[CurvePoint]]] = defaultdict(dict)
    for player_and_entry, curve in comparison["curves"].items():
        player = player_and_entry.split()[0]
        curves_by_player[player][player_and_entry] = curve
    for player, curves in curves_by_player.items():
        figures[f"curves-{player}"] = plots.curves_plot(curves)

    for key, sweep in comparison["sweeps"].items():
        figures[f"return-by-{key}"] = plots.sweep_plot(sweep["returns"], key, "mean return")
        if sweep["gains"]:
            label = "return over the baseline's"
            figures[f"gain-by-{key}"] = plots.sweep_plot(sweep["gains"], key, label, mark_zero=True)
    return figures


def _sorted_by_player(rows: Iterable[_Row]) -> list[_Row]:
    return sorted(rows, key=lambda row: row["player"])


def _label(entry_name: str, player: str, against: str | None = None) -> str:
    """Name a row of a plot. `against` is mentioned only if it is another player."""
    label = f"{entry_name}: {player}"
    if against not in (None, player):
        label += f" against {against}"
    return label.replace("$", r"\$")  # matplotlib reads $ as maths
