"""Canaries are a few steps, kept with the prompts and vectors that they once got.

Labelling them again shows whether a labeller is still the same, which its settings alone can't.

The *labeller* is the model that reads a prompt about a step, and its hidden state is that step's vector, or *label*. A
*generation* is text that it writes after the prompt. Canaries are stored with each *shard*, or piece, of a dataset's
labels, and in checkpoints and the label cache.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self, TypedDict

import numpy as np
import safetensors.numpy

from ops.randomness import evenly_spaced
from resources.files import write_json
from resources.models.labeller import Generation, Prompt
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors, write_tensors

CANARY_COUNT = 4  # of the canaries in a shard
_MOST_SHARDS = 64  # that a dataset's canaries are taken from
_OPENING_TOKENS = 8  # of a generation, which are all that is compared
_OPENING_CHARACTERS = 32  # of one that has no tokens

TOLERANCE = {"float32": 0.25, "bfloat16": 0.75}
"""A canary may move by this many standard deviations of the labels.

Rounding in bfloat16 reaches 0.41, and another prompt is 1.1 or more away.
"""
RELATIVE_TOLERANCE = {"float32": 0.001, "bfloat16": 0.025}
"""Where the labels' spread is not known, a canary may move by this share of its own size. bfloat16 reaches 0.013."""
# A deep untrained model rounds more coarsely in bfloat16, by 0.032 on a GPU, but its labels lie further apart too. So
# it may move by a share of the distance between the canaries, up to a limit.
_SHARE_OF_DISTANCE = 0.25
_MOST_BFLOAT16_DRIFT = 0.05


class Window(NamedTuple):
    """A `Window` holds the steps that a prompt was written from, from the oldest to the labelled observation."""

    observations: np.ndarray  # (steps + 1, observation_size)
    actions: np.ndarray  # (steps,)
    rewards: np.ndarray  # (steps,)


class _StoredGeneration(TypedDict):
    text: str
    tokens: Sequence[int]


class _StoredPrompt(TypedDict):
    text: str
    generation: _StoredGeneration | None


@dataclass(frozen=True)
class Canaries:
    """`Canaries` are a few prompts with their vectors. Those of generations alone have an empty array of vectors."""

    prompts: list[Prompt]  # with their generations, which rounding on other hardware could otherwise change
    vectors: np.ndarray  # (prompts, width), or (prompts, saved layers, width)
    windows: Mapping[int, Window] = field(default_factory=dict)  # by prompt, where one observation is not enough

    def drift(self, vectors: np.ndarray, std: np.ndarray) -> float:
        """Return how far the worst of `vectors` is from its canary, as a root-mean-square error in units of `std`."""
        errors = (vectors - self.vectors) / std
        return float(np.sqrt((errors**2).mean(axis=-1)).max())

    def agrees_with(self, other: Self, dtype: str) -> bool:
        """Return whether the same prompts got the same results in `other`, but for the rounding of `dtype`."""
        if self.vectors.size == 0:
            return self._generations_agree_with(other)

        typical_size = np.sqrt((self.vectors.astype(float) ** 2).mean(axis=-1, keepdims=True))
        scale = np.maximum(np.abs(self.vectors), typical_size)
        tolerance = RELATIVE_TOLERANCE[dtype]
        if dtype == "bfloat16":
            distance_to_next = self.drift(np.roll(self.vectors, 1, axis=0), scale)
            tolerance = np.clip(_SHARE_OF_DISTANCE * distance_to_next, tolerance, _MOST_BFLOAT16_DRIFT)
        return bool(self.drift(other.vectors, scale) <= tolerance)

    def _generations_agree_with(self, other: Self) -> bool:
        """Ask only that half of the generations open alike, since rounding can change a token and all that follow."""
        pairs = zip(self.prompts, other.prompts, strict=True)
        opens_alike = [_opening_of(prompt) == _opening_of(other_prompt) for prompt, other_prompt in pairs]
        return bool(np.mean(opens_alike) >= 0.5)

    @classmethod
    def across(cls, shards: Sequence[Artifact], suffix: str) -> Self:
        """Gather canaries from many shards of labels, so that one that a drifted model labelled is noticed too."""
        positions = evenly_spaced(len(shards), _MOST_SHARDS)
        count_per_shard = math.ceil(CANARY_COUNT / len(positions))

        prompts: list[Prompt] = []
        vectors = []
        windows = {}
        for position in positions:
            in_shard = cls.read(shards[position], suffix)
            for number, prompt in enumerate(in_shard.prompts[:count_per_shard]):
                if number in in_shard.windows:
                    windows[len(prompts)] = in_shard.windows[number]
                prompts.append(prompt)
                vectors.append(in_shard.vectors[number])
        return cls(prompts, np.stack(vectors), windows)

    def write(self, folder: Path, suffix: str = "") -> None:
        """Write the canaries as two files in an artifact's folder. `suffix` is their layer's, from `layer_suffix`."""
        write_json(folder / f"canaries{suffix}.json", self._stored_prompts())
        write_tensors(folder / f"canaries{suffix}.safetensors", self._stored_arrays())

    @classmethod
    def read(cls, artifact: Artifact, suffix: str = "") -> Self:
        """Read the canaries that `write` put in an artifact."""
        stored_prompts = artifact.read_json(f"canaries{suffix}.json")
        arrays = read_tensors(artifact, f"canaries{suffix}.safetensors")
        return cls._from_stored(stored_prompts, arrays)

    def to_bytes(self) -> bytes:
        """Encode the canaries for the label cache, as a line of JSON and then their arrays."""
        arrays = {name: np.ascontiguousarray(array) for name, array in self._stored_arrays().items()}
        return json.dumps(self._stored_prompts()).encode() + b"\n" + safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Decode the canaries that `to_bytes` encoded."""
        json_line, _, arrays = data.partition(b"\n")
        return cls._from_stored(json.loads(json_line), safetensors.numpy.load(arrays))

    def _stored_prompts(self) -> list[_StoredPrompt]:
        stored_prompts = []
        for prompt in self.prompts:
            generation = None
            if prompt.generation is not None:
                generation = _StoredGeneration(text=prompt.generation.text, tokens=prompt.generation.tokens)
            stored_prompts.append(_StoredPrompt(text=prompt.text, generation=generation))
        return stored_prompts

    def _stored_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"vectors": self.vectors}
        for number, prompt in enumerate(self.prompts):
            if prompt.image is not None:
                arrays[f"image/{number}"] = prompt.image
            if prompt.observation is not None:
                arrays[f"observation/{number}"] = prompt.observation

        for number, window in self.windows.items():  # stores know a window as a `lead`
            arrays[f"lead/observations/{number}"] = window.observations
            arrays[f"lead/actions/{number}"] = window.actions
            arrays[f"lead/rewards/{number}"] = window.rewards
        return arrays

    @classmethod
    def _from_stored(cls, stored_prompts: Sequence[_StoredPrompt], arrays: Mapping[str, np.ndarray]) -> Self:
        prompts = []
        windows = {}
        for number, stored in enumerate(stored_prompts):
            generation = None
            if stored["generation"]:
                generation = Generation(stored["generation"]["text"], tuple(stored["generation"]["tokens"]))
            image = arrays.get(f"image/{number}")
            observation = arrays.get(f"observation/{number}")
            prompts.append(Prompt(stored["text"], image, generation, observation))

            if f"lead/actions/{number}" in arrays:
                windows[number] = Window(
                    observations=arrays[f"lead/observations/{number}"],
                    actions=arrays[f"lead/actions/{number}"],
                    rewards=arrays[f"lead/rewards/{number}"],
                )
        return cls(prompts, arrays["vectors"], windows)


def _opening_of(prompt: Prompt) -> tuple[int, ...] | str | None:
    """Return the first tokens of a prompt's generation, or else its first characters. Return None if it has none."""
    if prompt.generation is None:
        return None
    return prompt.generation.tokens[:_OPENING_TOKENS] or prompt.generation.text[:_OPENING_CHARACTERS]
