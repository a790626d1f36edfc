"""The commands `import`, `remove-import`, `export`, `inspect`, `compare` and `gc` move, show and free data.

A command imports what is slow to load only when it runs, so that the others start quickly.

The work is done in `pipeline.commands`, and this file parses the options and prints the results. Each command's `Call`
holds `--set`, where to print, and the *home*: the folder with the store of built artifacts. A *shard* is one piece of
the dataset, with a number of episodes. An episode is *cut* if its data stops before it ends. A *bundle* is a zip file
of an experiment with all its artifacts.
"""

import re
from collections.abc import Set
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import click

from ops.display.text import table
from ops.policies.settings import ImportedLayout
from pipeline.cli import options
from pipeline.cli.options import Call, command
from pipeline.cli.output import Output
from pipeline.experiments import load_experiment
from resources.files import user_path
from resources.home.layout import Home
from resources.store.artifact import Artifact

if TYPE_CHECKING:
    from pipeline.commands.gc import GarbageReport
    from pipeline.commands.importing import ImportResult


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
@click.option(
    "--layout", type=click.Choice(get_args(ImportedLayout)), help="For a checkpoint whose shapes fit two layouts."
)
def import_(
    call: Call,
    patterns: tuple[str, ...],
    name: str | None,
    num_envs: int | None,
    skip_bad: bool,
    no_hidden_states: bool,
    no_replay: bool,
    shard_steps: int,
    stats: Path | None,
    layout: ImportedLayout | None,
) -> None:
    """Take in Minari datasets or NPZ files, by path or glob, one Orbax or .pth checkpoint, or a bundle."""
    from ops.data.imports.finding import find_files, kind_of
    from pipeline.commands.importing import import_checkpoint, import_minari, import_npz
    from resources.store.bundle_file import is_bundle

    if name is not None:
        options.require_safe_name(name)
    paths = find_files(patterns)
    home = call.home

    if any(is_bundle(path) for path in paths):
        _import_bundle(call.output, paths, home, name)
        return
    if name is None:
        raise click.UsageError("Missing option '--name'.")

    kinds = {kind_of(path) for path in paths}
    if "checkpoint" in kinds:
        if len(paths) > 1:
            raise click.UsageError(
                f"Import a checkpoint by itself, with its statistics in --stats. These are {len(paths)} things."
            )
        _show_imported_checkpoint(call.output, name, import_checkpoint(paths[0], name, home, stats, layout))
        return

    _require_dataset_options(kinds, has_checkpoint_options=bool(stats or layout), no_replay=no_replay)
    if kinds == {"minari"}:
        result = import_minari(paths, name, home, shard_steps, replays=not no_replay)
    else:
        result = import_npz(
            paths,
            name,
            home,
            num_envs=num_envs,
            shard_steps=shard_steps,
            with_labels=not no_hidden_states,
            skip_bad=skip_bad,
        )
    _show_imported_dataset(call.output, name, result)


def _require_dataset_options(kinds: Set[str], *, has_checkpoint_options: bool, no_replay: bool) -> None:
    """Refuse datasets of several kinds at once, and options that are for another kind."""
    if has_checkpoint_options:
        raise click.UsageError("--stats and --layout are for a .pth checkpoint.")
    if len(kinds) > 1:
        raise click.UsageError("Import Minari datasets and NPZ files one kind at a time.")
    if no_replay and kinds != {"minari"}:
        raise click.UsageError("--no-replay is for Minari datasets.")


def _import_bundle(output: Output, paths: list[Path], home: Home, name: str | None) -> None:
    from pipeline.commands.bundles.unpacking import import_bundle

    if len(paths) > 1:
        raise click.UsageError(f"Import a bundle by itself. These are {len(paths)} things.")
    bundle = import_bundle(paths[0], home, name)

    lines = [f"Took in {bundle.artifacts} artifacts, with {bundle.added} new. Its experiment is {bundle.experiment}"]
    lines.append(f"Other commands know it as {bundle.run}.")
    lines += [f"Report: {report}" for report in bundle.reports]
    if bundle.code:
        lines.append(f"Its code has not been run. Read it before you use it: {', '.join(map(str, bundle.code))}")
    output.result(bundle._asdict(), "\n".join(lines))


def _show_imported_checkpoint(output: Output, name: str, policy: Artifact) -> None:
    summary = policy.manifest.summary
    environment = summary["environment"]
    text = f"{name} is a {summary['layout']} network for {environment or 'an unknown game'}: {policy.path}"
    if environment and not summary["label_width"]:
        text += f"\nCollect from it with --set ppo.checkpoint={name} --set env.name={environment}"
    output.result({"name": name, "paths": [policy.path], "steps": 0, "episodes": 0, **summary}, text)


def _show_imported_dataset(output: Output, name: str, result: "ImportResult") -> None:
    totals = {}
    for key in ("steps", "episodes", "cut_episodes", "missing_labels"):
        totals[key] = sum(int(shard.manifest.summary.get(key) or 0) for shard in result.shards)

    lines = [
        f"{name} has {totals['steps']:,} steps in {totals['episodes']:,} episodes, "
        f"of which {totals['cut_episodes']:,} are cut.",
        f"Shards: {len(result.shards)}, with {result.added} new. Files left out: {len(result.skipped)}.",
    ]
    if totals["missing_labels"]:
        lines.append(f"{totals['missing_labels']:,} steps have no hidden state, and are masked.")
    lines.append(f"Use it with --set dataset.imported={name} {_env_options_for(result.shards[0])}")

    document = {
        "name": name,
        "paths": [shard.path for shard in result.shards],
        **totals,
        "new_shards": result.added,
        "skipped": [{"path": error.file, "problem": error.problem} for error in result.skipped],
    }
    output.result(document, "\n".join(lines))


def _env_options_for(shard: Artifact) -> str:
    """Return the `--set` options that give an experiment the game of an imported shard."""
    recipe = shard.manifest.settings
    game = recipe["environment"]
    time_limit = recipe.get("other_game", {}).get("time_limit")
    has_id = " " not in game  # otherwise it is a description, such as `CartPole-v1 with TimeAwareObservation`

    text = f"--set env.name={game if has_id else 'GAME'}"
    if time_limit:
        text += f" --set env.time_limit={time_limit}"
    if not has_id:
        text += f", where GAME is the id or the factory of {game}."
    return text


@command(takes_set=False)
@click.argument("name")
def remove_import(call: Call, name: str) -> None:
    """Take an import out of use, so that its name is free and `gc` can delete it."""
    from pipeline.commands import importing

    paths = importing.remove_import(name, call.home)
    text = f"Set {len(paths)} artifacts of {name} aside. `craftline gc --delete` frees those that nothing else needs."
    call.output.result({"name": name, "set_aside": paths}, text)


@command()
@options.sources_argument
@click.option("--format", "form", type=click.Choice(["minari", "npz", "parquet"], case_sensitive=False), required=True)
@click.option(
    "--output", "-o", "folder", type=options.PATH, required=True, help="A new folder. For Minari, as in DIR/mine-v0."
)
def export(call: Call, sources: tuple[str, ...], form: str, folder: Path) -> None:
    """Write a dataset for other tools. SOURCE is an experiment, an import's name or a shard's folder."""
    from pipeline.commands.export import export_shards, minari_location
    from pipeline.commands.shards import find_shards

    views = find_shards(sources, call.home, call.overrides)
    folder = user_path(folder, field="output")
    if form == "minari" and not re.fullmatch(r"[\w-]+-v[0-9]+", folder.name):
        folder /= "craftline-v0"  # Minari finds a dataset by such a name
    export_shards(views, form, folder)

    steps = sum(view.shard.steps for view in views)
    episodes = sum(len(view.shard) for view in views)
    text = f"Wrote {steps:,} steps in {episodes:,} episodes to {folder}"
    if form == "minari":
        root, dataset_id = minari_location(folder)
        text += f"\nWith MINARI_DATASETS_PATH={root}: minari.load_dataset({dataset_id!r})"
    call.output.result({"format": form, "path": folder, "steps": steps, "episodes": episodes}, text)


@command()
@options.sources_argument
@click.option("--episodes", metavar="RANGE", help="Those to show, as in 0-4,12. Default: five, from worst to best.")
@click.option("--max-steps", type=options.COUNT, default=1000, show_default=True, help="Of each episode.")
@options.page_option
def inspect(call: Call, sources: tuple[str, ...], episodes: str | None, max_steps: int, page: Path | None) -> None:
    """Summarise a dataset, and write a viewer of its episodes. SOURCE is as for `export`."""
    from pipeline.commands.shards import find_shards

    views = find_shards(sources, call.home, call.overrides)

    from ops.data.viewer.viewer import choose_episodes, summarise_dataset, summary_rows, viewer_page

    numbers = choose_episodes(views, episodes)
    summary = summarise_dataset(views)
    page = call.write_page(viewer_page(views, summary, numbers, max_steps), page, "episodes", *sources)

    header, *rows = summary_rows(summary)
    call.output.result({**summary, "page": page}, f"{table(header, rows)}\n\nViewer: {page}")


@command()
@options.sources_argument
@click.option("--experiment", "settings_from", help="Evaluate checkpoints with this one's settings and labeller.")
@options.page_option
def compare(call: Call, sources: tuple[str, ...], settings_from: str | None, page: Path | None) -> None:
    """Compare each with the first. SOURCE is an experiment, a sweep, a run or a checkpoint."""
    from ops.report.comparison_page import comparison_page
    from ops.report.comparison_text import comparison_table
    from pipeline.commands.compare import compare_sources

    comparison = compare_sources(sources, call.home, call.overrides, settings_from)
    page = call.write_page(comparison_page(comparison), page, "comparison", *sources)
    call.output.result({**comparison, "page": page}, f"{comparison_table(comparison)}\n\nPage: {page}")


@command(takes_set=False)
@click.argument("keep", metavar="[EXPERIMENT]...", nargs=-1)
@click.option("--delete", is_flag=True, help="Delete what is listed.")
@click.option(
    "--forget", multiple=True, metavar="NAME", help="Stop keeping this experiment, sweep, file or run. Repeatable."
)
@click.option("--unregister", is_flag=True, help="Also let go of registered models that have no alias in MLflow.")
def gc(call: Call, keep: tuple[str, ...], delete: bool, forget: tuple[str, ...], unregister: bool) -> None:
    """List what no experiment, import, registered model or running job needs.

    Each file that has run here keeps its own plan, and its last with --set. So does each EXPERIMENT.
    """
    from pipeline.commands.gc import collect_garbage

    home = call.home
    kept_experiments = [load_experiment(source, home=home.root) for source in keep]
    report = collect_garbage(home, kept_experiments, forget=forget, unregister=unregister, delete=delete)

    document = {
        "garbage": [{**item._asdict(), "owners": report.planned_by[item.path]} for item in report.garbage],
        "kept_experiments": report.kept_experiments,
        "runs_losing_reports": report.runs_losing_reports,
        "unregistered": report.unregistered,
        "held_by_models": report.held_by_models,
        "bytes": report.total_bytes,
        "deleted": delete,
    }
    call.output.result(document, _garbage_text(report, was_deleted=delete))


def _garbage_text(report: "GarbageReport", *, was_deleted: bool) -> str:
    rows = []
    for item in report.garbage:
        planned_by = ", ".join(report.planned_by[item.path]) or "no experiment"
        rows.append((item.kind, f"{item.bytes / 1e6:,.2f}", str(item.path), planned_by))

    lines = []
    if rows:
        lines.append(table(("what", "MB", "path", "planned by"), rows) + "\n")
    lines.append(f"Keeping what these last planned: {', '.join(report.kept_experiments) or 'no experiment'}.")

    amount = f"{report.total_bytes / 1e6:,.1f} MB, in {len(rows)} folders"
    if not rows:
        lines.append("There is nothing to free.")
    elif was_deleted:
        lines.append(f"Freed {amount}.")
    else:
        lines.append(f"--delete would free {amount}.")

    if report.runs_losing_reports:
        names = " ".join(report.runs_losing_reports)
        if was_deleted:
            lines.append(f"These runs have lost their reports, and `craftline run` builds each again: {names}")
        else:
            lines.append(f"Some runs would lose their reports. To keep them: craftline gc --delete {names}")
    if report.unregistered:
        lines.append(f"Models to unregister: {', '.join(report.unregistered)}.")
    if report.held_by_models:
        lines.append(f"Registered models alone hold {report.held_by_models / 1e6:,.1f} MB. See --unregister.")
    return "\n".join(lines)
