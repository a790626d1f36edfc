"""Canaries: a few prompts with the vectors that they got in training. They show that a labeller is the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ops.labels.files import CANARY_PROMPTS, CANARY_VECTORS
from resources.files import write_json
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors, write_tensors

COUNT = 4
MAX_SHARDS = 64
TOLERANCE = 0.25
"""In standard deviations of the training labels, as the policy sees them. Unrelated labels are about 1.4 apart."""


@dataclass(frozen=True)
class Canaries:
    prompts: list[str]
    vectors: np.ndarray

    def drift(self, vectors: np.ndarray, std: np.ndarray) -> float:
        """The root-mean-square error of the worst of `vectors`, after normalising."""
        return float(np.sqrt((((vectors - self.vectors) / std) ** 2).mean(axis=1)).max())

    @classmethod
    def across(cls, shards: Sequence[Artifact]) -> Self:
        """Some from each shard, so that one that was labelled by a drifted model is noticed too."""
        parts = [cls.read(shards[position]) for position in evenly_spaced(len(shards), MAX_SHARDS)]
        each = -(-COUNT // len(parts))
        prompts = [prompt for part in parts for prompt in part.prompts[:each]]
        return cls(prompts, np.concatenate([part.vectors[:each] for part in parts]))

    def write(self, folder: Path) -> None:
        write_json(folder / CANARY_PROMPTS, self.prompts)
        write_tensors(folder / CANARY_VECTORS, {"vectors": self.vectors})

    @classmethod
    def read(cls, artifact: Artifact) -> Self:
        return cls(artifact.read_json(CANARY_PROMPTS), read_tensors(artifact, CANARY_VECTORS)["vectors"])


def evenly_spaced(total: int, count: int) -> np.ndarray:
    return np.unique(np.linspace(0, total - 1, count, dtype=int))
