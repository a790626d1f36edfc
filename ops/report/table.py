"""These functions show the main study's summary as text for the terminal. The pages share its sentence on power.

The *summary* is the content of a report's `summary.json`. A *player* is whatever chose the actions: an *arm*, which is
one of the agents that the study compares, or a *reference* such as random play, which gives the returns a scale. A
*condition* is a change that trained policies meet only in evaluation, such as another game.

The *verdict* says whether a model's hidden states helped an agent, and the *margin* is the smallest gain worth having.
The *detectable effect* is the true gain that the study would find four times in five. *Unseen texts* are words or
sentences of prompts that training never showed. Their noise shrinks with neither more seeds nor more episodes.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ops.display.text import (
    PERCENT_OF_BEST,
    answer_in_words,
    format_confidence,
    format_estimate,
    format_interval,
    format_small_number,
    number,
    table,
)
from ops.evaluation.settings import UNCHANGED
from ops.llm.player.settings import PLAYER
from ops.report.settings import DEFINITE, NO_VERDICT

if TYPE_CHECKING:  # it imports Polars and SciPy, which printing a stored summary can do without
    from ops.report.steering import BehaviourResult, SteeringDetails
    from ops.report.summary import Conclusion, ConditionResult, LargerStudy, ReportSummary

_LEAST_SHRINKING = 0.9  # a larger study is advised only if it shrinks the detectable effect below this share
_UNITS = {"seeds": "training seeds", "episodes": "episodes"}


def results_table(summary: "ReportSummary") -> str:
    """Show each player's returns, the changes under any conditions, the differences, and the verdict."""
    paragraphs = [_returns_table(summary)]
    if PLAYER in summary["references"]:
        llm = summary["references"][PLAYER]
        paragraphs.append(f"{llm['illegal_replies']:,} of {PLAYER}'s {llm['replies']:,} replies named no action.")
    if "conditions" in summary:
        paragraphs.append(_conditions_table(summary["conditions"]))
    if "steering" in summary:
        paragraphs.append(f"With nothing asked, the verdict on returns is: {summary['on_returns']['verdict']}.")
        paragraphs.append(_steering_tables(summary["steering"], summary["steering_details"]))
    paragraphs.append(_conclusion_text(summary))
    return "\n\n".join(paragraphs)


def pooled_table(name: str, conclusion: "Conclusion") -> str:
    """Show the differences and the verdict of a sweep's variants that were pooled over `seed`."""
    return f"{name}, pooled over seed\n{_conclusion_text(conclusion)}"


def _returns_table(summary: "ReportSummary") -> str:
    """Show each player's returns, with the condition that they are under, and "% of best" if the game states a best."""
    players = summary["arms"] | summary["references"]
    has_best = any(result["percent_of_best"] is not None for result in players.values())
    header = ["player", "mean return", "95% interval", "IQM"]
    if has_best:
        header.append("% of best")

    rows = []
    for player, result in players.items():
        row = [player, number(result["mean"]), format_interval(result["interval"]), number(result["iqm"])]
        if has_best:
            row.append(number(result["percent_of_best"], ".1f"))
        rows.append(row)

    lines = [table(header, rows)]
    if summary.get("verdict_under"):
        lines.append(f"These returns are under the condition {summary['verdict_under']}.")
    if has_best:
        lines.append(PERCENT_OF_BEST)
    return "\n".join(lines)


def _conditions_table(conditions: Mapping[str, Mapping[str, "ConditionResult"]]) -> str:
    rows = []
    for condition, results in conditions.items():
        if condition == UNCHANGED:
            continue
        for player, before in conditions[UNCHANGED].items():
            if player in results:
                after = results[player]
                rows.append(
                    (player, condition, number(before["mean"]), number(after["mean"]), format_estimate(after["change"]))
                )
    return table(("player", "condition", UNCHANGED, "under it", "change, with its 95% interval"), rows)


def _steering_tables(behaviours: Mapping[str, "BehaviourResult"], details: "SteeringDetails") -> str:
    header = ("behaviour", details["player"], "when asked", "when others are", "lift", "change in return")
    rows = []
    for name, result in behaviours.items():
        rates = (f"{result['when_asked']:.0%}", f"{result['when_others_are_asked']:.0%}")
        estimates = (format_estimate(result["lift"]), format_estimate(result["change_in_return"]))
        rows.append((name, answer_in_words(result["answer"]), *rates, *estimates))

    arm_rows = []
    for player, arm in details["arms"].items():
        steered = f"{len(arm['steered'])} of {len(behaviours)}"
        arm_rows.append((player, format_estimate(arm["score"]), steered, format_estimate(arm["change_in_return"])))
    arms_table = table(("arm", "mean lift", "steered", "change in return"), arm_rows)
    return f"{table(header, rows)}\n{details['method']}\n\n{arms_table}"


def _conclusion_text(conclusion: "Conclusion") -> str:
    lines = [f"Verdict: {conclusion['verdict']}. {conclusion['explanation']}", conclusion["scope"]]
    power = power_sentence(conclusion)
    if power:
        lines.append(power)
    verdict = "\n".join(lines)
    if not conclusion["differences"]:
        return verdict

    subject = "difference in lift" if conclusion.get("is_about_steering") else "difference"
    header = (subject, "mean", f"{format_confidence(conclusion['confidence'])} interval")
    rows = [
        (name, number(difference["mean"], "+.2f"), format_interval(difference["interval"]))
        for name, difference in conclusion["differences"].items()
    ]
    return f"{table(header, rows)}\n\n{verdict}"


def power_sentence(conclusion: "Conclusion") -> str:
    """Say what the study could find, and what a larger one would. Return "" if it has no intervals."""
    effect = conclusion["detectable_effect"]
    if effect is None:
        return ""
    lead = format_small_number(effect)
    sentence = f"A true lead of {lead} over every comparison that ran would be found four times in five."

    if conclusion["margin"] is not None:
        advice = _what_the_margin_needs(conclusion, conclusion["margin"])
    else:
        advice = _what_would_shrink_the_effect(conclusion, effect)
    return f"{sentence} {advice}" if advice else sentence


def _what_would_shrink_the_effect(conclusion: "Conclusion", effect: float) -> str:
    if not conclusion["larger_studies"]:  # it is pooled
        return ""
    best, other = conclusion["larger_studies"]
    if conclusion["unseen_texts"] and best["detectable_effect"] > _LEAST_SHRINKING * effect:
        return "Twice the seeds or episodes would hardly shrink that. It takes more unseen texts."
    effects = f"to {_effect_in_words(best)}, against {_effect_in_words(other)}"
    return f"More {_UNITS[best['more']]} would shrink that most: {effects}."


def _effect_in_words(study: "LargerStudy") -> str:
    """Format a larger study's detectable effect, as in "0.31 with 64 episodes"."""
    doubled = study["more"]
    return f"{format_small_number(study['detectable_effect'])} with {study[doubled]} {_UNITS[doubled]}"


def _what_the_margin_needs(conclusion: "Conclusion", margin: float) -> str:
    if conclusion["verdict"] in (*DEFINITE, NO_VERDICT):
        return ""
    aim = f"To rule out a gain of {margin:g}, if there is none,"
    size = conclusion["margin_needs"]
    if size is None:
        lacking = "more unseen texts" if conclusion["unseen_texts"] else "a study beyond any usual size"
        return f"{aim} it would take {lacking}."

    datasets = f"{size['datasets']} datasets, " if size["datasets"] > 1 else ""
    seeds = f"{size['seeds']} training seeds" if size["seeds"] > 1 else "one training seed"
    return f"{aim} it would take about {datasets}{seeds} and {size['episodes']:,} episodes."
