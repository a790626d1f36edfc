"""PPO runs its convolutions once for each distinct frame of a minibatch. In a grid world, most frames are repeats.

Nothing is approximated: equal frames give equal outputs, and the gradient of each copy flows back through the one pass.
Only a CPU does this, since a GPU would wait for the host to compare the frames.
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np

MIN_MINIBATCH = 128  # with fewer frames, the savings don't pay for the extra compiling
_SIZES = 8  # distinct frames are padded to one of this many numbers, since each number compiles the step again


class DistinctRows(NamedTuple):
    """`DistinctRows` says which rows of a rollout hold the distinct frames of a minibatch of M steps."""

    rows: np.ndarray  # (up to M,), padded with repeats of the last
    positions: np.ndarray  # (M,): where in `rows` each step's frame is


def first_rows_alike(frames: np.ndarray) -> np.ndarray:
    """Return for each of N frames the number of the first one that is equal to it."""
    first_row_by_digest: dict[bytes, int] = {}
    first_rows = []
    for row, frame in enumerate(frames):
        digest = hashlib.sha256(frame.tobytes()).digest()
        first_rows.append(first_row_by_digest.setdefault(digest, row))
    return np.array(first_rows)


def distinct_rows(first_rows: np.ndarray) -> DistinctRows:
    """Find the distinct frames of a minibatch, from what `first_rows_alike` gave for its M steps."""
    rows, positions = np.unique(first_rows, return_inverse=True)
    size_step = math.ceil(len(first_rows) / _SIZES)
    padded_size = min(math.ceil(len(rows) / size_step) * size_step, len(first_rows))
    return DistinctRows(np.pad(rows, (0, padded_size - len(rows)), mode="edge"), positions)
