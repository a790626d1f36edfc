"""A paper shows the preferences study with this table, and describes it with these paragraphs.

A *method* is a *learner*, PPO or SAC, on the game's *true* reward or on one that is learned from a *teacher*. The *gap*
is how much more the learner earns on the true reward than random play does.
"""

from ops.display.names import DisplayNames
from ops.display.table_files import TextTable
from ops.display.text import format_share, typeset_estimate
from ops.studies.preferences.results import PreferencesSummary
from ops.studies.preferences.settings import learner_of


def paper_table(summary: PreferencesSummary, names: DisplayNames) -> TextTable:
    """Make a table of each method's true return, its difference from its learner, and the gap that it closed."""
    rows = []
    for method, result in summary["arms"].items():
        difference = typeset_estimate(
            summary["differences"].get(f"{method} - {learner_of(method)}"), is_difference=True
        )
        gap_closed = format_share(result["gap_closed"]).replace("-", "−") if result["gap_closed"] else ""
        rows.append([names.of(method), typeset_estimate(result), difference, gap_closed])
    for player, true_return in summary["references"].items():
        rows.append([names.of(player), typeset_estimate(true_return), "", ""])

    notes = ["A method's control is its learner on the true reward. Brackets are 95% intervals."]
    return TextTable(["method", "true return", "method − control", "gap closed"], rows, "lrrr", notes=notes)
