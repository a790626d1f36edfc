"""Stored arrays are cut into chunks of these sizes.

The sizes have a module of their own because planning counts files with them, and must not import Zarr.
"""

import math

# The rows in one chunk, for each kind of array.
OBSERVATION_ROWS = 4096
FRAME_ROWS = 64
SCALAR_ROWS = 65_536  # for one number a step, such as actions and rewards
LABEL_ROWS = 1024  # for a language model's vectors

MOST_CHUNK_FILES = 64  # an array with more has them all in one file, as a Zarr shard


def files_in_array(rows: int, chunk_rows: int, dimensions: int) -> int:
    """Count the files that a stored array takes, with its folders, which quotas count too."""
    chunks = math.ceil(rows / chunk_rows)
    chunk_files = 1 if chunks > MOST_CHUNK_FILES else chunks
    # An array has its folder, `zarr.json` and `c/`. A chunk file such as `c/7/0/0` adds itself and a folder
    # for each dimension but the last.
    return 3 + dimensions * chunk_files
