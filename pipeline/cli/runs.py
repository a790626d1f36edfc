"""The command `runs` lists what a home holds.

A *run* is an experiment as it was once started. The *home* is the folder that holds the store, and keeps each run under
a name. The *lead* is how much better the arm `real`, which reads a model's hidden states, did than the baseline.
"""

from collections.abc import Sequence
from dataclasses import asdict

from assets.experiment.users_files import SITE_SECTIONS
from ops.display.text import format_interval, table
from pipeline.cli.options import Call, command
from pipeline.commands.runs import ListedRun, list_runs
from resources.home.kept_runs import is_numbered_name
from resources.runtime.progress import format_duration

_HEADER = ("name", "date", "game", "model", "verdict", "real - baseline", "compute", "--set", "report")


@command("runs", takes_set=False)
def show_runs(call: Call) -> None:
    """List the home's runs, by the names that other commands take."""
    listed = list_runs(call.home)
    document = [asdict(run) | {"date": run.date.isoformat(timespec="seconds")} for run in listed]
    call.output.result(document, _runs_text(listed))


def _runs_text(listed: Sequence[ListedRun]) -> str:
    if not listed:
        return "Nothing has run in this home."

    sweeps = {run.sweep for run in listed}
    paragraphs = [table(_HEADER, [_cells(run, is_sweep=run.name in sweeps) for run in listed])]
    if not all(is_numbered_name(run.name) for run in listed):
        paragraphs.append(
            "A name without a number is a plan whose settings the home doesn't have. Run it again to give it one. "
            "What is built is reused."
        )
    return "\n\n".join(paragraphs)


def _cells(run: ListedRun, *, is_sweep: bool) -> list[str]:
    return [
        f"  {run.name}" if run.sweep else run.name,
        f"{run.date.astimezone():%Y-%m-%d %H:%M}",
        run.game or "-",
        run.model or "-",
        "(a sweep)" if is_sweep else run.verdict or "-",
        _lead_text(run),
        format_duration(run.compute_seconds),
        "" if run.sweep else _overrides_text(run),
        str(run.report or ""),
    ]


def _overrides_text(run: ListedRun) -> str:
    """Put the overrides on one line, without those that shape no result."""
    shaping = [override for override in run.overrides if not override.startswith(tuple(SITE_SECTIONS))]
    if is_numbered_name(run.source):  # it has that run's overrides too
        shaping.insert(0, f"from {run.source}:")
    return " ".join(" ".join(shaping).split())


def _lead_text(run: ListedRun) -> str:
    if run.lead is None:
        return "-"
    text = f"{run.lead:+.2f}"
    if run.lead_low is not None and run.lead_high is not None:
        text += f" ({format_interval((run.lead_low, run.lead_high))})"
    if run.lead_in != "return":
        text += f" in {run.lead_in}"
    return text
