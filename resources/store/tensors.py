"""An artifact's named arrays, such as a network's weights, are stored as safetensors.

An *artifact* is the folder of files that one step of the pipeline has built.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from resources.store.artifact import Artifact

WEIGHTS = "weights.safetensors"  # in a checkpoint


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Write named arrays as one safetensors file, making its folder if that is missing."""
    path.parent.mkdir(exist_ok=True)
    # safetensors writes an array's memory as it lies, so it must be in C order.
    in_c_order = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    path.write_bytes(safetensors.numpy.save(in_c_order))


def read_tensors(artifact: Artifact, name: str) -> dict[str, np.ndarray]:
    """Read the named arrays of a safetensors file in an artifact, after checking its checksum."""
    return safetensors.numpy.load(artifact.read_bytes(name))
