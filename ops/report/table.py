"""The main report as text for the terminal, and a sentence that the page shares."""

from collections.abc import Mapping
from typing import Any

from ops.display.text import number, span, spread, table
from ops.evaluation.settings import UNCHANGED
from ops.llm.player.settings import PLAYER


def power_sentence(summary: Mapping[str, Any]) -> str:
    if (effect := summary["detectable_effect"]) is None:
        return ""
    found = f"A true lead of {_figure(effect)} over every comparison that ran would be found four times in five."
    if "larger_studies" not in summary:  # it is pooled
        return found
    units = {"seeds": "training seeds", "episodes": "episodes"}
    best, other = (
        (f"{study[study['more']]} {units[study['more']]}", _figure(study["detectable_effect"]))
        for study in summary["larger_studies"]
    )
    return (
        f"{found} More {units[summary['larger_studies'][0]['more']]} would shrink that most: "
        f"to {best[1]} with {best[0]}, against {other[1]} with {other[0]}."
    )


def _figure(value: float) -> str:
    """Two decimals, unless that would show a small number as zero."""
    return format(value, ".2g" if value < 0.005 else ".2f")


def results_table(summary: dict[str, Any]) -> str:
    players = [
        (name, number(row["mean"]), span(row["interval"]), number(row["iqm"]), number(row["percent_of_best"], ".1f"))
        for name, row in (summary["arms"] | summary["references"]).items()
    ]
    llm = summary["references"].get(PLAYER)
    parts = [
        table(("player", "mean return", "95% interval", "IQM", "% of best"), players),
        f"{llm['illegal_replies']:,} of {PLAYER}'s {llm['replies']:,} replies named no action." if llm else "",
        _conditions(summary["conditions"]) if "conditions" in summary else "",
        _conclusion(summary),
    ]
    return "\n\n".join(filter(None, parts))


def pooled_table(name: str, summary: Mapping[str, Any]) -> str:
    return f"{name}, pooled over seed\n{_conclusion(summary)}"


def _conditions(conditions: Mapping[str, Any]) -> str:
    rows = [
        (player, name, number(before["mean"]), number(own[player]["mean"]), spread(own[player]["change"]))
        for name, own in conditions.items()
        for player, before in conditions[UNCHANGED].items()
        if name != UNCHANGED and player in own
    ]
    return table(("player", "condition", UNCHANGED, "under it", "change, with its 95% interval"), rows)


def _conclusion(summary: Mapping[str, Any]) -> str:
    rows = [(name, number(d["mean"], "+.2f"), span(d["interval"])) for name, d in summary["differences"].items()]
    lines = [f"Verdict: {summary['verdict']}. {summary['explanation']}", summary["scope"], power_sentence(summary)]
    differences = f"{table(('difference', 'mean', '95% interval'), rows)}\n\n" if rows else ""
    return differences + "\n".join(filter(None, lines))
