"""`LabelWriter` writes labels to disk as an array of vectors, and `StoredLabels` reads them back.

A *label* is a model's hidden state for one step of a game, and an *artifact* is the folder that an asset has built.

Imported data may lack some labels. Those have no vector, and a mask beside the array says which they are.
"""

from functools import cached_property
from pathlib import Path

import numpy as np

from ops.llm.labels.settings import MASK, vectors_file
from resources.store.arrays import ArrayWriter, StoredArray
from resources.store.artifact import Artifact
from resources.store.chunks import LABEL_ROWS

_MASK_CHUNK_ROWS = 1 << 20


class LabelWriter:
    """A `LabelWriter` writes labels of which some may be missing, with their mask, into an artifact's folder."""

    def __init__(self, folder: Path, width: int) -> None:
        self._vectors = ArrayWriter(folder / vectors_file(), (width,), np.float32, LABEL_ROWS)
        self._mask = ArrayWriter(folder / MASK, (), bool, _MASK_CHUNK_ROWS)
        self.missing = 0  # how many so far

    def append(self, is_present: np.ndarray, vectors: np.ndarray) -> None:
        """Add N labels, given as (N,) flags and a (present, width) array with a row for each flag that is set."""
        self._mask.append(is_present)
        self._vectors.append(vectors)
        self.missing += len(is_present) - len(vectors)

    def close(self) -> None:
        """Finish writing the vectors and the mask."""
        self._vectors.close()
        self._mask.close()


class StoredLabels:
    """`StoredLabels` reads one layer of an artifact's labels. Its rows count the missing labels too."""

    def __init__(self, artifact: Artifact, suffix: str = "") -> None:
        """Open the layer whose files have this suffix, which comes from `layer_suffix`."""
        self.vectors = StoredArray(artifact, vectors_file(suffix))  # (present labels, width)
        if f"{MASK}/zarr.json" in artifact:
            self.is_present = StoredArray(artifact, MASK)[:]
        else:
            self.is_present = np.broadcast_to(True, len(self.vectors))
        self.has_every_label = len(self.is_present) == len(self.vectors)  # whether no label is missing

    def positions(self, rows: np.ndarray) -> np.ndarray:
        """Return where in `vectors` each row's label is. A missing label gets the position of the last before it."""
        if self.has_every_label:
            return rows
        return self._position_of_row[rows]

    def at(self, rows: np.ndarray) -> np.ndarray:
        """Return the (len(rows), width) vectors of rows whose labels are present."""
        return self.vectors[self.positions(rows)]

    @cached_property
    def _position_of_row(self) -> np.ndarray:
        present_so_far = np.cumsum(self.is_present, dtype=np.int32)
        return np.maximum(present_so_far - 1, 0)
