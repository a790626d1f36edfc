"""Commands for watching an agent play, for playing by hand, and for comparing clips."""

from pathlib import Path

import click

from pipeline.cli import options
from pipeline.cli.artifacts import home_around
from pipeline.cli.output import Output
from pipeline.experiments import load_experiment
from resources.errors import BadInput
from resources.files import user_path, write_atomically
from resources.home.layout import Home
from resources.runtime.progress import say
from resources.store.artifact import Artifact


@click.command()
@click.argument("path", type=click.Path(path_type=Path, readable=False))
@click.option("--output", "-o", "target", default="play.gif", show_default=True, help="The GIF to write.")
@click.option("--world", type=click.IntRange(0, 2**31), default=0, show_default=True, help="The evaluation world.")
@click.option("--max-steps", type=click.IntRange(1, 10_000), default=1000, show_default=True, help="Steps to show.")
@click.option("--experiment", "source", help="Take the evaluation and labeller settings from this file or preset.")
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def play(
    output: Output,
    path: Path,
    target: str,
    world: int,
    max_steps: int,
    source: str | None,
    home: Path | None,
    overrides: tuple[str, ...],
) -> None:
    """Make a GIF of the checkpoint at PATH, or of the player of the evaluation there."""
    from ops.evaluation.settings import VIDEO
    from pipeline.commands.evaluate import film

    file = user_path(target, field="output")
    if file.suffix.lower() != ".gif" or file.is_dir():
        raise BadInput(f"--output: {file} must name a .gif file.", file=file, field="output")
    video = film(path, home_around(Artifact.open(path), home), overrides, source, world, max_steps)
    write_atomically(file, video.read_bytes(VIDEO))
    played = video.manifest.summary
    text = f"{played['player']} earned {played['return']:.1f} in {played['length']} steps ({played['end']}): {file}"
    output.result({"path": file, "artifact": video.path, **played}, text)


@click.command()
@click.argument("source", metavar="[EXPERIMENT]", default="demo")
@click.option("--name", default="recorded", show_default=True, help="For dataset.imported and player.examples.")
@click.option("--port", type=click.IntRange(0, 65_535), default=0, help="On loopback. Default: any free one.")
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def record(output: Output, source: str, name: str, port: int, home: Path | None, overrides: tuple[str, ...]) -> None:
    """Play EXPERIMENT's game in a web page. Games become a dataset, and marked steps become examples."""
    options.require_safe_name(name)
    experiment = load_experiment(source, overrides)
    from pipeline.commands.record import record_games

    def announce(url: str) -> None:
        output.result({"url": url, "name": name}, f"Play at {url}\nCtrl-C saves the game and stops.")

    recording = record_games(experiment, name, Home.at(home), port, announce)
    say(f"Games for dataset.imported={name}: {recording.shards}. For player.examples: {recording.example_count}.")


@click.command()
@click.argument("source", metavar="[EXPERIMENT]", required=False)
@click.option("--port", type=click.IntRange(0, 65_535), default=0, help="On loopback. Default: any free one.")
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def prefer(output: Output, source: str | None, port: int, home: Path | None, overrides: tuple[str, ...]) -> None:
    """Compare the pairs of clips that runs are waiting for, in a web page. EXPERIMENT shows only its own."""
    experiment = load_experiment(source, overrides) if source else None
    from pipeline.commands.prefer import collect_preferences

    def announce(url: str) -> None:
        output.result({"url": url}, f"Answer at {url}\nPress Ctrl-C to stop.")

    collect_preferences(experiment, Home.at(home), port, announce)


COMMANDS = (play, record, prefer)
