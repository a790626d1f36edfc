"""Commands for asking why, and for putting a result in a paper."""

from pathlib import Path

import click

from ops.display.text import number, table
from pipeline.cli import options
from pipeline.cli.options import Call, command
from resources.errors import BadInput
from resources.files import user_path, write_atomically
from resources.store.artifact import Artifact

_FORMATS = {".csv": "csv", ".parquet": "parquet", ".md": "markdown", ".tex": "latex"}


@command()
@click.argument("path", type=options.PATH)
@click.argument("source", metavar="[SOURCE]", required=False)
@click.option("--episode", type=click.IntRange(min=0), default=0, show_default=True, help="As `inspect` numbers them.")
@click.option("--steps", metavar="RANGE", help="Of the episode, or rows of the file, as in 0-4,12. Default: five.")
@click.option("--edit", "edits", multiple=True, metavar="NAME=VALUE", help="As in health=1 or zombie=left. Repeatable.")
@options.page
def examine(
    call: Call,
    path: Path,
    source: str | None,
    episode: int,
    steps: str | None,
    edits: tuple[str, ...],
    page: Path | None,
) -> None:
    """Show the value and action probabilities of the checkpoint at PATH, on chosen states.

    SOURCE is an experiment, a recording or import, a shard's folder or a .npy file. The default is its own dataset.
    """
    from pipeline.commands.examine import examine_checkpoint

    home = call.home_around(checkpoint := Artifact.open(path))
    found, html = examine_checkpoint(path, source, home, call.overrides, episode, steps, edits)
    page = Call(call.output, home.root, ()).write_page(html, page, "examination", checkpoint.manifest.fingerprint)
    rows = []
    for state in found["states"]:
        for name, case in state["cases"].items():
            likely = sorted(case["probabilities"].items(), key=lambda entry: -entry[1])[:3]
            actions = ", ".join(f"{action} {chance:.0%}" for action, chance in likely)
            rows.append((state["state"], name, number(case["value"]), f"{case['moved']:.1%}", actions))
    text = table(("state", "edited", "value", "probability moved", "most likely"), rows)
    call.output.result(found | {"page": page}, f"{text}\n\nPage: {page}")


@command("results")
@click.argument("sources", metavar="[EXPERIMENT]...", nargs=-1)
@click.option("--over-seeds", is_flag=True, help="Merge each player's training seeds into one row.")
@click.option("--columns", metavar="A,B", help="These alone, or `all`. Default: all in CSV and Parquet, else a few.")
@click.option(
    "--format", "form", type=click.Choice(_FORMATS.values(), case_sensitive=False), help="Default: as --output ends."
)
@click.option("--output", "-o", "file", type=options.PATH, help="A .csv, .parquet, .md or .tex file to write.")
def show_results(
    call: Call, sources: tuple[str, ...], over_seeds: bool, columns: str | None, form: str | None, file: Path | None
) -> None:
    """Give one table of every evaluation in the home, or in each EXPERIMENT, with its settings and fingerprints."""
    from ops.display.table_files import cells
    from ops.report.tidy import in_brief
    from pipeline.commands.results import chosen_columns, encoded, results

    file = file and user_path(file, field="output")
    if file and (file.is_dir() or not (form := form or _FORMATS.get(file.suffix.lower()))):
        raise BadInput(
            f"--output {file} must name a file that ends in {', '.join(_FORMATS)}.", file=file, field="output"
        )
    if form == "parquet" and not file:
        raise click.UsageError("Parquet needs --output.")
    if call.overrides and not sources:
        raise click.UsageError("--set needs an experiment.")
    found = results(call.named_home, *map(call.experiment, sources), over_seeds=over_seeds)
    if columns not in (None, "all"):
        found = chosen_columns(found, [name.strip() for name in str(columns).split(",")])
    elif not columns and form not in ("csv", "parquet") and (form or not call.output.as_json):
        found = in_brief(found)
    if file:
        write_atomically(file, encoded(found, str(form)))
        call.output.result({"path": file, "rows": len(found)}, f"Wrote {len(found):,} rows to {file}")
        return
    header, *rows = cells(found)
    text = (
        encoded(found, form).decode().rstrip() if form else table(header, rows) if rows else "There are no evaluations."
    )
    call.output.result(found.to_dicts(), text)


@command()
@options.sources
@click.option("--output", "-o", "folder", type=options.PATH, default="plots", show_default=True, help="The folder.")
def plots(call: Call, sources: tuple[str, ...], folder: Path) -> None:
    """Write each plot as PDF, SVG and PNG, with its numbers as CSV.

    An experiment or a report's folder gives the report's plots. A sweep, or several sources, give the comparison's.
    """
    from pipeline.commands.plots import plots_of, write_plots

    drawn = plots_of(sources, call.home, call.overrides)
    files = write_plots(drawn, folder := user_path(folder, field="output"))
    call.output.result({"plots": list(drawn), "files": files}, f"Wrote {', '.join(drawn)} to {folder}")


@command()
@options.experiment
@click.option(
    "--output", "-o", "file", type=options.PATH, help="A new file. Default: the experiment's name, with .zip."
)
def bundle(call: Call, source: str, file: Path | None) -> None:
    """Pack a result with all that made it, for `craftline import` in another home."""
    from pipeline.commands.bundles.packing import write_bundle

    experiment = call.experiment(source)
    index = write_bundle(experiment, call.home, file := user_path(file or f"{experiment.name}.zip", field="output"))
    size = file.stat().st_size
    document = {"path": file, "bytes": size, "artifacts": len(index.artifacts), "files": index.users_files}
    own = f", and {len(index.users_files)} of your files" * bool(index.users_files)
    call.output.result(document, f"Packed {len(index.artifacts)} artifacts{own}, in {size / 1e6:,.1f} MB: {file}")
