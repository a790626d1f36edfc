"""These commands ask why a policy acts as it does, and get a result ready for a paper.

They are `examine`, `results`, `plots`, `methods` and `bundle`. Each imports its work only when it runs.

Each command's `Call` holds `--set`, where to print, and the *home*: the folder with the store of built artifacts. A
*checkpoint* is an artifact that holds a trained policy, and a *player* is an agent that was evaluated.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from assets.settings import Experiment
from ops.display.names import DisplayNames, parse_names
from ops.display.text import number, table
from pipeline.cli import options
from pipeline.cli.options import Call, command
from resources.errors import BadInput
from resources.files import user_path, write_atomically
from resources.store.artifact import Artifact

if TYPE_CHECKING:
    import polars as pl

    from ops.report.examination import Examination

_FORMAT_BY_SUFFIX = {".csv": "csv", ".parquet": "parquet", ".md": "markdown", ".tex": "latex"}
_METHODS_FORMAT_BY_SUFFIX = {".md": "markdown", ".tex": "latex", ".bib": "bibtex"}
_LIKELIEST_ACTIONS = 3  # that the terminal shows for a state

_names_option = click.option(
    "--name",
    "names",
    multiple=True,
    metavar="ARM=TEXT",
    callback=lambda context, option, assignments: parse_names(assignments),
    help="What to call an arm or a condition, as in real=Ours. Repeatable.",
)


@command()
@options.artifact_argument
@click.argument("source", metavar="[SOURCE]", required=False)
@click.option("--episode", type=click.IntRange(min=0), default=0, show_default=True, help="As `inspect` numbers them.")
@click.option("--steps", metavar="RANGE", help="Of the episode, or rows of the file, as in 0-4,12. Default: five.")
@click.option("--edit", "edits", multiple=True, metavar="NAME=VALUE", help="As in health=1 or zombie=left. Repeatable.")
@options.page_option
def examine(
    call: Call,
    path: str,
    source: str | None,
    episode: int,
    steps: str | None,
    edits: tuple[str, ...],
    page: Path | None,
) -> None:
    """Show the value and action probabilities of the checkpoint at PATH, such as NAME:real/0, on chosen states.

    SOURCE is an experiment, a recording or import, a shard's folder or a .npy file. The default is its own dataset.
    """
    from pipeline.commands.examine import examine_checkpoint

    folder = call.find_artifact(path)
    checkpoint = Artifact.open(folder)
    home = call.home_around(checkpoint)
    examination, html = examine_checkpoint(folder, source, home, call.overrides, episode, steps, edits)

    call_in_that_home = Call(call.output, home.root, ())
    page = call_in_that_home.write_page(html, page, "examination", checkpoint.manifest.fingerprint)
    call.output.result({**examination, "page": page}, f"{_examination_table(examination)}\n\nPage: {page}")


def _examination_table(examination: "Examination") -> str:
    rows = []
    for state in examination["states"]:
        for case, output in state["cases"].items():
            actions = _likeliest_actions(output["probabilities"])
            rows.append((state["state"], case, number(output["value"]), f"{output['moved']:.1%}", actions))
    state_count = len(examination["states"])
    if state_count > 1:
        for case, summary in examination["summary"].items():
            actions = _likeliest_actions(summary["probabilities"])
            rows.append((f"mean of {state_count}", case, number(summary["value"]), f"{summary['moved']:.1%}", actions))
    return table(("state", "edited", "value", "probability moved", "most likely"), rows)


def _likeliest_actions(probabilities: dict[str, float]) -> str:
    by_probability = sorted(probabilities, key=lambda action: -probabilities[action])
    return ", ".join(f"{action} {probabilities[action]:.0%}" for action in by_probability[:_LIKELIEST_ACTIONS])


@command("results")
@click.argument("sources", metavar="[EXPERIMENT]...", nargs=-1)
@click.option("--over-seeds", is_flag=True, help="List the evaluations, with each player's training seeds merged.")
@click.option("--each-seed", is_flag=True, help="List the evaluations, one in each row.")
@click.option("--columns", metavar="A,B", help="These alone, or `all`. Default: all in CSV and Parquet, else a few.")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(_FORMAT_BY_SUFFIX.values(), case_sensitive=False),
    help="Default: as --output ends.",
)
@click.option("--output", "-o", "file", type=options.PATH, help="A .csv, .parquet, .md or .tex file to write.")
@_names_option
def show_results(
    call: Call,
    sources: tuple[str, ...],
    over_seeds: bool,
    each_seed: bool,
    columns: str | None,
    file_format: str | None,
    file: Path | None,
    names: dict[str, str],
) -> None:
    """Give each EXPERIMENT's table for a paper: returns, `real` minus each control, and the verdict.

    With no EXPERIMENT, or as CSV, Parquet or JSON, list the evaluations instead, with their settings and fingerprints.
    """
    from ops.report.tidy import in_brief, with_display_names, with_leads_in_words
    from pipeline.commands.paper import display_names, has_paper_table
    from pipeline.commands.results import results, select_columns

    if file:
        file = user_path(file, field="output")
        file_format = _format_of_file(file, file_format, _FORMAT_BY_SUFFIX)
    elif file_format == "parquet":
        raise click.UsageError("Parquet needs --output.")
    if call.overrides and not sources:
        raise click.UsageError("--set needs an experiment.")
    if over_seeds and each_seed:
        raise click.UsageError("Pass --over-seeds or --each-seed, and not both.")

    experiments = [call.load_experiment(source) for source in sources]
    is_for_a_program = file_format in ("csv", "parquet") or (file is None and call.output.as_json)
    asks_for_a_list = is_for_a_program or over_seeds or each_seed or columns is not None
    if experiments and not asks_for_a_list and all(map(has_paper_table, experiments)):
        _show_paper_table(call, experiments, display_names(names, experiments), file_format, file)
        return

    evaluations = results(call.named_home, *experiments, over_seeds=over_seeds)
    shown_names = display_names(names, experiments, more_known=[*evaluations["player"], *evaluations["condition"]])
    if columns not in (None, "all"):
        evaluations = select_columns(evaluations, [name.strip() for name in str(columns).split(",")])
    elif columns is None and not is_for_a_program:
        evaluations = with_leads_in_words(in_brief(evaluations), shown_names)
    _show_evaluations(call, with_display_names(evaluations, shown_names), file_format, file)


def _show_paper_table(
    call: Call, experiments: Sequence[Experiment], names: DisplayNames, file_format: str | None, file: Path | None
) -> None:
    from pipeline.commands.paper import table_of

    paper_table = table_of(experiments, call.home, names)
    text = {None: str(paper_table), "markdown": paper_table.markdown, "latex": paper_table.latex}[file_format]
    if file:
        write_atomically(file, text.encode())
        row_count = sum(len(part.rows) for part in paper_table.parts)
        call.output.result({"path": file, "rows": row_count}, f"Wrote {row_count:,} rows to {file}")
    else:
        call.output.result(None, text.rstrip())


def _show_evaluations(call: Call, evaluations: "pl.DataFrame", file_format: str | None, file: Path | None) -> None:
    from pipeline.commands.results import encode_table

    if file and file_format:
        write_atomically(file, encode_table(evaluations, file_format))
        call.output.result({"path": file, "rows": len(evaluations)}, f"Wrote {len(evaluations):,} rows to {file}")
    elif file_format:
        call.output.result(evaluations.to_dicts(), encode_table(evaluations, file_format).decode().rstrip())
    else:
        call.output.result(evaluations.to_dicts(), _evaluations_table(evaluations))


def _format_of_file(file: Path, stated_format: str | None, format_by_suffix: Mapping[str, str]) -> str:
    """Return the format that `--format` states, or else the one that the file's name ends in."""
    file_format = stated_format or format_by_suffix.get(file.suffix.lower())
    if file.is_dir() or file_format is None:
        problem = f"--output {file} must name a file that ends in {', '.join(format_by_suffix)}."
        raise BadInput(problem, file=file, field="output")
    return file_format


def _evaluations_table(evaluations: "pl.DataFrame") -> str:
    from ops.display.table_files import TextTable

    return "There are no evaluations." if evaluations.is_empty() else TextTable.of(evaluations).as_text().rstrip()


@command()
@options.sources_argument
@click.option("--output", "-o", "folder", type=options.PATH, default="plots", show_default=True, help="The folder.")
@click.option("--width", default="8.5in", show_default=True, help="As in 3.25in, 8.5cm or 241pt. Text keeps its size.")
@_names_option
def plots(call: Call, sources: tuple[str, ...], folder: Path, width: str, names: dict[str, str]) -> None:
    """Write each plot as PDF, SVG and PNG, with its numbers as CSV.

    An experiment or a report's folder gives the report's plots. A sweep, or several sources, give the comparison's.
    """
    from pipeline.commands.plots import draw_plots

    plots_by_name = draw_plots(sources, call.home, call.overrides, width=width, names=names)
    folder = user_path(folder, field="output")
    files = plots_by_name.save(folder)
    call.output.result({"plots": list(plots_by_name), "files": files}, f"Wrote {', '.join(plots_by_name)} to {folder}")


@command("methods")
@options.experiment_argument
@click.option(
    "--format",
    "file_format",
    type=click.Choice(_METHODS_FORMAT_BY_SUFFIX.values(), case_sensitive=False),
    help="Default: as --output ends, or else Markdown.",
)
@click.option("--output", "-o", "file", type=options.PATH, help="A .md or .tex file to write, or a .bib for its works.")
@_names_option
@click.option("--appendix", is_flag=True, help="Add the whole text of long settings, such as the prompt's template.")
def write_methods(
    call: Call, source: str, file_format: str | None, file: Path | None, names: dict[str, str], appendix: bool
) -> None:
    """Write a paper's methods section: settings, models, statistics, versions, hardware, compute and BibTeX."""
    from pipeline.commands.methods import methods

    if file:
        file = user_path(file, field="output")
        file_format = _format_of_file(file, file_format, _METHODS_FORMAT_BY_SUFFIX)

    document = methods(call.load_experiment(source), call.home.root, names=names, appendix=appendix).as_json()
    text = document[file_format or "markdown"]
    if file:
        write_atomically(file, text.encode())
        call.output.result({**document, "path": file}, f"Wrote {file}")
    else:
        call.output.result(document, text.rstrip())


@command()
@options.experiment_argument
@click.option(
    "--output", "-o", "file", type=options.PATH, help="A new file. Default: the experiment's name, with .zip."
)
def bundle(call: Call, source: str, file: Path | None) -> None:
    """Pack a result with all that made it, for `craftline import` in another home."""
    from pipeline.commands.bundles.packing import bundle_path, write_bundle

    experiment = call.load_experiment(source)
    home = call.home
    file = bundle_path(experiment, file)
    index = write_bundle(experiment, home, file)

    size = file.stat().st_size
    contents = f"{len(index.artifacts)} artifacts"
    if index.users_files:
        contents += f", and {len(index.users_files)} of your files"
    document = {"path": file, "bytes": size, "artifacts": len(index.artifacts), "files": index.users_files}
    call.output.result(document, f"Packed {contents}, in {size / 1e6:,.1f} MB: {file}")
