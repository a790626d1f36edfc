"""`craftline plots` draws a report's plots again, or a comparison's, and writes them as files.

An *artifact* is the folder of one built partition of an asset, and a *report* is the artifact with a study's findings.
The *home* is the folder that holds the store of built artifacts, with Dagster's and MLflow's records. A *variant* is
one combination of the values that a sweep tries.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from assets.experiment.sweeps import variants_of
from assets.registry import KINDS
from assets.settings import Experiment
from ops.display.plot import PAGE_WIDTH, Plot, PlotStyle, parse_width
from ops.report.comparison_page import comparison_plots
from ops.report.settings import SUMMARY
from pipeline.addresses import find_artifact, names_an_artifact
from pipeline.commands.compare import compare_sources
from pipeline.commands.paper import display_names, names_in_partitions
from pipeline.commands.run import status
from pipeline.experiments import ExperimentLike, as_experiment, load_experiment
from resources.errors import BadInput
from resources.files import user_path, write_atomically
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.store import ArtifactStore


class Plots(dict[str, Plot]):
    """`Plots` are a result's plots by name. Each has a matplotlib `figure`, and its `numbers` as a Polars frame."""

    def save(self, folder: Path | str) -> list[Path]:
        """Write each plot as PDF, SVG, PNG and CSV, and return the paths. Nothing is written until all are drawn."""
        folder = user_path(folder, field="output")
        if folder.is_file():
            raise BadInput(f"--output {folder} is a file. Give a folder.", file=folder, field="output")

        contents = {}
        for name, plot in self.items():
            for suffix, content in plot.files().items():
                contents[folder / f"{name}.{suffix}"] = content

        for path, content in contents.items():
            write_atomically(path, content)
        return list(contents)

    def _repr_html_(self) -> str:
        return "".join(f'<p><code>{escape(name)}</code><br><img src="{plot}"></p>' for name, plot in self.items())


def plots(
    experiment: ExperimentLike,
    home: Path | str | None = None,
    *,
    width: float | str = PAGE_WIDTH,
    names: Mapping[str, str] | None = None,
) -> Plots:
    """Return the plots of a finished experiment's report, or those that compare a sweep's variants.

    `width` is in inches, or is a length such as "8.5cm" or "241pt". `names` are what to call arms and conditions, as in
    `{"real": "Ours"}`.
    """
    experiment = as_experiment(experiment, home)
    style = PlotStyle(parse_width(width), display_names(names, [experiment]))
    return _styled(_experiment_plots(experiment, Home.at(home)), style)


def draw_plots(
    sources: Sequence[str],
    home: Home,
    overrides: Sequence[str],
    *,
    width: float | str = PAGE_WIDTH,
    names: Mapping[str, str] | None = None,
) -> Plots:
    """Draw the plots of one experiment's report or one report's folder, or else those that compare all `sources`."""
    inches = parse_width(width)
    loaded = [
        source if names_an_artifact(source) else load_experiment(source, overrides, home=home.root)
        for source in sources
    ]
    experiments = [source for source in loaded if isinstance(source, Experiment)]
    if len(sources) > 1:
        comparison = compare_sources(loaded, home, overrides, settings_from=None)
        players = [result["player"] for result in comparison["results"]]
        return _styled(comparison_plots(comparison), PlotStyle(inches, display_names(names, experiments, players)))
    if experiments:
        return plots(experiments[0], home.root, width=inches, names=names)

    report_assets = [name for name, kind in KINDS.items() if kind.plots]
    report = Artifact.open(find_artifact(sources[0], home), *report_assets)
    known = names_in_partitions(ref.partition for ref in report.manifest.inputs)
    return _styled(_report_plots(report, home), PlotStyle(inches, display_names(names, [], known)))


def _styled(plots_by_name: Mapping[str, Plot], style: PlotStyle) -> Plots:
    return Plots({name: plot.styled(style) for name, plot in plots_by_name.items()})


def _experiment_plots(experiment: Experiment, home: Home) -> dict[str, Plot]:
    variants = variants_of(experiment)
    if len(variants) > 1:
        return comparison_plots(compare_sources([experiment], home, overrides=(), settings_from=None))

    report_folder = status(variants[0], home.root).report
    if report_folder is None:
        raise BadInput(f"{home.root} has no fresh report of {experiment.shown_name}. {experiment.source.advice_to_run}")
    return _report_plots(Artifact.open(report_folder), home)


def _report_plots(report: Artifact, home: Home) -> dict[str, Plot]:
    """Have the report's study draw its plots again, from its summary and its inputs."""
    plots_name = KINDS[report.manifest.asset].plots
    if plots_name is None:
        raise BadInput(f"{report.manifest.asset} declares no plots.", field="study")
    store = ArtifactStore.holding(report) or home.store

    def inputs(asset: str) -> list[Artifact]:
        refs = [ref for ref in report.manifest.inputs if ref.asset == asset]
        artifacts = []
        for ref in refs:
            artifact = store.find_build(ref)
            if artifact is None:
                raise BadInput(f"The {asset} behind {report.path} is gone. Run its experiment again.", file=report.path)
            artifacts.append(artifact)
        return artifacts

    plots_of = pkgutil.resolve_name(plots_name)
    return plots_of(report.read_json(SUMMARY), inputs)
