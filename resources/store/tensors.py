"""Named arrays in artifacts, such as weights, stored as safetensors."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from resources.store.artifact import Artifact

WEIGHTS = "weights.safetensors"  # in a checkpoint


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    path.parent.mkdir(exist_ok=True)
    # safetensors writes an array's memory as it lies, so it must be in C order.
    path.write_bytes(safetensors.numpy.save({name: np.asarray(t, order="C") for name, t in tensors.items()}))


def read_tensors(artifact: Artifact, name: str) -> dict[str, np.ndarray]:
    return safetensors.numpy.load(artifact.read_bytes(name))
