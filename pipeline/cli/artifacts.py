"""The commands `lineage`, `verify`, `describe`, `evaluate` and `reindex` take a file, an artifact or the whole store.

A command imports what is slow to load only when it runs, so that the others start quickly.

An *artifact* is the folder that one partition of an asset leaves in the store, and its *manifest* records its checksums
and inputs. Each command's `Call` holds `--set`, where to print, and the *home*: the folder with the store of built
artifacts. A *player* is the agent that is evaluated. A *condition* is a change that a policy meets only in evaluation,
such as zeroed labels.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ops.display.text import format_estimate, format_interval, number, table
from ops.policies.arms import player_of
from pipeline.cli import options
from pipeline.cli.options import Call, command
from pipeline.cli.output import Output
from resources.errors import CraftlineError, Damage
from resources.home.garbage import IRREPLACEABLE
from resources.store.artifact import Artifact
from resources.store.lineage import Ancestor, lineage
from resources.store.store import ArtifactStore, verify

if TYPE_CHECKING:
    from ops.evaluation.comparison import Returns

_SHORT_DIGEST_LENGTH = 12


@command("lineage", takes_set=False)
@options.artifact_argument
def show_lineage(call: Call, path: str) -> None:
    """List the artifact at PATH, such as NAME:report, and everything that it was made from."""
    artifact = Artifact.open(call.find_artifact(path))
    ancestors = lineage(call.home_around(artifact).store, [artifact], with_starts=True)
    document = {"artifacts": [_ancestor_json(ancestor) for ancestor in ancestors]}
    call.output.result(document, _lineage_table(ancestors))


def _ancestor_json(ancestor: Ancestor) -> dict[str, Any]:
    ref, artifact = ancestor
    if artifact is None:
        return {**ref.model_dump(), "path": None, "inputs": [], "files": []}
    inputs = [input_ref.fingerprint for input_ref in artifact.manifest.inputs]
    return {**ref.model_dump(), "path": artifact.path, "inputs": inputs, "files": _imported_files(artifact)}


def _lineage_table(ancestors: Sequence[Ancestor]) -> str:
    """Return a table with a row for each artifact, and then one for each file that any was imported from."""
    artifact_rows = []
    file_rows = []
    for ref, artifact in ancestors:
        location = str(artifact.path) if artifact else "no longer in the store"
        artifact_rows.append((ref.name, ref.digest[:_SHORT_DIGEST_LENGTH], location))
        if artifact:
            for file in _imported_files(artifact):
                file_rows.append(("imported file", file["sha256"][:_SHORT_DIGEST_LENGTH], file["path"]))

    distinct_file_rows = dict.fromkeys(file_rows)  # neighbouring shards may have read the same file
    return table(("artifact", "digest", "path"), [*artifact_rows, *distinct_file_rows])


def _imported_files(artifact: Artifact) -> list[dict[str, str]]:
    """Return the digest of each file that an import read, and where it was then. Other artifacts have none."""
    digests = [file["sha256"] for file in artifact.manifest.settings.get("files", ())]
    return [{"path": artifact.manifest.locations[digest], "sha256": digest} for digest in digests]


@command("verify", takes_set=False)
@click.option("--repair", is_flag=True, help="Set damaged artifacts aside, for `run` to rebuild.")
def verify_store(call: Call, repair: bool) -> int:
    """Check every file in the store against its checksum."""
    home = call.home
    home.require_present()
    result = verify(home.store, repair=repair)
    document = {
        "checked": result.checked,
        "damaged": [{"path": damage.file, "problem": damage.problem} for damage in result.damaged],
        "set_aside": result.set_aside,
    }
    if not result.damaged:
        call.output.result(document, f"Checked {result.checked} artifacts. Nothing is damaged.")
        return 0

    if repair:
        advice = f"Set {len(result.set_aside)} of {result.checked} artifacts aside. `craftline run` rebuilds them."
    else:
        advice = "Run `craftline verify --repair`, then `craftline run` to rebuild."
    if any(_is_in_imported_data(damage, home.store) for damage in result.damaged):
        advice += " Imported and recorded data can't be rebuilt: it is kept in set-aside. Import its files again."

    lines = ["The store is damaged.", *(f"{damage.file} {damage.problem}." for damage in result.damaged), advice]
    return call.output.failure(CraftlineError("\n".join(lines), file=result.damaged[0].file), document)


def _is_in_imported_data(damage: Damage, store: ArtifactStore) -> bool:
    asset_folders = [store.path(asset, "") for asset in IRREPLACEABLE]
    return any(Path(str(damage.file)).is_relative_to(folder) for folder in asset_folders)


@command(takes_home=False, takes_set=False)
@click.argument("file", type=options.PATH, metavar="FILE.npy")
def describe(call: Call, file: Path) -> None:
    """Decode one symbolic observation, or a stack of them."""
    from pipeline.commands.describe import describe_file

    scenes = describe_file(file)
    call.output.result([scene.as_json() for scene in scenes], "\n\n".join(scene.text for scene in scenes))


@command()
@options.artifact_argument
@click.option("--episodes", metavar="N", help="Short for --set evaluation.episodes=N.")
@click.option("--experiment", "source", help="Take the evaluation and labeller settings from this file, preset or run.")
@click.option("--server-url", help="Get labels from this label server, instead of loading the model.")
@click.option("--server", metavar="NAME", help="The same, from the address that this experiment's server published.")
def evaluate(
    call: Call, path: str, episodes: str | None, source: str | None, server_url: str | None, server: str | None
) -> None:
    """Evaluate the checkpoint at PATH, such as NAME:real/0, of any study."""
    from pipeline.commands.evaluate import evaluate_checkpoint
    from pipeline.web.label_server.addresses import using_server

    overrides = list(call.overrides)
    if episodes is not None:
        overrides.append(f"evaluation.episodes={episodes}")
    folder = call.find_artifact(path)
    home = call.home_around(Artifact.open(folder))
    if server and server_url:
        raise click.UsageError("Give --server or --server-url, not both.")

    label_server = using_server(home, server) if server else nullcontext(server_url)
    with label_server as url:
        evaluation, *under_conditions = evaluate_checkpoint(folder, home, overrides, source, url)
    _show_evaluation(call.output, evaluation, under_conditions)


def _show_evaluation(output: Output, evaluation: Artifact, under_conditions: Sequence[Artifact]) -> None:
    """Print an evaluation's measures, and how the same player's return changes under each condition."""
    from ops.evaluation.comparison import Returns, mean_of
    from ops.evaluation.results import Results

    results = Results.read(evaluation)
    measures = results.measures()
    achievement_rates = results.achievement_rates
    player = player_of(evaluation.manifest.partition)
    returns = Returns.of(player, {0: results}, is_one_policy=True)
    interval = mean_of(returns).interval

    rows = [
        ("mean return", number(measures["mean"])),
        ("95% interval, over worlds", format_interval(interval)),
        ("interquartile mean", number(measures["iqm"])),
        ("% of the best possible return", number(measures["percent_of_best"], ".1f")),
        ("score", number(measures["score"])),
        ("mean length", number(measures["mean_length"], ".0f")),
        ("cut episodes", str(measures["cut_episodes"])),
    ]
    rows += [(name, f"{rate:.0%}") for name, rate in achievement_rates.items() if rate]
    text = table(("episodes", str(measures["episodes"])), rows) + "\n"
    document = {"path": evaluation.path, **measures, "interval": interval, "achievements": achievement_rates}

    if under_conditions:
        conditions = _conditions_json(player, returns, under_conditions)
        document["conditions"] = conditions
        condition_rows = [
            (name, format_estimate(entry), format_estimate(entry["change"])) for name, entry in conditions.items()
        ]
        text += "\n" + table(("condition", "mean return", "change"), condition_rows) + "\n\n"
    output.result(document, f"{text}Evaluation: {evaluation.path}")


def _conditions_json(player: str, usual_returns: "Returns", evaluations: Sequence[Artifact]) -> dict[str, Any]:
    """Return, by the name of each evaluation's condition, its mean return and the change from the usual one."""
    from ops.evaluation.comparison import Returns, difference_of, mean_of
    from ops.evaluation.results import Results, condition_of

    conditions = {}
    for evaluation in evaluations:
        returns = Returns.of(player, {0: Results.read(evaluation)}, is_one_policy=True)
        change = difference_of(returns, usual_returns).as_json()
        conditions[condition_of(evaluation)] = {"path": evaluation.path, **mean_of(returns).as_json(), "change": change}
    return conditions


@command(takes_set=False)
@click.option("--fresh", is_flag=True, help="First move the present views to the home's old-views folder.")
def reindex(call: Call, fresh: bool) -> None:
    """Rebuild Dagster's and MLflow's views from the store alone."""
    from pipeline.commands.reindex import rebuild_views

    counts = rebuild_views(call.home, fresh=fresh)
    text = f"MLflow has {counts.checkpoints} checkpoints, and Dagster {counts.materialisations} artifacts."
    call.output.result(counts._asdict(), text)
