"""Loading an experiment from a file or a preset."""

from pathlib import Path

from ops.plan.experiment import Experiment
from ops.plan.loading import Overrides, read_experiment

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.yaml"))}


def load_experiment(source: Path | str, overrides: Overrides | None = None) -> Experiment:
    """`source` is a preset's name or a file. `overrides` is `{"awr.beta": 5}` or `["awr.beta=5"]`."""
    return read_experiment(source, overrides or (), PRESETS)
