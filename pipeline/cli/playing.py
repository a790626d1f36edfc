"""The commands `play`, `steer`, `record` and `prefer` let a person watch an agent, instruct it, play, or judge clips.

A command imports what is slow to load only when it runs, so that the others start quickly.

Each command's `Call` holds `--set`, where to print, and the *home*: the folder with the store of built artifacts. A
*checkpoint* is an artifact that holds a trained policy. An evaluation *world* is the game started from one fixed seed.
"""

import click

from pipeline.cli import options
from pipeline.cli.options import Call, command
from resources.errors import BadInput
from resources.files import user_path, write_atomically
from resources.runtime.progress import say
from resources.store.artifact import Artifact

_port_option = click.option(
    "--port", type=click.IntRange(0, 65_535), default=0, help="On loopback. Default: any free one."
)


@command()
@options.artifact_argument
@click.option("--output", "-o", "target", default="play.gif", show_default=True, help="The GIF to write.")
@click.option("--world", type=click.IntRange(0, 2**31), default=0, show_default=True, help="The evaluation world.")
@click.option("--max-steps", type=click.IntRange(1, 10_000), default=1000, show_default=True, help="Steps to show.")
@click.option("--experiment", "source", help="Take the evaluation and labeller settings from this file, preset or run.")
def play(call: Call, path: str, target: str, world: int, max_steps: int, source: str | None) -> None:
    """Make a GIF of the checkpoint at PATH, such as NAME:real/0, or of the player of the evaluation there."""
    from ops.evaluation.settings import VIDEO
    from pipeline.commands.evaluate import film_checkpoint

    gif_path = user_path(target, field="output")
    if gif_path.suffix.lower() != ".gif" or gif_path.is_dir():
        raise BadInput(f"--output: {gif_path} must name a .gif file.", file=gif_path, field="output")

    folder = call.find_artifact(path)
    home = call.home_around(Artifact.open(folder))
    video = film_checkpoint(folder, home, call.overrides, source, world, max_steps)
    write_atomically(gif_path, video.read_bytes(VIDEO))

    summary = video.manifest.summary
    outcome = f"{summary['player']} earned {summary['return']:.1f} in {summary['length']} steps ({summary['end']})"
    call.output.result({"path": gif_path, "artifact": video.path, **summary}, f"{outcome}: {gif_path}")


@command()
@click.argument("source", metavar="[EXPERIMENT|CHECKPOINT]", default="steering")
@_port_option
def steer(call: Call, source: str, port: int) -> None:
    """Watch a trained policy play in a web page, and type instructions to it."""
    from pipeline.commands.steer import steer_policy

    def announce(url: str) -> None:
        call.output.result({"url": url}, f"Steer at {url}\nPress Ctrl-C to stop.")

    steer_policy(source, call.home, call.overrides, port, announce)


@command()
@click.argument("source", metavar="[EXPERIMENT]", default="demo")
@click.option("--name", default="recorded", show_default=True, help="For dataset.imported and player.examples.")
@_port_option
def record(call: Call, source: str, name: str, port: int) -> None:
    """Play EXPERIMENT's game in a web page. Games become a dataset, and marked steps become examples."""
    options.require_safe_name(name)
    experiment = call.load_experiment(source)
    from pipeline.commands.record import record_games

    def announce(url: str) -> None:
        call.output.result({"url": url, "name": name}, f"Play at {url}\nCtrl-C saves the game and stops.")

    recording = record_games(experiment, name, call.home, port, announce)
    example_count = len(recording.examples.listed())
    say(f"Games for dataset.imported={name}: {recording.shard_count}. For player.examples: {example_count}.")


@command()
@click.argument("source", metavar="[EXPERIMENT]", required=False)
@_port_option
def prefer(call: Call, source: str | None, port: int) -> None:
    """Compare the pairs of clips that runs are waiting for, in a web page. EXPERIMENT shows only its own."""
    experiment = call.load_experiment(source) if source else None
    from pipeline.commands.prefer import collect_preferences

    def announce(url: str) -> None:
        call.output.result({"url": url}, f"Answer at {url}\nPress Ctrl-C to stop.")

    collect_preferences(experiment, call.home, port, announce)
