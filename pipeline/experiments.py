"""An experiment is loaded from a user's file, a dictionary, a preset that comes with Craftline, or a kept run.

A *run* is an experiment as it was once started, with its overrides. The *home*, which is the folder that holds the
store, keeps each under a name such as `demo@2`.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from assets.experiment.kept_settings import read_kept_run
from assets.experiment.loading import Overrides, read_dictionary, read_experiment
from assets.settings import Experiment
from ops.settings import closest_match
from resources import plugins
from resources.errors import BadInput
from resources.files import list_folder, user_path
from resources.home.kept_runs import KeptRun, NamedRun, find_run, is_numbered_name
from resources.home.layout import Home
from resources.models.revisions import ResolvedModel

PRESETS = {path.stem: path for path in list_folder(Path(__file__).with_name("presets"), "*.yaml")}

PRESET_MODEL_SIZES = {
    "Qwen/Qwen3-4B": ResolvedModel("unknown", width=2560, layers=36),
    "Qwen/Qwen3-VL-4B-Instruct": ResolvedModel("unknown", width=2560, layers=36),
    "openai/clip-vit-base-patch32": ResolvedModel("unknown", width=512, layers=12),
}
"""With these sizes, a dry run of a large preset works on a machine that can't reach the hub, such as a login node."""


ExperimentLike = Experiment | Mapping[str, Any] | Path | str
"""The API's functions take an experiment that is loaded already, or anything that `load_experiment` takes."""


def load_experiment(
    source: Mapping[str, Any] | Path | str, overrides: Overrides | None = None, *, home: Path | str | None = None
) -> Experiment:
    """Load and check the experiment in a file or a dictionary, or the preset or the run in `home` of that name.

    `overrides` changes some of its settings, and is written as `{"awr.beta": 5}` or as `["awr.beta=5"]`.
    """
    overrides = overrides or ()
    if isinstance(source, Mapping):
        return read_dictionary(source, overrides, PRESETS)
    if not isinstance(source, str | os.PathLike):
        raise BadInput(f"load_experiment takes a file, a name or a dictionary, and not this {type(source).__name__}.")
    if is_preset_or_file(source):
        return read_experiment(source, overrides, PRESETS)

    opened_home = Home.at(home)
    named_run = run_called(str(source), opened_home)
    if named_run:
        return read_kept_run(named_run, overrides, opened_home)
    if str(source) in opened_home.experiments():
        raise BadInput(f"{opened_home.root} doesn't have the settings of {source}. Give its file, or run that again.")
    return read_experiment(source, overrides, PRESETS)  # which says that there is no such file


def as_experiment(experiment: ExperimentLike, home: Path | str | None) -> Experiment:
    """Load an experiment, unless it is loaded already."""
    if isinstance(experiment, Experiment):
        return experiment
    return load_experiment(experiment, home=home)


def is_preset_or_file(source: Path | str) -> bool:
    """Say whether `source` names a preset or a file. Either wins over a run of the same name."""
    return str(source) in PRESETS or user_path(source).is_file()


def run_called(source: str, home: Home) -> NamedRun | None:
    """Return the run that `source` names, if it names no preset or file. Refuse a numbered name that is no run's."""
    if is_preset_or_file(source):
        return None
    named_run = find_run(home, source)
    if named_run:
        # Its manifests say where the user's code was, and that may have been edited or deleted since.
        for copy in named_run.run.record.copies.values():
            plugins.offer_copy(f"{home.copied_files}/{copy.value}")
        return named_run
    if not is_numbered_name(source):
        return None

    names = [run.name for run in KeptRun.all(home)]
    if names:
        advice = f"Did you mean {closest_match(source, names)}? `craftline runs` lists them."
    else:
        advice = "It has none, so check --home."
    raise BadInput(f"{home.root} has no run {source}. {advice}", file=home.root)


def experiment_in_environment() -> tuple[str, list[str]]:
    """Return the file or preset that Dagster's processes are to show, and its overrides, from their variables."""
    source = os.environ.get("CRAFTLINE_EXPERIMENT", "demo")
    overrides = json.loads(os.environ.get("CRAFTLINE_OVERRIDES", "[]"))
    return source, overrides
