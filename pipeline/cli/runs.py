"""What `run`, `backfill` and `status` print."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ops.plan.needs import Needs
from ops.report.settings import PAGE
from pipeline.cli.output import Output
from pipeline.cli.tables import needs_line, results_table, states_table, tally
from pipeline.running import Result, RunFailed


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
    summary = result.summary
    parts = [tally(result.assets), results_table(summary) if summary else states_table(result.assets)]
    output.result(asdict(result), "\n\n".join(parts) + _report_line(result))
    return 0


def foresight(result: Result, needs: Needs) -> tuple[dict[str, Any], str]:
    """A dry run's document and text."""
    return asdict(result) | {"needs": asdict(needs)}, states_text(result, f"\n{needs_line(needs)}")


def states_text(result: Result, more: str = "") -> str:
    return f"{states_table(result.assets)}\n\n{tally(result.assets)}{more}{_report_line(result)}"


def _report_line(result: Result) -> str:
    return f"\nReport: {result.report / PAGE}" if result.report else ""
