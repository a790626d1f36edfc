"""Commands that bring data in, take it out, show it and free it."""

import re
from pathlib import Path
from typing import Any, get_args

import click

from ops.display.text import table
from ops.policies.settings import Layout
from pipeline.cli import options
from pipeline.cli.options import Call, command
from pipeline.cli.output import comparison_table
from pipeline.experiments import load_experiment
from resources.files import user_path


@command("import", takes_set=False)
@click.argument("patterns", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--name", help="For dataset.imported. Files imported under a name again add shards. A bundle has its own."
)
@click.option(
    "--num-envs", type=options.COUNT, help="Environments that each file interleaves. Only where the data can't tell."
)
@click.option("--skip-bad", is_flag=True, help="Leave out bad files, and list them in the manifests.")
@click.option("--no-hidden-states", is_flag=True, help="Leave out the files' hidden states.")
@click.option("--no-replay", is_flag=True, help="Take Minari's episodes as stored, and never replay them in the game.")
@click.option(
    "--shard-steps", type=options.COUNT, default=262_144, show_default=True, help="About how many go in a shard."
)
@click.option(
    "--stats", type=options.PATH, help="For a checkpoint that reads hidden states, its hidden_state_stats.npz."
)
@click.option("--layout", type=click.Choice(get_args(Layout)), help="For a checkpoint whose shapes fit two layouts.")
def import_(
    call: Call,
    patterns: tuple[str, ...],
    name: str | None,
    no_hidden_states: bool,
    no_replay: bool,
    stats: Path | None,
    layout: Layout | None,
    **reading: Any,
) -> None:
    """Take in Minari datasets or NPZ files, by path or glob, one Orbax or .pth checkpoint, or a bundle."""
    from ops.data.imports.finding import find_files, kind_of
    from pipeline.commands import importing
    from resources.store.bundle_file import is_bundle

    if name is not None:
        options.require_safe_name(name)
    paths, place = find_files(patterns), call.home
    if any(map(is_bundle, paths)):
        _import_bundle(call, paths, name)
        return
    if name is None:
        raise click.UsageError("Missing option '--name'.")
    if "checkpoint" in (kinds := set(map(kind_of, paths))):
        if len(paths) > 1:
            raise click.UsageError(
                f"Import a checkpoint by itself, with its statistics in --stats. These are {len(paths)} things."
            )
        policy = importing.import_checkpoint(paths[0], name, place, stats, layout)
        about = policy.manifest.summary
        text = f"{name} is a {about['layout']} network for {about['environment'] or 'an unknown game'}: {policy.path}"
        if about["environment"] and not about["label_width"]:
            text += f"\nCollect from it with --set ppo.checkpoint={name} --set env.name={about['environment']}"
        call.output.result({"name": name, "paths": [policy.path], "steps": 0, "episodes": 0, **about}, text)
        return
    if stats or layout:
        raise click.UsageError("--stats and --layout are for a .pth checkpoint.")
    if len(kinds) > 1:
        raise click.UsageError("Import Minari datasets and NPZ files one kind at a time.")
    if no_replay and kinds != {"minari"}:
        raise click.UsageError("--no-replay is for Minari datasets.")
    if kinds == {"minari"}:
        shards, added, skipped = importing.import_minari(
            paths, name, place, reading["shard_steps"], replays=not no_replay
        )
    else:
        shards, added, skipped = importing.import_trajectories(
            paths, name, place, with_labels=not no_hidden_states, **reading
        )
    counts = ("steps", "episodes", "cut_episodes", "missing_labels")
    totals = {key: sum(int(shard.manifest.summary.get(key) or 0) for shard in shards) for key in counts}
    lines = [
        name + " has {steps:,} steps in {episodes:,} episodes, of which {cut_episodes:,} are cut.".format(**totals),
        f"Shards: {len(shards)}, with {added} new. Files left out: {len(skipped)}.",
        f"{totals['missing_labels']:,} steps have no hidden state, and are masked." if totals["missing_labels"] else "",
        f"Use it with --set dataset.imported={name} {_naming_the_game(shards[0].manifest.settings)}",
    ]
    left_out = [{"path": error.file, "problem": error.problem} for error in skipped]
    document = {
        "name": name,
        "paths": [shard.path for shard in shards],
        **totals,
        "new_shards": added,
        "skipped": left_out,
    }
    call.output.result(document, "\n".join(filter(None, lines)))


def _import_bundle(call: Call, paths: list[Path], name: str | None) -> None:
    from pipeline.commands.bundles.unpacking import import_bundle

    if len(paths) > 1:
        raise click.UsageError(f"Import a bundle by itself. These are {len(paths)} things.")
    found = import_bundle(paths[0], call.home, name)
    lines = [
        f"Took in {found.artifacts} artifacts, with {found.added} new. Its experiment is {found.experiment}",
        *(f"Report: {report}" for report in found.reports),
        f"Its code has not been run. Read it before you use it: {', '.join(map(str, found.code))}" * bool(found.code),
    ]
    call.output.result(found._asdict(), "\n".join(filter(None, lines)))


def _naming_the_game(recipe: dict[str, Any]) -> str:
    game, limit = recipe["environment"], recipe.get("other_game", {}).get("time_limit")
    named = f"--set env.name={'GAME' if ' ' in game else game}" + (f" --set env.time_limit={limit}" if limit else "")
    return named + f", where GAME is the id or the factory of {game}." * (" " in game)


@command(takes_set=False)
@click.argument("name")
def remove_import(call: Call, name: str) -> None:
    """Take an import out of use, so that its name is free and `gc` can delete it."""
    from pipeline.commands import importing

    paths = importing.remove_import(name, call.home)
    text = f"Set {len(paths)} artifacts of {name} aside. `craftline gc --delete` frees those that nothing else needs."
    call.output.result({"name": name, "set_aside": paths}, text)


@command()
@options.sources
@click.option("--format", "form", type=click.Choice(["minari", "npz", "parquet"], case_sensitive=False), required=True)
@click.option(
    "--output", "-o", "folder", type=options.PATH, required=True, help="A new folder. For Minari, as in DIR/mine-v0."
)
def export(call: Call, sources: tuple[str, ...], form: str, folder: Path) -> None:
    """Write a dataset for other tools. SOURCE is an experiment, an import's name or a shard's folder."""
    from pipeline.commands.export import export_shards, minari_place
    from pipeline.commands.shards import find_shards

    views = find_shards(sources, call.home, call.overrides)
    folder = user_path(folder, field="output")
    if form == "minari" and not re.fullmatch(r"[\w-]+-v[0-9]+", folder.name):
        folder /= "craftline-v0"  # Minari finds a dataset by such a name
    export_shards(views, form, folder)
    steps = sum(view.shard.steps for view in views)
    episodes = sum(len(view.shard) for view in views)
    root, dataset = minari_place(folder)
    hint = f"\nWith MINARI_DATASETS_PATH={root}: minari.load_dataset({dataset!r})" * (form == "minari")
    document = {"format": form, "path": folder, "steps": steps, "episodes": episodes}
    call.output.result(document, f"Wrote {steps:,} steps in {episodes:,} episodes to {folder}{hint}")


@command()
@options.sources
@click.option("--episodes", metavar="RANGE", help="Those to show, as in 0-4,12. Default: five, from worst to best.")
@click.option("--max-steps", type=options.COUNT, default=1000, show_default=True, help="Of each episode.")
@options.page
def inspect(call: Call, sources: tuple[str, ...], episodes: str | None, max_steps: int, page: Path | None) -> None:
    """Summarise a dataset, and write a viewer of its episodes. SOURCE is as for `export`."""
    from pipeline.commands.shards import find_shards

    views = find_shards(sources, call.home, call.overrides)

    from ops.data.viewer.viewer import choose_episodes, summarise_dataset, summary_rows, viewer_page

    numbers = choose_episodes(views, episodes)
    summary = summarise_dataset(views)
    page = call.write_page(viewer_page(views, summary, numbers, max_steps), page, "episodes", *sources)
    first, *rows = summary_rows(summary)
    call.output.result(summary | {"page": page}, f"{table(first, rows)}\n\nViewer: {page}")


@command()
@options.sources
@click.option("--experiment", "settings_from", help="Evaluate checkpoints with this one's settings and labeller.")
@options.page
def compare(call: Call, sources: tuple[str, ...], settings_from: str | None, page: Path | None) -> None:
    """Compare each with the first. SOURCE is an experiment, a sweep or a checkpoint's folder."""
    from ops.report.comparison_page import comparison_page
    from pipeline.commands.compare import comparison_of

    found = comparison_of(sources, call.home, call.overrides, settings_from)
    page = call.write_page(comparison_page(found), page, "comparison", *sources)
    call.output.result(found | {"page": page}, f"{comparison_table(found)}\n\nPage: {page}")


@command(takes_set=False)
@click.argument("keep", metavar="[EXPERIMENT]...", nargs=-1)
@click.option("--delete", is_flag=True, help="Delete what is listed.")
@click.option(
    "--forget", multiple=True, metavar="NAME", help="Stop keeping this experiment, sweep or file. Repeatable."
)
@click.option("--unregister", is_flag=True, help="Also let go of registered models that have no alias in MLflow.")
def gc(call: Call, keep: tuple[str, ...], delete: bool, forget: tuple[str, ...], unregister: bool) -> None:
    """List what no experiment, import, registered model or running job needs.

    Each file that has run here keeps its own plan, and its last with --set. So does each EXPERIMENT.
    """
    from pipeline.commands.gc import collect

    found = collect(call.home, list(map(load_experiment, keep)), forget=forget, unregister=unregister, delete=delete)
    total = sum(item.bytes for item in found.garbage)
    rows = [
        (item.kind, f"{item.bytes / 1e6:,.2f}", str(item.path), ", ".join(found.owners[item.path]) or "no experiment")
        for item in found.garbage
    ]
    outcome = "Freed {:,.1f} MB, in {} folders." if delete else "--delete would free {:,.1f} MB, in {} folders."
    lines = [
        table(("what", "MB", "path", "planned by"), rows) + "\n" if rows else "",
        f"Keeping what these last planned: {', '.join(found.kept_experiments) or 'no experiment'}.",
        outcome.format(total / 1e6, len(rows)) if rows else "There is nothing to free.",
        f"Models to unregister: {', '.join(found.unregistered)}." if found.unregistered else "",
        f"Registered models alone hold {found.held_by_models / 1e6:,.1f} MB. See --unregister."
        * bool(found.held_by_models),
    ]
    listed = [item._asdict() | {"owners": found.owners[item.path]} for item in found.garbage]
    document = {key: value for key, value in vars(found).items() if key != "owners"}
    document |= {"garbage": listed, "bytes": total, "deleted": delete}
    call.output.result(document, "\n".join(filter(None, lines)))
