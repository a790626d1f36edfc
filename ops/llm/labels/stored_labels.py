"""Labels in an artifact. Imported data may lack some: those have no vector, and a mask says which they are."""

from functools import cached_property
from pathlib import Path

import numpy as np

from ops.llm.labels.settings import MASK, vectors_file
from resources.store.arrays import ArrayWriter, StoredArray
from resources.store.artifact import Artifact
from resources.store.chunks import LABEL_ROWS

MASK_CHUNK_ROWS = 1 << 20


class LabelWriter:
    def __init__(self, folder: Path, width: int) -> None:
        self._vectors = ArrayWriter(folder / vectors_file(), (width,), np.float32, LABEL_ROWS)
        self._mask = ArrayWriter(folder / MASK, (), bool, MASK_CHUNK_ROWS)
        self.missing = 0

    def append(self, is_present: np.ndarray, vectors: np.ndarray) -> None:
        """`vectors` has a row for each label that is present."""
        self._mask.append(is_present)
        self._vectors.append(vectors)
        self.missing += len(is_present) - len(vectors)

    def close(self) -> None:
        self._vectors.close()
        self._mask.close()


class StoredLabels:
    def __init__(self, artifact: Artifact, suffix: str = "") -> None:
        self.vectors = StoredArray(artifact, vectors_file(suffix))
        self.is_present = (
            StoredArray(artifact, MASK)[:]
            if f"{MASK}/zarr.json" in artifact
            else np.broadcast_to(True, len(self.vectors))
        )
        self.is_whole = len(self.is_present) == len(self.vectors)

    def positions(self, rows: np.ndarray) -> np.ndarray:
        """Where in `vectors` each label is. For one that is missing, where the last before it is."""
        return rows if self.is_whole else self._positions[rows]

    def at(self, rows: np.ndarray) -> np.ndarray:
        """The vectors of labels that are present."""
        return self.vectors[self.positions(rows)]

    @cached_property
    def _positions(self) -> np.ndarray:
        return np.maximum(np.cumsum(self.is_present, dtype=np.int32) - 1, 0)
