"""The state of an experiment, and its results, as text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from assets.planner.selection import partition_ranges
from ops.llm.player.settings import PLAYER
from ops.probes.settings import FEATURES
from ops.report.wording import power_sentence
from ops.studies.skills.settings import CONTROLS
from pipeline.cli.output import number, span, table
from resources.store.provenance import library_versions

if TYPE_CHECKING:
    from assets.planner.needs import Needs
    from assets.planner.status import AssetState


def states_table(states: Sequence["AssetState"]) -> str:
    """Partitions of an asset that agree share a row."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for state in states:
        partitions = groups.setdefault((state.asset, state.state, state.reason or ""), [])
        partitions += [state.partition] if state.partition else []
    rows = [
        (asset, partition_ranges(list(dict.fromkeys(parts))), state, reason)
        for (asset, state, reason), parts in groups.items()
    ]
    return table(("asset", "partitions", "state", "reason"), rows)


def libraries_table(states: Sequence["AssetState"]) -> str:
    """Empty if no library has changed."""
    assets: dict[tuple[str, str], dict[str, None]] = {}
    for state in states:
        for library in state.built_with.items():
            assets.setdefault(library, {})[state.asset] = None
    rows = [(name, then, library_versions()[name], ", ".join(own)) for (name, then), own in assets.items()]
    return table(("changed library", "was", "is", "when these were built"), rows) if rows else ""


def tally(states: Sequence["AssetState"]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(s.state for s in states).items()) + "."


def needs_line(needs: "Needs") -> str:
    disk = f"{needs.disk_bytes / 1e9:,.1f} GB" if needs.disk_bytes >= 1e9 else f"{needs.disk_bytes / 1e6:,.1f} MB"
    online = f"{needs.online_labels:,} for online training, " if needs.online_labels else ""
    untrained = f" ({needs.untrained_labels:,} of them from the untrained model)" if needs.untrained_labels else ""
    return (
        f"Needs about {needs.labels:,} labels for the dataset{untrained}, {online}at most "
        f"{needs.evaluation_labels_at_most:,} for evaluation, and about {disk} of disk. "
        "Repeated and cached prompts cost nothing."
    )


def probes_table(probes: dict[str, Any]) -> str:
    rows = [
        (name, *(number(row[kind]["score"]) for kind in (*FEATURES, "added")), span(row["added"]["interval"]))
        for name, row in probes["targets"].items()
        if row
    ]
    header = ("probe of", "from labels", "from observations", "from shuffled labels", "labels add", "95% interval")
    return f"{table(header, rows)}\nOn held-out episodes, 1 is perfect and 0 is no better than a constant guess."


def results_table(summary: dict[str, Any]) -> str:
    """Of any study's `summary.json`."""
    return {"main": _arms_table, "skills": _skills_table, "clip": _clip_table, "preferences": _preferences_table}[
        summary.get("study", "main")
    ](summary)


def _skills_table(summary: dict[str, Any]) -> str:
    rows = [
        (
            *(str(position), skill["name"] or "-", skill["status"], f"{skill['steps']:,}"),
            *(number(skill[key], ".0%") for key in ("success", "achievement_rate", "ppo_achievement_rate")),
            skill["reason"],
        )
        for position, skill in enumerate(summary["skills"])
    ]
    header = ("skill", "name", "status", "steps", "success", "achievement", "by plain PPO", "reason")
    leads = [
        (
            *(skill["name"], f"{skill['steps_in_all']:,}", f"{skill['goal_rate']:.0%}"),
            *(CONTROLS[name], f"{control['goal_rate']:.0%}", _share(control["difference"])),
        )
        for skill in summary["skills"]
        for name, control in skill["controls"].items()
    ]
    parts = [table(header, rows)]
    parts += [table(("name", "steps each", "goal met", "control", "by it", "skill's lead"), leads)] if leads else []
    return "\n\n".join([*parts, "\n".join(summary[key] for key in ("explanation", "comparison", "scope"))])


def _share(row: dict[str, Any] | None) -> str:
    if not row:
        return "-"
    return f"{row['mean']:.0%}" + (" ({:.0%} to {:.0%})".format(*row["interval"]) if row["interval"] else "")


def _spread(row: dict[str, Any] | None) -> str:
    return f"{row['mean']:.2f}" + (f" ({span(row['interval'])})" if row["interval"] else "") if row else "-"


def _clip_table(summary: dict[str, Any]) -> str:
    measures = {
        "clean": "clean return",
        "disturbed": "disturbed return",
        "absolute_drop": "drop",
        "drop": "relative drop",
        "retrieval": "retrieval",
    }
    compared = {"drop_differences": "in drop", "differences": "in disturbed return"}
    rows = [(name, *(_spread(arm.get(key)) for key in measures)) for name, arm in summary["arms"].items()]
    rows += [(name, _spread(row), *"-" * (len(measures) - 1)) for name, row in summary.get("references", {}).items()]
    differences = [
        (name, *(_spread(summary.get(key, {}).get(name)) for key in compared)) for name in summary["differences"]
    ]
    parts = [table(("arm", *measures.values()), rows)]
    parts += [table(("difference", *compared.values()), differences)] if differences else []
    verdict = f"Verdict: {summary['verdict']}. {summary['explanation']}\n{summary.get('scope', '')}"
    return "\n\n".join([*parts, verdict.rstrip()])


def _preferences_table(summary: dict[str, Any]) -> str:
    measures = {"held_out_accuracy": "held-out accuracy", "correlation": "correlation"}
    rows = [
        (
            name,
            _spread(row),
            _share(row.get("gap_closed")),
            *(number(row[key]["mean"]) if row.get(key) else "-" for key in measures),
        )
        for name, row in (summary["arms"] | summary["references"]).items()
    ]
    notes = [*summary["problems"], summary["explanation"], summary["scope"]]
    return "\n".join([table(("method", "true return", "gap closed", *measures.values()), rows), "", *notes])


def _arms_table(summary: dict[str, Any]) -> str:
    players = [
        (name, number(row["mean"]), span(row["interval"]), number(row["iqm"]), number(row["percent_of_best"], ".1f"))
        for name, row in (summary["arms"] | summary["references"]).items()
    ]
    llm = summary["references"].get(PLAYER)
    parts = [
        table(("player", "mean return", "95% interval", "IQM", "% of best"), players),
        f"{llm['illegal_replies']:,} of {PLAYER}'s {llm['replies']:,} replies named no action." if llm else "",
        _conclusion(summary, power_sentence(summary)),
    ]
    return "\n\n".join(filter(None, parts))


def pooled_table(name: str, summary: Mapping[str, Any]) -> str:
    return f"{name}, pooled over seed\n{_conclusion(summary)}"


def _conclusion(summary: Mapping[str, Any], power: str = "") -> str:
    rows = [(name, number(d["mean"], "+.2f"), span(d["interval"])) for name, d in summary["differences"].items()]
    lines = [f"Verdict: {summary['verdict']}. {summary['explanation']}", summary["scope"], power]
    differences = f"{table(('difference', 'mean', '95% interval'), rows)}\n\n" if rows else ""
    return differences + "\n".join(filter(None, lines))


def comparison_table(found: Mapping[str, Any]) -> str:
    header = ("name", "player", f"against {found['reference']}", "difference", "interval", "P(better)", "over")
    differences = [
        (
            *(row["name"], row["player"], row["against"], number(row["mean"], "+.2f"), span(row["interval"])),
            *(number(row["probability_of_improvement"]), row["over"]),
        )
        for row in found["differences"]
    ]
    controls = list(dict.fromkeys(name for row in found["verdicts"] for name in row["controls"]))
    verdicts = [
        (row["name"], row["player"], row["verdict"], *(_spread(row["controls"].get(name)) for name in controls))
        for row in found["verdicts"]
    ]
    parts = [
        table(("name", "player", "verdict", *(f"minus {name}" for name in controls)), verdicts) if verdicts else "",
        table(header, differences) if differences else "",
        "Intervals are widened for the number of comparisons, to keep false alarms to 5% in each table.",
        *(pooled_table(name, summary) for name, summary in found["pooled"].items()),
        "\n".join(
            f"{name} is unfinished: {len(left)} evaluations to go." for name, left in found["unfinished"].items()
        ),
    ]
    return "\n\n".join(filter(None, parts))
