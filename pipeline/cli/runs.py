"""What `run`, `backfill` and `status` print."""

import shlex
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from assets.planner.needs import Needs
from assets.registry import GRAPH, STUDIES
from ops.probes.settings import PROBES
from ops.report.settings import PAGE
from ops.report.table import pooled_table
from pipeline.cli.output import Output
from pipeline.cli.tables import libraries_table, needs_line, probes_table, results_table, states_table, tally
from pipeline.commands.run import Decision, Result, RunFailed
from resources.store.artifact import Artifact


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
