"""`craftline plots` draws a report's plots again, or a comparison's, and writes them as files.

An *artifact* is the folder of one built partition of an asset, and a *report* is the artifact with a study's findings.
The *home* is the folder that holds the store of built artifacts, with Dagster's and MLflow's records. A *variant* is
one combination of the values that a sweep tries.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from assets.experiment.sweeps import variants_of
from assets.registry import KINDS
from ops.display.plot import Plot
from ops.report.comparison_page import comparison_plots
from ops.report.settings import SUMMARY
from pipeline.commands.compare import compare_sources
from pipeline.commands.run import status
from pipeline.commands.shards import is_artifact_folder
from pipeline.experiments import load_experiment
from resources.errors import BadInput
from resources.files import write_atomically
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.store import ArtifactStore


def draw_plots(sources: Sequence[str], home: Home, overrides: Sequence[str]) -> dict[str, Plot]:
    """Draw the plots of one experiment's report or one report's folder, or else those that compare all `sources`."""
    if len(sources) > 1:
        return comparison_plots(compare_sources(sources, home, overrides, settings_from=None))

    [source] = sources
    if is_artifact_folder(source):
        report_assets = [name for name, kind in KINDS.items() if kind.plots]
        return _report_plots(Artifact.open(source, *report_assets), home)

    variants = variants_of(load_experiment(source, overrides))
    if len(variants) > 1:
        return comparison_plots(compare_sources(sources, home, overrides, settings_from=None))

    report_folder = status(variants[0], home.root).report
    if report_folder is None:
        raise BadInput(f"{home.root} has no fresh report of {source}. Run `craftline run {source}` first.")
    return _report_plots(Artifact.open(report_folder), home)


def _report_plots(report: Artifact, home: Home) -> dict[str, Plot]:
    """Have the report's study draw its plots again, from its summary and its inputs."""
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

    plots_of = pkgutil.resolve_name(str(KINDS[report.manifest.asset].plots))
    return plots_of(report.read_json(SUMMARY), inputs)


def write_plots(plots: Mapping[str, Plot], folder: Path) -> list[Path]:
    """Write each plot into `folder` in every format, and return the paths. Nothing is written until all are drawn."""
    if folder.is_file():
        raise BadInput(f"--output {folder} is a file. Give a folder.", file=folder, field="output")

    contents = {}
    for name, plot in plots.items():
        for suffix, content in plot.files().items():
            contents[folder / f"{name}.{suffix}"] = content

    for path, content in contents.items():
        write_atomically(path, content)
    return list(contents)
