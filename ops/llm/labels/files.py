"""Names of the files in the label artifacts."""

from resources.store.artifact import Artifact

GENERATIONS, STATS, MASK = "generations.parquet", "stats.safetensors", "present.zarr"


def layer_suffix(first_saved: int, layer: int) -> str:
    """The first saved layer has the plain names, and each other has its number in them."""
    return "" if layer == first_saved else f"-{layer}"


def suffix_in(hidden_states: Artifact, layer: int) -> str:
    return layer_suffix(hidden_states.manifest.settings["labeller"]["layer"], layer)


def vectors_file(suffix: str = "") -> str:
    return f"vectors{suffix}.zarr"
