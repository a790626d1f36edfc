"""Everything that a command prints on stdout goes through `Output`: one JSON document, or text for a person.

The functions here make that text for `run`, `backfill` and `status`.

A `Result` has the state of each *step*, which builds one partition of an asset. A *variant* is one combination of the
values that a sweep tries. A *verdict* is a report's answer to whether the model helps, and a *pooled* one is over the
variants that differ only in their seed. A *player* is an agent that is evaluated, and a *control* is one that tests
another explanation for a gain. A *label* is the vector, such as a hidden state, that a model gives for one moment of a
game. *Probes* are linear models that read the game from labels.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, TextIO

from assets.planner.gpu_memory import gpu_memory_text
from assets.planner.needs import Needs
from assets.planner.selection import partition_ranges
from assets.planner.status import AssetState
from assets.registry import GRAPH, STUDIES
from ops.display.text import format_interval, number, table
from ops.probes.settings import PROBES
from ops.report.settings import PAGE
from ops.report.table import pooled_table
from pipeline.commands.run import Decision, Result, RunFailed, results_table
from resources.errors import CraftlineError
from resources.runtime.progress import format_duration
from resources.store.artifact import Artifact
from resources.store.manifest import library_versions

if TYPE_CHECKING:  # these are slow to import, and every command imports this file
    from ops.probes.probes import ProbesJson

_MANY_FILES = 100_000  # a good part of a usual quota


@dataclass(frozen=True)
class Output:
    """An `Output` prints a command's result, as JSON if `--json` was given and otherwise as text."""

    stream: TextIO
    as_json: bool

    def result(self, document: Any, text: str) -> None:
        """Print either `document` or `text`. A reader that has gone away, as `head` does, is no error."""
        printed = json.dumps(document, indent=1, default=str) if self.as_json else text
        with suppress(BrokenPipeError):
            print(printed, file=self.stream, flush=True)

    def failure(self, error: CraftlineError, document: dict[str, Any] | None = None) -> int:
        """Report an error, and return the exit status. `document` is what the command reports even when it fails."""
        print(f"error: {error.message}", file=sys.stderr)
        if self.as_json:
            details = {"message": error.message, "file": error.file, "field": error.field}
            self.result({**(document or {}), "error": details}, "")
        return error.exit_status


def show_run(output: Output, result: Result) -> int:
    """Print what a run built, and return the exit status."""
    output.result(asdict(result), _run_text(result))
    return 0


def show_failed_run(output: Output, error: RunFailed) -> int:
    """Print what a run built and which of its steps failed, and return the exit status."""
    if not output.as_json:
        output.result(None, error.result.state_counts)
    failures = [
        {"asset": state.asset, "partition": state.partition, "reason": state.reason, "log": error.logs[state.name]}
        for state in error.result.assets
        if state.state == "failed"
    ]
    return output.failure(error, {**asdict(error.result), "failures": failures})


def _run_text(result: Result) -> str:
    paragraphs = [result.state_counts]
    if result.run:
        paragraphs[0] += f" Other commands know this run as {result.run}."
    if result.decision:
        paragraphs.append(_decision_text(result.decision))

    if result.variants:
        for name, variant in result.variants.items():
            paragraphs.append(f"{name}\n{_findings_text(variant)}".strip() + _report_line(variant))
    else:
        paragraphs.append(_findings_text(result).strip() + _report_line(result))

    for name, verdict in result.pooled.items():
        paragraphs.append(pooled_table(name, verdict))
    if result.variants and _has_a_report_with_returns(result):
        paragraphs.append("`craftline compare` puts the variants side by side.")
    return "\n\n".join(paragraphs)


def _has_a_report_with_returns(result: Result) -> bool:
    kinds = [GRAPH[state.asset] for state in result.assets]
    return any(kind.is_report and STUDIES[kind.study_name].has_results for kind in kinds)


def _decision_text(decision: Decision) -> str:
    stage_lines = [stage.line for stage in decision.stages]
    return "\n".join([*stage_lines, decision.ending])


def _findings_text(result: Result) -> str:
    """Show the report if there is one, or the probes if the run ended with them, or else each asset's state."""
    summary = result.summary
    if summary:
        return results_table(summary)
    if result.assets[-1].asset == "probes":
        return _probes_table(Artifact.open(result.path("probes")).read_json(PROBES))
    return _states_table(result.assets)


def _report_line(result: Result) -> str:
    """Return a line to append with the path of the report's page, or "" if there is no fresh report."""
    return f"\nReport: {result.report / PAGE}" if result.report else ""


def _probes_table(probes: "ProbesJson") -> str:
    header = ("probe of", "from labels", "from observations", "from shuffled labels", "labels add", "95% interval")
    rows = []
    for target, scores in probes["targets"].items():
        if scores:
            columns = (scores["hidden"], scores["observation"], scores["shuffled"], scores["added"])
            rows.append(
                (target, *(number(column["score"]) for column in columns), format_interval(scores["added"]["interval"]))
            )
    scale = "On held-out episodes, 1 is perfect and 0 is no better than a constant guess."
    return f"{table(header, rows)}\n{scale}\n{_probed_prompt(probes)}"


def _probed_prompt(probes: "ProbesJson") -> str:
    if probes.get("future"):
        return f"The labels are from labeller.template, which saw {probes['future']} steps ahead. Those in play don't."
    return "The labels are from labeller.template."


def states_text(result: Result, after_the_count: str = "") -> str:
    """Show what `status` does: each asset's state, any libraries that have changed, and a count of the states."""
    if result.variants:
        paragraphs = [f"{name}\n{_states_table(variant.assets)}" for name, variant in result.variants.items()]
    else:
        paragraphs = [_states_table(result.assets)]

    changed_libraries = _changed_libraries_table(result.assets)
    if changed_libraries:
        paragraphs.append(changed_libraries)
    paragraphs.append(result.state_counts + after_the_count + _report_line(result))
    return "\n\n".join(paragraphs)


def _states_table(states: Sequence[AssetState]) -> str:
    """Show each asset's state and its reason. Partitions of an asset that agree in both share a row."""
    partitions_by_row: dict[tuple[str, str, str], list[str]] = {}
    for state in states:
        partitions = partitions_by_row.setdefault((state.asset, state.state, state.reason or ""), [])
        if state.partition:
            partitions.append(state.partition)

    rows = []
    for (asset, state_name, reason), partitions in partitions_by_row.items():
        distinct_partitions = list(dict.fromkeys(partitions))
        rows.append((asset, partition_ranges(distinct_partitions), state_name, reason))
    return table(("asset", "partitions", "state", "reason"), rows)


def _changed_libraries_table(states: Sequence[AssetState]) -> str:
    """Show which assets were built with another version of a library. Return "" if none was."""
    assets_by_version: dict[tuple[str, str], list[str]] = defaultdict(list)
    for state in states:
        for library, old_version in state.built_with.items():
            assets_by_version[library, old_version].append(state.asset)
    if not assets_by_version:
        return ""

    rows = [
        (library, old_version, library_versions()[library], ", ".join(dict.fromkeys(assets)))
        for (library, old_version), assets in assets_by_version.items()
    ]
    return table(("changed library", "was", "is", "when these were built"), rows)


def dry_run_output(result: Result, needs: Needs) -> tuple[dict[str, Any], str]:
    """Return the JSON document and the text of a dry run: each asset's state, and what the run would need."""
    amounts = asdict(needs)
    gpu_stages = amounts.pop("gpu_stages")
    amounts["gpu_bytes"] = max((stage.gpu_bytes for stage in needs.gpu_stages), default=0)
    document = {**asdict(result), "needs": amounts, "gpu_stages": gpu_stages}
    return document, states_text(result, after_the_count=f"\n{_needs_text(needs)}")


def _needs_text(needs: Needs) -> str:
    untrained = f" ({needs.untrained_labels:,} of them from the untrained model)" if needs.untrained_labels else ""
    online = f"{needs.online_labels:,} for online training, " if needs.online_labels else ""
    cache = f", and up to {_size(needs.label_cache_bytes)} for the label cache" if needs.label_cache_bytes else ""
    text = (
        f"Needs about {needs.labels:,} labels for the dataset{untrained}, {online}at most "
        f"{needs.evaluation_labels_at_most:,} for evaluation, and about {_size(needs.disk_bytes)} of disk{cache}, "
        f"in about {needs.files:,} files. Repeated and cached prompts cost nothing."
    )
    if needs.files > _MANY_FILES:
        text += " For fewer files, make shards of two million steps or more."

    if needs.writer_calls:
        text += (
            f"\nThe writer gets about {needs.writer_calls:,} calls and {needs.writer_tokens:,} tokens, of which "
            f"{needs.writer_calls_in_play:,} and {needs.writer_tokens_in_play:,} are in play."
        )

    if needs.gpu_stages:
        text += f"\n{gpu_memory_text(needs.gpu_stages)}"

    if needs.seconds:
        text += f"\nOne at a time, steps like these in the home would take about {format_duration(needs.seconds)}."
        if needs.untimed_steps:
            text += f" That leaves out {needs.untimed_steps:,} that are like nothing there."
    elif needs.untimed_steps:
        text += "\nThe home has nothing like these steps, so their time is unknown."
    return text


def _size(byte_count: int) -> str:
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:,.1f} GB"
    return f"{byte_count / 1e6:,.1f} MB"
