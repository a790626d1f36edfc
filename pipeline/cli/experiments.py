"""Commands that take an experiment."""

from dataclasses import asdict
from pathlib import Path

import click
import yaml

from pipeline.cli import options
from pipeline.cli.output import Output
from pipeline.cli.runs import foresight, show_run, states_text
from pipeline.commands import run as running
from pipeline.commands.init import write_starter
from pipeline.commands.ui import serve_ui
from pipeline.experiments import load_experiment
from resources.home.layout import DEFAULT_MLFLOW_PORT, Home

_PORT = click.IntRange(1, 65_535)


@click.command()
@options.experiment
@click.option("--until", metavar="ASSET", help="Build only this asset and what it needs.")
@click.option("--rebuild", multiple=True, metavar="ASSET", help="Set it aside and make it again, past the cache.")
@click.option("--dry-run", is_flag=True, help="Say what would be built, and build nothing.")
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def run(
    output: Output,
    source: str,
    until: str | None,
    rebuild: tuple[str, ...],
    dry_run: bool,
    home: Path | None,
    overrides: tuple[str, ...],
) -> int:
    """Build what is missing. EXPERIMENT is a file or a preset."""
    experiment = load_experiment(source, overrides)
    if dry_run:
        output.result(*foresight(*running.dry_run(experiment, home, until=until, rebuild=rebuild)))
        return 0
    return show_run(output, lambda: running.materialize(experiment, home, until=until, rebuild=rebuild))


@click.command()
@options.experiment
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def status(output: Output, source: str, home: Path | None, overrides: tuple[str, ...]) -> None:
    """Show what is fresh, missing or stale, and why."""
    result = running.status(load_experiment(source, overrides), home)
    output.result(asdict(result), states_text(result))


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
    """Start Dagster's UI and daemon, and MLflow's UI. Only the printed links let you in."""

    def announce(addresses: dict[str, str]) -> None:
        lines = [f"{name:8}{address}" for name, address in addresses.items()]
        output.result(addresses, "\n".join([*lines, "Press Ctrl-C to stop."]))

    serve_ui(source, Home.at(home), overrides, (port, mlflow_port), announce)


@click.command()
@options.experiment
@click.option("--port", type=click.IntRange(0, 65_535), help="0 takes a free one. Default: 5000, or 0 in a job.")
@click.option("--host", help="Beyond loopback, set CRAFTLINE_TOKEN too. Default: 127.0.0.1, or a job's node.")
@click.option("--no-token", is_flag=True, help="Listen beyond loopback without a token, open to all who can reach it.")
@click.option(
    "--slurm", is_flag=True, help="Serve from a SLURM job with a token of its own, and return once it is ready."
)
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def serve(
    output: Output,
    source: str,
    port: int | None,
    host: str | None,
    no_token: bool,
    slurm: bool,
    home: Path | None,
    overrides: tuple[str, ...],
) -> None:
    """Serve the experiment's labeller over HTTP."""
    experiment = load_experiment(source, overrides)
    place = Home.at(home)
    experiment.require_main_study("Only the main study has a labeller to serve.")
    if slurm:
        from pipeline.commands.launch import launch_server

        if no_token:
            raise click.UsageError("A job always has a token. Leave out --no-token.")
        url, job = launch_server(experiment, place, host, port or 0)
        usage = f"craftline evaluate PATH --server {experiment.name}"
        output.result({"url": url, "job": job}, f"Job {job} serves at {url} until `scancel {job}`.\nUse it: {usage}")
        return

    from pipeline.web.label_server.serving import serve_labeller

    def announce(url: str) -> None:
        output.result({"url": url}, f"Listening on {url}. Press Ctrl-C to stop.")

    port = 5000 if port is None else port
    serve_labeller(experiment, place, host or "127.0.0.1", port, announce, needs_token=not no_token)


COMMANDS = (run, status, config, init, ui, serve)
