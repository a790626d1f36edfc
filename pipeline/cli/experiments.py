"""Commands that take an experiment."""

from dataclasses import asdict
from pathlib import Path

import click
import yaml

from ops.report.settings import PAGE
from pipeline import running
from pipeline.cli import options
from pipeline.cli.output import Output
from pipeline.cli.tables import needs_line, results_table, states_table, tally
from pipeline.experiments import load_experiment
from pipeline.starter import write_starter
from pipeline.ui import serve_ui
from resources.home import DEFAULT_MLFLOW_PORT, Home

_PORT = click.IntRange(1, 65_535)


@click.command()
@options.experiment
@click.option("--until", metavar="ASSET", help="Build only this asset and what it needs.")
@click.option("--dry-run", is_flag=True, help="Say what would be built, and build nothing.")
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def run(
    output: Output, source: str, until: str | None, dry_run: bool, home: Path | None, overrides: tuple[str, ...]
) -> int:
    """Build what is missing. EXPERIMENT is a file or a preset."""
    experiment = load_experiment(source, overrides)
    if dry_run:
        result, needs = running.dry_run(experiment, home, until=until)
        text = f"{states_table(result.assets)}\n\n{tally(result.assets)}\n{needs_line(needs)}{_report_line(result)}"
        output.result(asdict(result) | {"needs": asdict(needs)}, text)
        return 0
    try:
        result = running.materialize(experiment, home, until=until)
    except running.RunFailed as error:
        if not output.as_json:
            output.result(None, tally(error.result.assets))
        return output.failure(error, asdict(error.result))
    summary = result.summary
    parts = [tally(result.assets), results_table(summary) if summary else states_table(result.assets)]
    output.result(asdict(result), "\n\n".join(parts) + _report_line(result))
    return 0


@click.command()
@options.experiment
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def status(output: Output, source: str, home: Path | None, overrides: tuple[str, ...]) -> None:
    """Show what is fresh, missing or stale, and why."""
    _show_states(output, running.status(load_experiment(source, overrides), home))


@click.command()
@options.experiment
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def config(output: Output, source: str, home: Path | None, overrides: tuple[str, ...]) -> None:
    """Print the resolved settings."""
    settings = load_experiment(source, overrides).model_dump(mode="json")
    output.result(settings, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).rstrip())


@click.command()
@click.argument("preset", default="demo")
@click.option(
    "--output",
    "-o",
    "path",
    type=click.Path(path_type=Path),
    default="experiment.yaml",
    show_default=True,
    help="The file to write. It is never overwritten.",
)
@options.as_json
@click.pass_obj
def init(output: Output, preset: str, path: Path) -> None:
    """Write a commented experiment file, starting from PRESET."""
    write_starter(preset, path)
    output.result({"path": path.resolve()}, f"Wrote {path}. Edit it, then: craftline run {path}")


@click.command()
@options.experiment
@click.option("--port", type=_PORT, default=3000, show_default=True, help="Dagster's port.")
@click.option("--mlflow-port", type=_PORT, default=DEFAULT_MLFLOW_PORT, show_default=True, help="MLflow's port.")
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def ui(output: Output, source: str, port: int, mlflow_port: int, home: Path | None, overrides: tuple[str, ...]) -> None:
    """Start Dagster's UI and daemon, and MLflow's UI, on loopback."""

    def announce(addresses: dict[str, str]) -> None:
        lines = [f"{name:8}{address}" for name, address in addresses.items()]
        output.result(addresses, "\n".join([*lines, "Press Ctrl-C to stop."]))

    serve_ui(source, Home.at(home), overrides, (port, mlflow_port), announce)


@click.command()
@options.experiment
@click.option("--port", type=click.IntRange(0, 65_535), default=5000, show_default=True, help="0 takes a free one.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Beyond loopback, set CRAFTLINE_TOKEN too.")
@click.option("--no-token", is_flag=True, help="Listen beyond loopback without a token, open to all who can reach it.")
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def serve(
    output: Output, source: str, port: int, host: str, no_token: bool, home: Path | None, overrides: tuple[str, ...]
) -> None:
    """Serve the experiment's labeller over HTTP."""
    from pipeline.server.serving import serve_labeller

    def announce(url: str) -> None:
        output.result({"url": url}, f"Listening on {url}. Press Ctrl-C to stop.")

    serve_labeller(load_experiment(source, overrides), Home.at(home), host, port, announce, needs_token=not no_token)


def _show_states(output: Output, result: running.Result) -> None:
    output.result(asdict(result), f"{states_table(result.assets)}\n\n{tally(result.assets)}{_report_line(result)}")


def _report_line(result: running.Result) -> str:
    return f"\nReport: {result.report / PAGE}" if result.report else ""


COMMANDS = (run, status, config, init, ui, serve)
