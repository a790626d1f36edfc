"""The comparison as one self-contained page."""

from typing import Any

from ops.display.pages import render_page
from ops.policies.arms import ARMS, CONTROLS
from ops.report import plots
from ops.settings import shown


def comparison_page(comparison: dict[str, Any]) -> str:
    results = sorted(comparison["results"], key=lambda row: row["player"])
    differences = sorted(comparison["differences"], key=lambda row: row["player"])
    figures = {"returns": plots.interval_plot({_label(row): row for row in results}, "mean return")}
    if paired := {_label(row): row for row in differences if row["mean"] is not None}:
        figures["differences"] = plots.interval_plot(paired, "difference in mean return", mark_zero=True)
    curves = [
        plots.curves_plot({name: curve for name, curve in comparison["curves"].items() if name.split()[0] == player})
        for player in dict.fromkeys(name.split()[0] for name in comparison["curves"])
    ]
    return render_page(
        "report/comparison.html.jinja",
        names=list(dict.fromkeys(row["name"] for row in comparison["results"])),
        settings=comparison["settings"],
        comparison=comparison,
        arms=ARMS,
        controls=[name for name in CONTROLS if any(name in row["controls"] for row in comparison["verdicts"])],
        results=results,
        differences=differences,
        figures=figures,
        curves=curves,
        shown=shown,
    )


def _label(row: dict[str, Any]) -> str:
    against = f" against {row['against']}" if row.get("against", row["player"]) != row["player"] else ""
    return f"{row['name']}: {row['player']}{against}".replace("$", r"\$")  # matplotlib reads $ as maths
