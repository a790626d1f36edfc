"""These are the settings of the probes, the recipe of their asset, and the names of its files.

A *probe* is a linear model that tries to read facts about a step from its *label*, which is the vector that a model,
the *labeller*, gave for that step. A *recipe* is the settings that shape an asset's output.
"""

from pydantic import Field

from ops.llm.labels.settings import LabellerSpec
from ops.settings import Count, Settings

PROBES = "probes.json"
SAMPLE = "sample.safetensors"  # a few of the probed steps, on which the report swaps a policy's labels


class ProbesSettings(Settings):
    """An experiment's `probes` section says whether the labels are probed, and on how many steps."""

    enabled: bool = Field(True, description="Fit the probes, and show them in the report.")
    samples: Count = Field(4096, ge=64, le=32_768, description="Labelled steps to use. Time grows with its cube.")

    def unused_keys(self) -> list[str]:
        """Return `enabled`, which goes without saying where there are probes."""
        return ["enabled"]


class ProbesRecipe(Settings):
    """A `ProbesRecipe` says how many steps are probed, and which labeller's labels they have."""

    probes: ProbesSettings
    labeller: LabellerSpec
