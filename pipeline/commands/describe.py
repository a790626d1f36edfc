"""Decoding observations from a `.npy` file."""

from pathlib import Path
from typing import Any

import numpy as np

from ops.envs.craftax.layout import layout_of
from ops.envs.craftax.scenes import describe
from ops.envs.settings import OBSERVATION_SIZES
from resources.errors import BadInput


def describe_file(path: Path) -> list[dict[str, Any]]:
    """The file holds one symbolic observation or a stack. Their width tells which game they are from."""
    observations = read_observations(path)
    games = {size: name for name, size in OBSERVATION_SIZES.items()}
    if observations.ndim == 0 or observations.shape[-1] not in games:
        widths = " or ".join(f"{size} for {name}" for size, name in games.items())
        raise BadInput(
            f"{path} has shape {observations.shape}, but the last axis must be {widths}. "
            "Save symbolic observations, one in each row.",
            file=path,
            field="observation",
        )
    layout = layout_of(games[observations.shape[-1]])
    try:
        return [scene.as_json() for scene in describe(observations.reshape(-1, layout.size), layout)]
    except BadInput as error:
        raise BadInput(f"{path}: {error.message}", file=path, field="observation") from error


def read_observations(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise BadInput(f"{path} can't be read ({error.strerror}). Check the path.", file=path) from error
    except Exception as error:  # NumPy parses the header as Python, and passes on whatever that raises
        raise BadInput(f"{path} is not a whole .npy file of numbers. Save one with numpy.save.", file=path) from error
    if array.dtype.kind not in "fiub":
        raise BadInput(f"{path} holds {array.dtype}, not real numbers. Save float observations.", file=path)
    return np.asarray(array)
