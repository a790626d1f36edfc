"""The state of an experiment, and its results, as text."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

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
    rows = [(asset, _partitions(parts), state, reason) for (asset, state, reason), parts in groups.items()]
    return table(("asset", "partitions", "state", "reason"), rows)


def tally(states: Sequence["AssetState"]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(s.state for s in states).items()) + "."


def needs_line(needs: "Needs") -> str:
    disk = f"{needs.disk_bytes / 1e9:,.1f} GB" if needs.disk_bytes >= 1e9 else f"{needs.disk_bytes / 1e6:,.1f} MB"
    return (
        f"Needs about {needs.labels:,} labels for the dataset, at most {needs.evaluation_labels_at_most:,} for "
        f"evaluation, and about {disk} of disk. Repeated and cached prompts cost nothing."
    )


def results_table(summary: dict[str, Any]) -> str:
    players = [
        (name, number(row["mean"]), span(row["interval"]), number(row["iqm"]), number(row["percent_of_best"], ".1f"))
        for name, row in (summary["arms"] | summary["references"]).items()
    ]
    differences = [(name, number(d["mean"], "+.2f"), span(d["interval"])) for name, d in summary["differences"].items()]
    parts = [
        table(("player", "mean return", "95% interval", "IQM", "% of best"), players),
        table(("difference", "mean", "95% interval"), differences) if differences else "",
        f"Verdict: {summary['verdict']}. {summary['explanation']}\n{summary['scope']}",
    ]
    return "\n\n".join(filter(None, parts))


def _partitions(partitions: list[str]) -> str:
    """`0 1 2 5` becomes `0-2,5`, and `real/0 real/1` becomes `real/0-1`."""
    by_arm: dict[str, list[int]] = {}
    for partition in partitions:
        arm, slash, last = partition.rpartition("/")
        by_arm.setdefault(arm + slash, []).append(int(last))
    return " ".join(arm + _ranges(numbers) for arm, numbers in by_arm.items())


def _ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
