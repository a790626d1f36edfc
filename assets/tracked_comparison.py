"""A report's numbers are laid out here as MLflow's runs: one for each player, and one for the report as a whole.

Nothing is computed. Every number is read from the report's `summary.json`, so MLflow can't disagree with the report.

A *player* is an *arm*, which is one of the agents that a study compares, or a *reference* such as random play. An
*estimate* is a mean with an interval. A *condition* is a change that a policy meets only in evaluation. With
*steering*, the verdict is about *lift*: how much more likely asking makes a behaviour.
"""

import textwrap
from collections.abc import Mapping
from typing import Any

Summary = Mapping[str, Any]

_REPORT_NUMBERS = ("largest_gain", "detectable_effect", "confidence", "margin")


def player_metrics(summary: Summary) -> dict[str, dict[str, float]]:
    """Return each player's metrics, by player. In the skills study, each skill counts as one."""
    results = {**summary.get("arms", {}), **summary.get("references", {})}
    for number, skill in enumerate(summary.get("skills", ())):
        results[f"{number} {skill['name']}"] = skill
    steering_by_arm = summary.get("steering_details", {}).get("arms", {})

    metrics_by_player = {}
    for player, result in results.items():
        metrics = _numbers_in(result, "comparison")
        for name, estimate in _on_returns(summary).get("differences", {}).items():
            new, _, old = name.partition(" - ")
            if new == player:
                metrics |= _numbers_in(estimate, f"comparison/minus_{old}")
        for condition, by_player in summary.get("conditions", {}).items():
            metrics |= _numbers_in(by_player.get(player), f"comparison/condition/{condition}")
        metrics |= _numbers_in(steering_by_arm.get(player), "comparison/steering")
        metrics_by_player[player] = metrics
    return metrics_by_player


def report_metrics(summary: Summary) -> dict[str, float]:
    """Return the differences between players, and the power. Lifts never share a name with returns."""
    metrics = _conclusion_metrics(_on_returns(summary), "report")
    if "steering" in summary:
        metrics |= _conclusion_metrics(summary, "report/steering")
        metrics |= _numbers_in(summary["steering"], "report/behaviours")
    return metrics


def report_description(summary: Summary) -> str:
    """Return Markdown with the verdict and the estimates. It is one block of code, so that users' names stay text."""
    paragraphs = [textwrap.fill(summary[key], 100) for key in ("explanation", "scope") if summary.get(key)]
    if summary.get("verdict"):
        paragraphs.insert(0, f"Verdict: {summary['verdict']}")

    players = {**summary.get("arms", {}), **summary.get("references", {})}
    paragraphs += _table("Mean return", players)
    paragraphs += _table("Difference in return", _on_returns(summary).get("differences", {}))
    if "steering" in summary:
        paragraphs += _table("Difference in lift", summary["differences"])
    return textwrap.indent("\n\n".join(paragraphs), "    ")


def _on_returns(summary: Summary) -> Summary:
    return summary.get("on_returns", summary)


def _conclusion_metrics(conclusion: Summary, prefix: str) -> dict[str, float]:
    kept = {key: value for key, value in conclusion.items() if key in _REPORT_NUMBERS or key.endswith("differences")}
    return _numbers_in(kept, prefix)


def _numbers_in(value: Any, name: str) -> dict[str, float]:
    """Name each number in nested dictionaries by its path. The only list kept is `interval`, as `low` and `high`."""
    if isinstance(value, int | float):
        return {name: float(value)}
    if not isinstance(value, Mapping):
        return {}

    numbers = {}
    for key, inner in value.items():
        if key == "interval" and isinstance(inner, list):
            numbers[f"{name}/low"], numbers[f"{name}/high"] = inner
        else:
            numbers |= _numbers_in(inner, f"{name}/{key}")
    return numbers


def _table(title: str, results: Mapping[str, Any]) -> list[str]:
    """Return a paragraph with a line for each result that is an estimate, or no paragraph if none is."""
    from ops.evaluation.comparison import Estimate  # slow to import

    width = max(map(len, results), default=0)
    lines = []
    for name, result in results.items():
        if "mean" in result:
            lines.append(f"{name:{width}}  {Estimate(result['mean'], result.get('interval')).in_words()}")
    return ["\n".join([title, *lines])] if lines else []
