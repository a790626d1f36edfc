"""The state of an experiment, and its results, as text."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ops.plan.selection import partition_ranges
from ops.player.settings import PLAYER
from ops.probes.settings import FEATURES
from ops.skills.settings import CONTROLS
from pipeline.cli.output import number, span, table

if TYPE_CHECKING:
    from ops.plan.needs import Needs
    from ops.plan.status import AssetState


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


def tally(states: Sequence["AssetState"]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(s.state for s in states).items()) + "."


def needs_line(needs: "Needs") -> str:
    disk = f"{needs.disk_bytes / 1e9:,.1f} GB" if needs.disk_bytes >= 1e9 else f"{needs.disk_bytes / 1e6:,.1f} MB"
    online = f"{needs.online_labels:,} for online training, " if needs.online_labels else ""
    return (
        f"Needs about {needs.labels:,} labels for the dataset, {online}at most {needs.evaluation_labels_at_most:,} for "
        f"evaluation, and about {disk} of disk. Repeated and cached prompts cost nothing."
    )


def probes_table(probes: dict[str, Any]) -> str:
    rows = [
        (name, *(number(row[kind]["score"]) for kind in FEATURES), span(row["hidden"]["interval"]))
        for name, row in probes["targets"].items()
        if row
    ]
    header = ("probe of", "from labels", "from observations", "from shuffled labels", "95% interval, labels")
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
        "drop": "relative drop",
        "retrieval": "retrieval",
    }
    rows = [(name, *(_spread(arm[key]) for key in measures)) for name, arm in summary["arms"].items()]
    differences = [(name, _spread(row)) for name, row in summary["differences"].items()]
    parts = [table(("arm", *measures.values()), rows)]
    parts += [table(("difference", "in disturbed return"), differences)] if differences else []
    return "\n\n".join([*parts, f"Verdict: {summary['verdict']}. {summary['explanation']}"])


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
    differences = [(name, number(d["mean"], "+.2f"), span(d["interval"])) for name, d in summary["differences"].items()]
    llm = summary["references"].get(PLAYER)
    parts = [
        table(("player", "mean return", "95% interval", "IQM", "% of best"), players),
        f"{llm['illegal_replies']:,} of {PLAYER}'s {llm['replies']:,} replies named no action." if llm else "",
        table(("difference", "mean", "95% interval"), differences) if differences else "",
        f"Verdict: {summary['verdict']}. {summary['explanation']}\n{summary['scope']}",
    ]
    return "\n\n".join(filter(None, parts))
