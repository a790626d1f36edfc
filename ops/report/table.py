"""The main report as text for the terminal, and a sentence that the page shares."""

from collections.abc import Mapping
from typing import Any

from ops.display.text import figure, number, span, spread, table
from ops.evaluation.settings import UNCHANGED
from ops.llm.player.settings import PLAYER
from ops.report.settings import DEFINITE, NO_VERDICT

LEAST_SHRINKING = 0.9  # of the detectable effect, for a larger study to be advised


def power_sentence(summary: Mapping[str, Any]) -> str:
    """Say what the study could find, and what a larger one would."""
    effect = summary["detectable_effect"]
    if effect is None:
        return ""
    found = f"A true lead of {figure(effect)} over every comparison that ran would be found four times in five."
    if summary["margin"] is not None:
        return " ".join(filter(None, [found, _what_the_margin_needs(summary)]))
    if not summary["larger_studies"]:  # it is pooled
        return found
    best, other = summary["larger_studies"]
    if summary["unseen_texts"] and best["detectable_effect"] > LEAST_SHRINKING * effect:
        return f"{found} Twice the seeds or episodes would hardly shrink that. It takes more unseen texts."
    units = {"seeds": "training seeds", "episodes": "episodes"}

    def outcome(study: Mapping[str, Any]) -> str:
        return f"{figure(study['detectable_effect'])} with {study[study['more']]} {units[study['more']]}"

    return f"{found} More {units[best['more']]} would shrink that most: to {outcome(best)}, against {outcome(other)}."


def _what_the_margin_needs(summary: Mapping[str, Any]) -> str:
    if summary["verdict"] in (*DEFINITE, NO_VERDICT):
        return ""
    aim = f"To rule out a gain of {summary['margin']:g}, if there is none,"
    size = summary["margin_needs"]
    if size is None:
        lacking = "more unseen texts" if summary["unseen_texts"] else "a study beyond any usual size"
        return f"{aim} it would take {lacking}."
    datasets = f"{size['datasets']} datasets, " if size["datasets"] > 1 else ""
    seeds = f"{size['seeds']} training seeds" if size["seeds"] > 1 else "one training seed"
    return f"{aim} it would take about {datasets}{seeds} and {size['episodes']:,} episodes."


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
    header = ("difference", "mean", f"{100 * summary['confidence']:.4g}% interval")
    differences = f"{table(header, rows)}\n\n" if rows else ""
    return differences + "\n".join(filter(None, lines))
