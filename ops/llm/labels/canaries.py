"""Canaries: a few steps with the prompts and vectors that they once got. They show that a labeller is the same."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy

from ops.randomness import evenly_spaced
from resources.files import write_json
from resources.models.labeller import Generation, Prompt
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors, write_tensors

COUNT = 4
MAX_SHARDS = 64
OPENING = 8  # tokens
TOLERANCE = {"float32": 0.25, "bfloat16": 0.75}
"""In standard deviations of the labels. Rounding in bfloat16 reaches 0.41, and another prompt is 1.1 or more away."""
ROUNDING = {"float32": 0.001, "bfloat16": 0.025}
"""The same as a share of a label's own size, for where the labels' spread is not known. bfloat16 reaches 0.013."""


class Window(NamedTuple):
    """The steps that a prompt was written from, oldest first. The last observation is the labelled one."""

    observations: np.ndarray
    actions: np.ndarray  # one fewer
    rewards: np.ndarray


@dataclass(frozen=True)
class Canaries:
    prompts: list[Prompt]  # with their generations, which rounding on other hardware could otherwise change
    vectors: np.ndarray
    windows: Mapping[int, Window] = field(default_factory=dict)  # by number, where one observation is not enough

    def drift(self, vectors: np.ndarray, std: np.ndarray) -> float:
        """The root-mean-square error of the worst of `vectors`, after normalising."""
        return float(np.sqrt((((vectors - self.vectors) / std) ** 2).mean(axis=-1)).max())

    def agrees_with(self, other: Self, dtype: str) -> bool:
        """Canaries without vectors are of generations, in which rounding can change a token and all that follow."""
        if not self.vectors.size:
            openings = ([p.generation and p.generation.tokens[:OPENING] for p in own.prompts] for own in (self, other))
            return bool(np.mean([ours == theirs for ours, theirs in zip(*openings, strict=True)]) >= 0.5)
        typical = np.sqrt((self.vectors.astype(float) ** 2).mean(axis=-1, keepdims=True))
        return self.drift(other.vectors, np.maximum(np.abs(self.vectors), typical)) <= ROUNDING[dtype]

    @classmethod
    def across(cls, shards: Sequence[Artifact], suffix: str) -> Self:
        """Some from each shard, so that one that was labelled by a drifted model is noticed too."""
        parts = [cls.read(shards[position], suffix) for position in evenly_spaced(len(shards), MAX_SHARDS)]
        each = -(-COUNT // len(parts))
        chosen = [(part, number) for part in parts for number in range(min(each, len(part.prompts)))]
        return cls(
            [part.prompts[number] for part, number in chosen],
            np.stack([part.vectors[number] for part, number in chosen]),
            {place: part.windows[number] for place, (part, number) in enumerate(chosen) if number in part.windows},
        )

    def write(self, folder: Path, suffix: str = "") -> None:
        write_json(folder / f"canaries{suffix}.json", self._texts())
        write_tensors(folder / f"canaries{suffix}.safetensors", self._arrays())

    @classmethod
    def read(cls, artifact: Artifact, suffix: str = "") -> Self:
        name = f"canaries{suffix}"
        return cls._of(artifact.read_json(f"{name}.json"), read_tensors(artifact, f"{name}.safetensors"))

    def to_bytes(self) -> bytes:
        arrays = {name: np.ascontiguousarray(array) for name, array in self._arrays().items()}
        return json.dumps(self._texts()).encode() + b"\n" + safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        texts, _, arrays = data.partition(b"\n")
        return cls._of(json.loads(texts), safetensors.numpy.load(arrays))

    def _texts(self) -> list[dict[str, Any]]:
        return [{"text": p.text, "generation": p.generation and asdict(p.generation)} for p in self.prompts]

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = {"vectors": self.vectors}
        for number, prompt in enumerate(self.prompts):
            seen = {f"image/{number}": prompt.image, f"observation/{number}": prompt.observation}
            arrays |= {name: array for name, array in seen.items() if array is not None}
        for number, window in self.windows.items():
            arrays |= {f"lead/{name}/{number}": array for name, array in window._asdict().items()}
        return arrays

    @classmethod
    def _of(cls, texts: Sequence[Mapping[str, Any]], arrays: Mapping[str, np.ndarray]) -> Self:
        prompts, windows = [], {}
        for number, entry in enumerate(texts):
            written = entry["generation"]
            generation = Generation(written["text"], tuple(written["tokens"])) if written else None
            prompts.append(
                Prompt(entry["text"], arrays.get(f"image/{number}"), generation, arrays.get(f"observation/{number}"))
            )
            if f"lead/actions/{number}" in arrays:
                windows[number] = Window(*(arrays[f"lead/{name}/{number}"] for name in Window._fields))
        return cls(prompts, arrays["vectors"], windows)
