"""An experiment is loaded from a user's file, or from one of the presets that come with Craftline."""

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
"""With these sizes, a dry run of a large preset works on a machine that can't reach the hub, such as a login node."""


def load_experiment(source: Path | str, overrides: Overrides | None = None) -> Experiment:
    """Load and check the experiment in a file, or the preset of that name.

    `overrides` changes some of its settings, and is written as `{"awr.beta": 5}` or as `["awr.beta=5"]`.
    """
    return read_experiment(source, overrides or (), PRESETS)


def experiment_in_environment() -> tuple[str, list[str]]:
    """Return the file or preset that Dagster's processes are to show, and its overrides, from their variables."""
    source = os.environ.get("CRAFTLINE_EXPERIMENT", "demo")
    overrides = json.loads(os.environ.get("CRAFTLINE_OVERRIDES", "[]"))
    return source, overrides
