"""`craftline describe` turns the symbolic Craftax observations in a `.npy` file into text."""

from pathlib import Path

import numpy as np

from ops.envs.craftax.layout import layout_of
from ops.envs.craftax.scenes import Scene, describe
from ops.envs.settings import OBSERVATION_SIZES
from resources.errors import BadInput


def describe_file(path: Path) -> list[Scene]:
    """Return a scene for each observation in a file of one, or of a stack. Their width tells which game it is."""
    observations = read_observations(path)
    games_by_width = {size: name for name, size in OBSERVATION_SIZES.items()}
    if observations.ndim == 0 or observations.shape[-1] not in games_by_width:
        widths = " or ".join(f"{size} for {name}" for size, name in games_by_width.items())
        raise BadInput(
            f"{path} has shape {observations.shape}, but the last axis must be {widths}. "
            "Save symbolic observations, one in each row.",
            file=path,
            field="observation",
        )

    layout = layout_of(games_by_width[observations.shape[-1]])
    try:
        return describe(observations.reshape(-1, layout.size), layout)
    except BadInput as error:
        raise BadInput(f"{path}: {error.message}", file=path, field="observation") from error


def read_observations(path: Path) -> np.ndarray:
    """Map a `.npy` file of real numbers, of any shape, into memory. Nothing is unpickled."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise BadInput(f"{path} can't be read ({error.strerror}). Check the path.", file=path) from error
    except Exception as error:  # NumPy parses the header as Python, and passes on whatever that raises
        raise BadInput(f"{path} is not a whole .npy file of numbers. Save one with numpy.save.", file=path) from error

    if array.dtype.kind not in "fiub":
        raise BadInput(f"{path} holds {array.dtype}, not real numbers. Save float observations.", file=path)
    return np.asarray(array)
