"""Each run and tick reads the experiment's file again, and finds in it the variant that Dagster has a name for.

A *sweep* lists several values for some keys, and a *variant* is one combination of them. A variant's name holds its
values, and is the first part of its assets' keys. The *launchpad* is where the UI takes a run's overrides.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from assets.experiment.assignments import SWEEP_PREFIX
from assets.experiment.loading import read_overrides
from assets.experiment.sweeps import variants_of
from assets.settings import VARIANTS, Experiment
from pipeline.experiments import load_experiment
from resources.errors import BadInput
from resources.home.layout import Home


@dataclass(frozen=True)
class ExperimentFile:
    """An `ExperimentFile` is the file or preset that Dagster shows, with the `--set` of `craftline ui`."""

    source: str
    overrides: Sequence[str]
    home: Home
    has_sweep: bool = False  # whether it had one when Dagster's definitions were built

    def read(self, name: str, launchpad_overrides: Sequence[str] = ()) -> Experiment:
        """Return the whole experiment as its file now has it, for a run whose results are filed under `name`."""
        experiment = load_experiment(self.source, self.overrides, home=self.home.root)
        if launchpad_overrides:
            _require_name_holds(name, experiment, launchpad_overrides)
            experiment = load_experiment(self.source, [*self.overrides, *launchpad_overrides], home=self.home.root)

        if self.has_sweep or experiment.sweep:
            return experiment
        # The run's assets have that name in their keys, even if the file has been given another since.
        return experiment.model_copy(update={"name": name})

    def read_variant(self, name: str) -> Experiment:
        """Return the experiment as its file now has it or, of a sweep, the variant with this name."""
        return variant_called(name, self.read(name))


def variant_called(name: str, experiment: Experiment) -> Experiment:
    """Return the experiment, or the variant of its sweep, that has this name."""
    for variant in variants_of(experiment):
        if variant.name == name:
            return variant
    raise BadInput(f"The experiment no longer has {name}. Reload the definitions.", field="sweep")


def _require_name_holds(name: str, experiment: Experiment, launchpad_overrides: Sequence[str]) -> None:
    """Refuse an override that would have its results filed under a name that says something else."""
    swept_keys = set(experiment.sweep)
    named_variants = experiment.sweep.get(VARIANTS)
    if isinstance(named_variants, dict):
        swept_keys.update(*named_variants.values())

    for key, _, _ in read_overrides(launchpad_overrides):
        if key in swept_keys:
            fix = "Launch the variant that has the value you want, or add that to the sweep in the experiment's file."
            raise BadInput(f"{key} is swept, and this run's results are filed as {name}. {fix}", field=key)
        if key == "name" or key.startswith(SWEEP_PREFIX):
            fix = "Change it in the experiment's file."
            raise BadInput(f"{key} can't be overridden, since this run's results are filed as {name}. {fix}", field=key)
