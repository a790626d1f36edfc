"""Canaries: a few prompts with the vectors that they got in training. They show that a labeller is the same."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ops.rows import evenly_spaced
from resources.files import write_json
from resources.models.labeller import Generation, Prompt
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors, write_tensors

COUNT = 4
MAX_SHARDS = 64
TOLERANCE = 0.25
"""In standard deviations of the training labels, as the policy sees them. Unrelated labels are about 1.4 apart."""


@dataclass(frozen=True)
class Canaries:
    prompts: list[Prompt]  # with their generations, which rounding on other hardware could otherwise change
    vectors: np.ndarray

    def drift(self, vectors: np.ndarray, std: np.ndarray) -> float:
        """The root-mean-square error of the worst of `vectors`, after normalising."""
        return float(np.sqrt((((vectors - self.vectors) / std) ** 2).mean(axis=1)).max())

    @classmethod
    def across(cls, shards: Sequence[Artifact], suffix: str) -> Self:
        """Some from each shard, so that one that was labelled by a drifted model is noticed too."""
        parts = [cls.read(shards[position], suffix) for position in evenly_spaced(len(shards), MAX_SHARDS)]
        each = -(-COUNT // len(parts))
        prompts = [prompt for part in parts for prompt in part.prompts[:each]]
        return cls(prompts, np.concatenate([part.vectors[:each] for part in parts]))

    def write(self, folder: Path, suffix: str = "") -> None:
        texts = [{"text": p.text, "generation": p.generation and asdict(p.generation)} for p in self.prompts]
        arrays = {"vectors": self.vectors}
        for number, prompt in enumerate(self.prompts):
            seen = {f"image/{number}": prompt.image, f"observation/{number}": prompt.observation}
            arrays |= {name: array for name, array in seen.items() if array is not None}
        write_json(folder / f"canaries{suffix}.json", texts)
        write_tensors(folder / f"canaries{suffix}.safetensors", arrays)

    @classmethod
    def read(cls, artifact: Artifact, suffix: str = "") -> Self:
        arrays = read_tensors(artifact, f"canaries{suffix}.safetensors")
        prompts = []
        for number, entry in enumerate(artifact.read_json(f"canaries{suffix}.json")):
            written = entry["generation"]
            generation = Generation(written["text"], tuple(written["tokens"])) if written else None
            prompts.append(
                Prompt(entry["text"], arrays.get(f"image/{number}"), generation, arrays.get(f"observation/{number}"))
            )
        return cls(prompts, arrays["vectors"])
