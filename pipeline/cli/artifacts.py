"""Commands that take a file, an artifact or the whole store."""

from contextlib import nullcontext
from pathlib import Path

import click

from ops.display.text import number, span, spread, table
from ops.policies.arms import player_of
from pipeline.cli import options
from pipeline.cli.options import Call, command
from resources.errors import CraftlineError
from resources.home.garbage import IRREPLACEABLE
from resources.store.artifact import Artifact
from resources.store.lineage import lineage
from resources.store.store import verify


@command("lineage", takes_set=False)
@click.argument("path", type=options.PATH)
def show_lineage(call: Call, path: Path) -> None:
    """List the artifact at PATH and everything that it was made from."""
    artifact = Artifact.open(path)
    ancestors = lineage(call.home_around(artifact).store, [artifact], with_starts=True)
    artifacts = [
        {
            **ref.model_dump(),
            "path": found.path if found else None,
            "inputs": [source.fingerprint for source in found.manifest.inputs] if found else [],
            "files": _source_files(found) if found else [],
        }
        for ref, found in ancestors
    ]
    rows = [
        (ref.name, ref.digest[:12], str(found.path) if found else "no longer in the store") for ref, found in ancestors
    ]
    files = (file for _, found in ancestors if found for file in _source_files(found))
    rows += dict.fromkeys(("imported file", file["sha256"][:12], file["path"]) for file in files)
    call.output.result({"artifacts": artifacts}, table(("artifact", "digest", "path"), rows))


@command("verify", takes_set=False)
@click.option("--repair", is_flag=True, help="Set damaged artifacts aside, for `run` to rebuild.")
def verify_store(call: Call, repair: bool) -> int:
    """Check every file in the store against its checksum."""
    place = call.home
    place.require_present()
    found = verify(place.store, repair=repair)
    damaged = [{"path": damage.file, "problem": damage.problem} for damage in found.damaged]
    document = {"checked": found.checked, "damaged": damaged, "set_aside": found.set_aside}
    if not damaged:
        call.output.result(document, f"Checked {found.checked} artifacts. Nothing is damaged.")
        return 0
    advice = (
        f"Set {len(found.set_aside)} of {found.checked} artifacts aside. `craftline run` rebuilds them."
        if repair
        else "Run `craftline verify --repair`, then `craftline run` to rebuild."
    )
    if any(
        Path(str(damage.file)).is_relative_to(place.store.path(asset, ""))
        for damage in found.damaged
        for asset in IRREPLACEABLE
    ):
        advice += " Imported and recorded data can't be rebuilt: it is kept in set-aside. Import its files again."
    lines = ["The store is damaged.", *(f"{damage.file} {damage.problem}." for damage in found.damaged), advice]
    return call.output.failure(CraftlineError("\n".join(lines), file=found.damaged[0].file), document)


@command(takes_home=False, takes_set=False)
@click.argument("file", type=options.PATH, metavar="FILE.npy")
def describe(call: Call, file: Path) -> None:
    """Decode one symbolic observation, or a stack of them."""
    from pipeline.commands.describe import describe_file

    scenes = describe_file(file)
    call.output.result(scenes, "\n\n".join(scene["text"] for scene in scenes))


@command()
@click.argument("path", type=options.PATH)
@click.option("--episodes", metavar="N", help="Short for --set evaluation.episodes=N.")
@click.option("--experiment", "source", help="Take the evaluation and labeller settings from this file or preset.")
@click.option("--server-url", help="Get labels from this label server, instead of loading the model.")
@click.option("--server", metavar="NAME", help="The same, from the address that this experiment's server published.")
def evaluate(
    call: Call, path: Path, episodes: str | None, source: str | None, server_url: str | None, server: str | None
) -> None:
    """Evaluate the checkpoint at PATH, of any study."""
    from ops.evaluation.comparison import Returns, difference_of, mean_of
    from ops.evaluation.results import Results, condition_of
    from pipeline.commands.evaluate import evaluate_checkpoint
    from pipeline.web.label_server.addresses import using_server

    overrides = [*call.overrides, *[f"evaluation.episodes={episodes}"] * (episodes is not None)]
    place = call.home_around(Artifact.open(path))
    if server and server_url:
        raise click.UsageError("Give --server or --server-url, not both.")
    with using_server(place, server) if server else nullcontext(server_url) as url:
        evaluation, *changed = evaluate_checkpoint(path, place, overrides, source, url)
    results = Results.read(evaluation)
    measures = results.measures()
    player = player_of(evaluation.manifest.partition)
    unchanged = Returns.of(player, {0: results}, is_one_policy=True)
    interval = mean_of(unchanged).interval
    rates = results.achievement_rates
    rows = [
        ("mean return", number(measures["mean"])),
        ("95% interval, over worlds", span(interval)),
        ("interquartile mean", number(measures["iqm"])),
        ("% of best", number(measures["percent_of_best"], ".1f")),
        ("score", number(measures["score"])),
        ("mean length", number(measures["mean_length"], ".0f")),
        ("cut episodes", str(measures["cut_episodes"])),
        *((name, f"{rate:.0%}") for name, rate in rates.items() if rate),
    ]
    document = {"path": evaluation.path, **measures, "interval": interval, "achievements": rates}
    parts = [table(("episodes", str(measures["episodes"])), rows)]
    if changed:
        conditions = {}
        for artifact in changed:
            under = Returns.of(player, {0: Results.read(artifact)}, is_one_policy=True)
            change = difference_of(under, unchanged).as_json()
            conditions[condition_of(artifact)] = {"path": artifact.path, **mean_of(under).as_json(), "change": change}
        document["conditions"] = conditions
        compared = [(name, spread(row), spread(row["change"])) for name, row in conditions.items()]
        parts.append(f"\n{table(('condition', 'mean return', 'change'), compared)}\n")
    call.output.result(document, "\n".join([*parts, f"Evaluation: {evaluation.path}"]))


def _source_files(artifact: Artifact) -> list[dict[str, str]]:
    """For an import, where each file was when it was read."""
    digests = [file["sha256"] for file in artifact.manifest.settings.get("files", ())]
    return [{"path": artifact.manifest.locations[digest], "sha256": digest} for digest in digests]


@command(takes_set=False)
@click.option("--fresh", is_flag=True, help="First move the present views to the home's old-views folder.")
def reindex(call: Call, fresh: bool) -> None:
    """Rebuild Dagster's and MLflow's views from the store alone."""
    from pipeline.commands.reindex import rebuild_views

    done = rebuild_views(call.home, fresh=fresh)
    call.output.result(
        done._asdict(), f"MLflow has {done.checkpoints} checkpoints, and Dagster {done.materialisations} artifacts."
    )
