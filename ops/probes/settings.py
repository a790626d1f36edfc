"""Settings of the probes, and their files."""

from pydantic import Field

from ops.llm.labels.settings import LabellerSpec
from ops.settings import Count, Settings

PROBES, SAMPLE = "probes.json", "sample.safetensors"
FEATURES = ("hidden", "observation", "shuffled")


class ProbesSettings(Settings):
    enabled: bool = Field(True, description="Fit the probes, and show them in the report.")
    samples: Count = Field(4096, ge=64, le=32_768, description="Labelled steps to use. Time grows with its cube.")


class ProbesRecipe(Settings):
    probes: ProbesSettings
    labeller: LabellerSpec
