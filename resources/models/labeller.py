"""The protocol that every model back end follows."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np


@dataclass(frozen=True)
class Generation:
    text: str  # without special tokens
    tokens: tuple[int, ...]  # with the end token, if the model wrote one; empty if a server doesn't say


@dataclass(frozen=True, eq=False)
class Prompt:
    """The model reads the text, then the image, then the generation."""

    text: str
    image: np.ndarray | None = None  # (H, W, 3) uint8
    generation: Generation | None = None  # what the model wrote in reply, if that is already known
    observation: np.ndarray | None = None  # symbolic; only for servers that write their own prompts

    @cached_property
    def key(self) -> str:
        """Equal for equal prompts, whatever their generation."""
        digest = hashlib.sha256(self.text.encode())
        for array in (self.image, self.observation):
            digest.update(b"\0" if array is None else f"\0{array.shape}".encode() + array.tobytes())
        return digest.hexdigest()

    def seed(self, generation_seed: int) -> int:
        """For sampling. It depends on the prompt alone, so a generation doesn't depend on its batch."""
        return int(hashlib.sha256(f"{generation_seed} {self.key}".encode()).hexdigest()[:15], 16)


@dataclass(frozen=True)
class Labels:
    vectors: np.ndarray  # (prompts, width), in the order asked
    extra_layers: Mapping[int, np.ndarray] = field(default_factory=dict)
    generations: Sequence[Generation] | None = None  # from a back end that generates while it labels


class Labeller(Protocol):
    def label(self, prompts: Sequence[Prompt]) -> Labels:
        """A prompt's vector must not depend on the other prompts. On failure, raise."""


@runtime_checkable
class Generator(Protocol):
    """A labeller that generates in a step of its own. `label` then gets each prompt with its generation."""

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation]: ...


@dataclass(frozen=True)
class Connection:
    """How to reach a server. Its token is read from the environment, so that it is never recorded."""

    url: str | None = None
    generation_url: str | None = None
    concurrency: int = 8
    timeout_seconds: float = 600
    retries: int = 8
    thinking_tokens: int = 8192


@dataclass(frozen=True)
class LabellerConfig:
    """What a back end is built from. The `labeller` and `execution` settings explain the fields."""

    model: str  # a hub name or a local folder
    revision: str | None
    layer: int
    pooling: str
    chat: bool
    dtype: str
    width: int
    fixed_prefix: str  # the text that every prompt starts with
    device: str
    batch_size: int
    reads_images: bool = False
    extra_layers: tuple[int, ...] = ()
    generate_tokens: int = 0
    temperature: float = 0
    generation_seed: int = 0
    pool_over: str = "prompt"
    trust_remote_code: bool = False
    tensor_parallel: int = 1
    gpu_memory_share: float = 0.8
    connection: Connection = Connection()
    role: str = "player"  # of a chat model; it names the endpoint's setting and key
    random_weights: int | None = None  # a seed, for the architecture without its training
    section: str = "labeller"  # of the experiment file, so that an error names the key to change

    def pooled_span(self, prompt_tokens: int, generated_tokens: int) -> slice:
        """Which positions of the prompt followed by its generation make the label."""
        stop = prompt_tokens + (0 if self.pool_over == "prompt" else generated_tokens)
        start = prompt_tokens if self.pool_over == "generated" else 0
        return {"last": slice(stop - 1, stop), "first": slice(start, start + 1)}.get(self.pooling, slice(start, stop))
