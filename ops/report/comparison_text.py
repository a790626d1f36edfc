"""What `craftline compare` finds is put into plain text here, for a terminal or a notebook.

An *entry* is one of the things compared: an experiment, a checkpoint, or one *variant* of a sweep. A *player* is an
agent that an entry evaluated, and a *control* is one that tests another explanation for a gain. A *pooled* verdict is
over the variants that differ only in their seed.
"""

from collections.abc import Mapping, Sequence
from textwrap import shorten
from typing import Any

from ops.display.text import format_estimate, format_interval, number, table
from ops.report.comparison_page import Comparison
from ops.report.entries import EntryDifference, EntryVerdict
from ops.report.table import pooled_table
from ops.settings import format_value

_WIDEST_VALUE = 120  # characters, as of a game's rules


def comparison_table(comparison: Comparison) -> str:
    """Show what `compare` found: a sweep's answers, the settings that differ, each verdict, and the differences."""
    paragraphs = []
    if comparison["answers"]:
        paragraphs.append("\n".join(answer["sentence"] for answer in comparison["answers"]))
    if comparison["settings"]:
        paragraphs.append(_settings_table(comparison["settings"], comparison["reference"]))
    if comparison["verdicts"]:
        paragraphs.append(_verdicts_table(comparison["verdicts"]))
    if comparison["differences"]:
        paragraphs.append(_differences_table(comparison["differences"], comparison["reference"]))
    paragraphs.append("Intervals are widened for the number of comparisons, to keep false alarms to 5% in each table.")

    for condition in comparison["conditions"]:
        paragraphs.append(f"An experiment whose verdict is under the condition {condition} is shown under it.")
    for name, verdict in comparison["pooled"].items():
        paragraphs.append(pooled_table(name, verdict))

    unfinished = comparison["unfinished"]
    if unfinished:
        lines = [f"{name} is unfinished: {len(missing)} evaluations to go." for name, missing in unfinished.items()]
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)


def _settings_table(values_by_key: Mapping[str, Mapping[str, Any]], reference: str) -> str:
    """Show each setting in which an entry differs from the reference. A sweep has too many entries for columns."""
    rows = []
    for key, values_by_entry in values_by_key.items():
        texts = {name: format_value(value) for name, value in values_by_entry.items()}
        reference_text = texts.get(reference, "-")
        for name, text in texts.items():
            if text != reference_text:
                rows.append((name, key, _shortened_if_many_lines(text), _shortened_if_many_lines(reference_text)))
    return table(("name", "setting", "value", f"in {reference}"), sorted(rows))


def _shortened_if_many_lines(text: str) -> str:
    return shorten(text, _WIDEST_VALUE) if "\n" in text else text


def _verdicts_table(verdicts: Sequence[EntryVerdict]) -> str:
    controls = list(dict.fromkeys(control for verdict in verdicts for control in verdict["controls"]))
    header = ("name", "player", "verdict", "largest gain", *(f"minus {control}" for control in controls))
    rows = []
    for verdict in verdicts:
        leads = [format_estimate(verdict["controls"].get(control)) for control in controls]
        rows.append((verdict["name"], verdict["player"], verdict["verdict"], number(verdict["largest_gain"]), *leads))

    about_steering = list(dict.fromkeys(verdict["name"] for verdict in verdicts if verdict["is_about_steering"]))
    if about_steering:
        return f"{table(header, rows)}\nFor {', '.join(about_steering)}, these are in mean lift, and not in return."
    return table(header, rows)


def _differences_table(differences: Sequence[EntryDifference], reference: str) -> str:
    header = ("name", "player", f"against {reference}", "difference", "interval", "P(better)", "over")
    rows = [
        (
            difference["name"],
            difference["player"],
            difference["against"],
            number(difference["mean"], "+.2f"),
            format_interval(difference["interval"]),
            number(difference["probability_of_improvement"]),
            difference["over"],
        )
        for difference in differences
    ]
    return table(header, rows)
