"""The commands `run`, `status`, `config`, `init`, `ui` and `serve` each work on one experiment.

A command imports what is slow to load only when it runs, so that the others start quickly.

An *experiment* is a YAML file of settings, and `source` is its path, the name of a *preset*, which comes with
Craftline, or a run's name. Each command's `Call` holds `--set`, where to print, and the *home*: the folder with the
store of built artifacts. The *labeller* is the model whose hidden states the agents read.
"""

from dataclasses import asdict
from pathlib import Path

import click
import yaml

from assets.settings import Experiment
from pipeline.cli import options
from pipeline.cli.options import Call, command
from pipeline.cli.output import dry_run_output, show_run, states_text
from pipeline.commands.init import write_starter
from pipeline.commands.run import dry_run, materialize, status
from resources.home.layout import Home

_PORT = click.IntRange(1, 65_535)
_DEFAULT_LABEL_SERVER_PORT = 5000


@command()
@options.experiment_argument
@click.option("--until", metavar="ASSET", help="Build only this asset and what it needs.")
@click.option("--rebuild", multiple=True, metavar="ASSET", help="Set it aside and make it again, past the cache.")
@options.workers_option
@click.option("--dry-run", "is_dry_run", is_flag=True, help="Say what would be built, and build nothing.")
@click.option("--until-decided", is_flag=True, help="Add seeds and worlds in stages, until the verdict is definite.")
@click.option("--budget", metavar="TIME", help="With --until-decided, the most that its steps may take, as in 2h.")
def run(
    call: Call,
    source: str,
    until: str | None,
    rebuild: tuple[str, ...],
    is_dry_run: bool,
    until_decided: bool,
    budget: str | None,
) -> int:
    """Build what is missing. EXPERIMENT is a file, a preset or a run's name."""
    if budget is not None and not until_decided:
        raise click.UsageError("--budget needs --until-decided.")
    if until_decided and (until or rebuild):
        raise click.UsageError("--until-decided goes to the report. Leave out --until and --rebuild.")

    experiment = call.load_experiment(source)
    if until_decided:
        from pipeline.commands.deciding import at_stage, first_stage_of, run_until_decided

        if not is_dry_run:
            return show_run(call.output, run_until_decided(experiment, call.named_home, budget=budget))
        experiment = at_stage(experiment, first_stage_of(experiment))  # the later ones depend on its result

    if is_dry_run:
        result, needs = dry_run(experiment, call.named_home, until=until, rebuild=rebuild)
        document, text = dry_run_output(result, needs)
        call.output.result(document, text)
        return 0
    return show_run(call.output, materialize(experiment, call.named_home, until=until, rebuild=rebuild))


@command("status")
@options.experiment_argument
def show_status(call: Call, source: str) -> None:
    """Show what is fresh, missing or stale, and why."""
    result = status(call.load_experiment(source), call.named_home)
    call.output.result(asdict(result), states_text(result))


@command()
@options.experiment_argument
def config(call: Call, source: str) -> None:
    """Print the resolved settings."""
    settings = call.load_experiment(source).model_dump(mode="json")
    call.output.result(settings, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).rstrip())


@command(takes_home=False, takes_set=False)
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
def init(call: Call, preset: str, path: Path) -> None:
    """Write a commented experiment file, starting from PRESET."""
    write_starter(preset, path)
    call.output.result({"path": path.resolve()}, f"Wrote {path}. Edit it, then: craftline run {path}")


@command()
@options.experiment_argument
@click.option("--port", type=_PORT, default=3000, show_default=True, help="Dagster's port.")
@click.option("--mlflow-port", type=_PORT, default=5050, show_default=True, help="MLflow's port.")
@options.workers_option
def ui(call: Call, source: str, port: int, mlflow_port: int) -> None:
    """Start Dagster's UI and daemon, and MLflow's UI. Only the printed links let you in."""
    from pipeline.commands.ui import serve_ui

    def announce(addresses: dict[str, str]) -> None:
        lines = [f"{name:8}{address}" for name, address in addresses.items()]
        call.output.result(addresses, "\n".join([*lines, "Press Ctrl-C to stop."]))

    serve_ui(source, call.home, call.overrides, (port, mlflow_port), announce)


@command()
@options.experiment_argument
@click.option("--port", type=click.IntRange(0, 65_535), help="0 takes a free one. Default: 5000, or 0 in a job.")
@click.option("--host", help="Beyond loopback, set CRAFTLINE_TOKEN too. Default: 127.0.0.1, or a job's node.")
@click.option("--no-token", is_flag=True, help="Listen beyond loopback without a token, open to all who can reach it.")
@click.option(
    "--slurm", is_flag=True, help="Serve from a SLURM job with a token of its own, and return once it is ready."
)
def serve(call: Call, source: str, port: int | None, host: str | None, no_token: bool, slurm: bool) -> None:
    """Serve the experiment's labeller over HTTP."""
    experiment = call.load_experiment(source)
    home = call.home
    experiment.require_main_study("Only the main study has a labeller to serve.")
    if slurm:
        if no_token:
            raise click.UsageError("A job always has a token. Leave out --no-token.")
        _serve_from_slurm_job(call, experiment, home, host, port or 0)
        return

    from pipeline.web.label_server.server import serve_labeller

    def announce(url: str) -> None:
        call.output.result({"url": url}, f"Listening on {url}. Press Ctrl-C to stop.")

    if port is None:
        port = _DEFAULT_LABEL_SERVER_PORT
    serve_labeller(experiment, home, host or "127.0.0.1", port, announce, needs_token=not no_token)


def _serve_from_slurm_job(call: Call, experiment: Experiment, home: Home, host: str | None, port: int) -> None:
    from pipeline.commands.launch import launch_server

    url, job_id = launch_server(experiment, home, host, port)
    lines = [
        f"Job {job_id} serves at {url} until `scancel {job_id}`.",
        f"Use it: craftline evaluate PATH --server {experiment.name}",
    ]
    call.output.result({"url": url, "job": job_id}, "\n".join(lines))
