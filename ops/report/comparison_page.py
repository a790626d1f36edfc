"""The comparison as one self-contained page."""

from typing import Any

from ops.display.pages import render_page
from ops.display.plot import Plot
from ops.policies.arms import ARMS, CONTROLS
from ops.report import plots
from ops.report.plots import sweep_plot
from ops.report.table import power_sentence
from ops.settings import shown


def comparison_plots(comparison: dict[str, Any]) -> dict[str, Plot]:
    figures = {
        "returns": plots.interval_plot({_label(row): row for row in _sorted(comparison["results"])}, "mean return")
    }
    if paired := {_label(row): row for row in _sorted(comparison["differences"]) if row["mean"] is not None}:
        figures["differences"] = plots.interval_plot(paired, "difference in mean return", mark_zero=True)
    for player in dict.fromkeys(name.split()[0] for name in comparison["curves"]):
        own = {name: curve for name, curve in comparison["curves"].items() if name.split()[0] == player}
        figures[f"curves-{player}"] = plots.curves_plot(own)
    for key, swept in comparison.get("sweeps", {}).items():
        figures[f"return-by-{key}"] = sweep_plot(swept["returns"], key, "mean return")
        if swept["gains"]:
            figures[f"gain-by-{key}"] = sweep_plot(swept["gains"], key, "return over the baseline's", mark_zero=True)
    return figures


def comparison_page(comparison: dict[str, Any]) -> str:
    return render_page(
        "report/comparison.html.jinja",
        names=list(dict.fromkeys(row["name"] for row in comparison["results"])),
        settings=comparison["settings"],
        comparison=comparison,
        arms=ARMS,
        controls=[name for name in CONTROLS if any(name in row["controls"] for row in comparison["verdicts"])],
        results=_sorted(comparison["results"]),
        differences=_sorted(comparison["differences"]),
        figures=comparison_plots(comparison),
        power_sentence=power_sentence,
        shown=shown,
    )


def _sorted(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: row["player"])


def _label(row: dict[str, Any]) -> str:
    against = f" against {row['against']}" if row.get("against", row["player"]) != row["player"] else ""
    return f"{row['name']}: {row['player']}{against}".replace("$", r"\$")  # matplotlib reads $ as maths
