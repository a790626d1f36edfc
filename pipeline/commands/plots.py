"""`craftline plots`: a report's plots, or a comparison's, drawn again as files."""

import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from assets.experiment.sweeps import variants_of
from assets.registry import KINDS
from ops.display.plot import Plot
from ops.report.comparison_page import comparison_plots
from ops.report.settings import SUMMARY
from pipeline.commands.compare import comparison_of
from pipeline.commands.run import status
from pipeline.commands.shards import is_artifact
from pipeline.experiments import load_experiment
from resources.errors import BadInput
from resources.files import write_atomically
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.store import ArtifactStore


def plots_of(sources: Sequence[str], home: Home, overrides: Sequence[str]) -> dict[str, Plot]:
    """One experiment gives its report's. A sweep, or several things, give their comparison's."""
    [source, *others] = sources
    if is_artifact(source) and not others:
        return _of_report(Artifact.open(source, *(name for name, kind in KINDS.items() if kind.plots)), home)
    if others or len(variants := variants_of(load_experiment(source, overrides))) > 1:
        return comparison_plots(comparison_of(sources, home, overrides, None))
    if (report := status(variants[0], home.root).report) is None:
        raise BadInput(f"{home.root} has no fresh report of {source}. Run `craftline run {source}` first.")
    return _of_report(Artifact.open(report), home)


def write_plots(plots: Mapping[str, Plot], folder: Path) -> list[Path]:
    if folder.is_file():
        raise BadInput(f"--output {folder} is a file. Give a folder.", file=folder, field="output")
    files = {folder / f"{name}.{form}": data for name, plot in plots.items() for form, data in plot.files().items()}
    for path, data in files.items():
        write_atomically(path, data)
    return list(files)


def _of_report(report: Artifact, home: Home) -> dict[str, Plot]:
    store = ArtifactStore.holding(report) or home.store

    def inputs(asset: str) -> list[Artifact]:
        refs = [ref for ref in report.manifest.inputs if ref.asset == asset]
        if len(found := list(filter(None, map(store.find_build, refs)))) < len(refs):
            raise BadInput(f"The {asset} behind {report.path} is gone. Run its experiment again.", file=report.path)
        return found

    return pkgutil.resolve_name(str(KINDS[report.manifest.asset].plots))(report.read_json(SUMMARY), inputs)
