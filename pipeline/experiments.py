"""Loading an experiment from a file or a preset."""

import json
import os
from pathlib import Path

from assets.experiment.loading import Overrides, read_experiment
from assets.settings import Experiment
from resources.files import list_folder
from resources.models.revisions import ResolvedModel

PRESETS = {path.stem: path for path in list_folder(Path(__file__).with_name("presets"), "*.yaml")}

PRESET_MODEL_SIZES = {
    "Qwen/Qwen3-4B": ResolvedModel("unknown", width=2560, layers=36),
    "Qwen/Qwen3-VL-4B-Instruct": ResolvedModel("unknown", width=2560, layers=36),
    "openai/clip-vit-base-patch32": ResolvedModel("unknown", width=512, layers=12),
}
"""So that the large presets can be sized on a machine without the hub, such as a login node."""


def load_experiment(source: Path | str, overrides: Overrides | None = None) -> Experiment:
    """`source` is a preset's name or a file. `overrides` is `{"awr.beta": 5}` or `["awr.beta=5"]`."""
    return read_experiment(source, overrides or (), PRESETS)


def experiment_in_environment() -> tuple[str, list[str]]:
    """The file or preset that Dagster's processes are to show, and its overrides."""
    return os.environ.get("CRAFTLINE_EXPERIMENT", "demo"), json.loads(os.environ.get("CRAFTLINE_OVERRIDES", "[]"))
