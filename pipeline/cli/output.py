"""Everything that reaches stdout: one JSON document, or text for a person."""

import json
import pkgutil
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, TextIO

from assets.planner.needs import Needs
from assets.planner.selection import partition_ranges
from assets.planner.status import AssetState
from assets.registry import GRAPH, STUDIES
from ops.display.text import number, span, spread, table
from ops.probes.settings import FEATURES, PROBES
from ops.report.settings import PAGE
from ops.report.table import pooled_table
from pipeline.commands.run import Decision, Result, RunFailed
from resources.errors import CraftlineError
from resources.runtime.progress import duration
from resources.store.artifact import Artifact
from resources.store.manifest import library_versions


@dataclass(frozen=True)
class Output:
    stream: TextIO
    as_json: bool

    def result(self, document: Any, text: str) -> None:
        with suppress(BrokenPipeError):
            print(json.dumps(document, indent=1, default=str) if self.as_json else text, file=self.stream, flush=True)

    def failure(self, error: CraftlineError, document: dict[str, Any] | None = None) -> int:
        """Returns the exit status. `document` is what the command reports even when it fails."""
        print(f"error: {error.message}", file=sys.stderr)
        if self.as_json:
            details = {"message": error.message, "file": error.file, "field": error.field}
            self.result((document or {}) | {"error": details}, "")
        return error.exit_status


# The state of an experiment, and its results, as text.


MANY_FILES = 100_000  # a good part of a usual quota


def states_table(states: Sequence[AssetState]) -> str:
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


def libraries_table(states: Sequence[AssetState]) -> str:
    """Empty if no library has changed."""
    assets: dict[tuple[str, str], dict[str, None]] = {}
    for state in states:
        for library in state.built_with.items():
            assets.setdefault(library, {})[state.asset] = None
    rows = [(name, then, library_versions()[name], ", ".join(own)) for (name, then), own in assets.items()]
    return table(("changed library", "was", "is", "when these were built"), rows) if rows else ""


def tally(states: Sequence[AssetState]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(s.state for s in states).items()) + "."


def needs_line(needs: Needs) -> str:
    cache = f", and up to {_bytes(needs.label_cache_bytes)} for the label cache" if needs.label_cache_bytes else ""
    fewer = " For fewer files, make shards of two million steps or more." * (needs.files > MANY_FILES)
    online = f"{needs.online_labels:,} for online training, " if needs.online_labels else ""
    untrained = f" ({needs.untrained_labels:,} of them from the untrained model)" if needs.untrained_labels else ""
    return (
        f"Needs about {needs.labels:,} labels for the dataset{untrained}, {online}at most "
        f"{needs.evaluation_labels_at_most:,} for evaluation, and about {_bytes(needs.disk_bytes)} of disk{cache}, "
        f"in about {needs.files:,} files. "
        f"Repeated and cached prompts cost nothing.{fewer}{_time_line(needs)}"
    )


def _bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _time_line(needs: Needs) -> str:
    if not needs.seconds:
        return "\nThe home has nothing like these steps, so their time is unknown." * bool(needs.untimed_steps)
    others = f" That leaves out {needs.untimed_steps:,} that are like nothing there." * bool(needs.untimed_steps)
    return f"\nOne at a time, steps like these in the home would take about {duration(needs.seconds)}.{others}"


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
    return pkgutil.resolve_name(STUDIES[summary.get("study", "main")].results_table)(summary)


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
        (
            *(row["name"], row["player"], row["verdict"], number(row["largest_gain"])),
            *(spread(row["controls"].get(name)) for name in controls),
        )
        for row in found["verdicts"]
    ]
    verdicts_header = ("name", "player", "verdict", "largest gain", *(f"minus {name}" for name in controls))
    parts = [
        "\n".join(answer["sentence"] for answer in found["answers"]),
        table(verdicts_header, verdicts) if verdicts else "",
        table(header, differences) if differences else "",
        "Intervals are widened for the number of comparisons, to keep false alarms to 5% in each table.",
        *(
            f"An experiment whose verdict is under the condition {name} is shown under it."
            for name in found["conditions"]
        ),
        *(pooled_table(name, summary) for name, summary in found["pooled"].items()),
        "\n".join(
            f"{name} is unfinished: {len(left)} evaluations to go." for name, left in found["unfinished"].items()
        ),
    ]
    return "\n\n".join(filter(None, parts))


# What `run`, `backfill` and `status` print.


def show_run(output: Output, run: Callable[[], Result]) -> int:
    """Returns the exit status."""
    try:
        result = run()
    except RunFailed as error:
        if not output.as_json:
            output.result(None, tally(error.result.assets))
        failures = [
            {"asset": state.asset, "partition": state.partition, "reason": state.reason, "log": error.logs[state.name]}
            for state in error.result.assets
            if state.state == "failed"
        ]
        return output.failure(error, asdict(error.result) | {"failures": failures})
    parts = [tally(result.assets)]
    for name, variant in (result.variants or {"": result}).items():
        parts.append(f"{name}\n{_outcome(variant)}".strip() + _report_line(variant))
    if result.decision:
        parts.insert(1, _decision_text(result.decision))
    parts += [pooled_table(name, summary) for name, summary in result.pooled.items()]
    kinds = (GRAPH[state.asset] for state in result.assets)
    if result.variants and any(kind.is_report and STUDIES[kind.group].has_results for kind in kinds):
        parts.append("`craftline compare` puts the variants side by side.")
    output.result(asdict(result), "\n\n".join(parts))
    return 0


def _decision_text(decision: Decision) -> str:
    options = shlex.join(f"--set={override}" for override in decision.overrides)
    stages = [stage.line for stage in decision.stages]
    return "\n".join([*stages, decision.ending, f"To name this stage in other commands, add: {options}"])


def _outcome(result: Result) -> str:
    if summary := result.summary:
        return results_table(summary)
    if result.assets[-1].asset == "probes":
        return probes_table(Artifact.open(result.path("probes")).read_json(PROBES))
    return states_table(result.assets)


def foresight(result: Result, needs: Needs) -> tuple[dict[str, Any], str]:
    """A dry run's document and text."""
    return asdict(result) | {"needs": asdict(needs)}, states_text(result, f"\n{needs_line(needs)}")


def states_text(result: Result, more: str = "") -> str:
    tables = [f"{name}\n{states_table(variant.assets)}" for name, variant in result.variants.items()]
    text = "\n\n".join(tables) or states_table(result.assets)
    text = "\n\n".join(filter(None, [text, libraries_table(result.assets)]))
    return f"{text}\n\n{tally(result.assets)}{more}{_report_line(result)}"


def _report_line(result: Result) -> str:
    return f"\nReport: {result.report / PAGE}" if result.report else ""
