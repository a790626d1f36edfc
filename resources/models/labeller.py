"""A labeller turns prompts into vectors, called labels. Every back end follows this protocol, a user's too.

A *prompt* describes one moment of a game. Its label is usually a frozen model's hidden states at one layer, *pooled*
over tokens: the last, the first, or their mean. A *back end* is one way to get labels, such as transformers, vLLM or a
server.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np


@dataclass(frozen=True)
class Generation:
    """A `Generation` is what a model wrote in reply to a prompt."""

    text: str  # without special tokens
    tokens: tuple[int, ...] = ()  # with the end token, if the model wrote one; empty if the back end doesn't say


@dataclass(frozen=True, eq=False)
class Prompt:
    """A `Prompt` is what a model reads: the text, then the image, then the generation."""

    text: str
    image: np.ndarray | None = None  # (H, W, 3) uint8
    generation: Generation | None = None  # what the model wrote in reply, if that is already known
    observation: np.ndarray | None = None  # symbolic; only for servers that write their own prompts

    @cached_property
    def key(self) -> str:
        """The key is a SHA-256 that equal prompts share, whatever their generation."""
        digest = hashlib.sha256(self.text.encode())
        for array in (self.image, self.observation):
            digest.update(b"\0")
            if array is not None:
                digest.update(str(array.shape).encode())
                digest.update(array.tobytes())
        return digest.hexdigest()

    def seed(self, generation_seed: int) -> int:
        """Return the seed for sampling a reply. Other prompts don't affect it, so neither does a generation's batch."""
        digest = hashlib.sha256(f"{generation_seed} {self.key}".encode()).hexdigest()
        return int(digest[:15], 16)  # 60 bits, which fit a signed 64-bit seed


@dataclass(frozen=True)
class Labels:
    """`Labels` is a labeller's answer to a batch of prompts."""

    vectors: np.ndarray  # (prompts, width), in the order asked
    extra_layers: Mapping[int, np.ndarray] = field(default_factory=dict)  # (prompts, width) for each further layer
    generations: Sequence[Generation] | None = None  # from a back end that generates while it labels


class Labeller(Protocol):
    """A `Labeller` is a back end that turns prompts into vectors."""

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        """Return a vector for each prompt, which must not depend on the other prompts. On failure, raise."""


@runtime_checkable
class Generator(Protocol):
    """A `Generator` is a labeller that generates in a step of its own. `label` then gets each prompt's generation."""

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation]:
        """Return what the model writes in reply to each prompt."""


@dataclass(frozen=True)
class Connection:
    """A `Connection` says how to reach a server. Its token is read from the environment, so it is never recorded."""

    url: str | None = None
    generation_url: str | None = None  # of a second server, where the first only pools
    concurrency: int = 8  # requests in flight
    timeout_seconds: float = 600
    retries: int = 20
    thinking_tokens: int = 8192  # what a reasoning model may write before its answer


@dataclass(frozen=True)
class LabellerConfig:
    """A back end is built from a `LabellerConfig`. The `labeller` and `execution` settings explain the fields."""

    model: str  # a hub name or a local folder
    revision: str | None
    layer: int  # an index into transformers' `hidden_states`, where 0 is the embeddings
    pooling: str  # last, first, mean or sentence
    chat: bool  # whether a prompt is wrapped in the model's chat template
    dtype: str
    width: int  # of a label
    fixed_prefix: str  # the text that every prompt starts with
    device: str
    batch_size: int
    reads_images: bool = False
    extra_layers: tuple[int, ...] = ()
    generate_tokens: int = 0
    temperature: float = 0
    generation_seed: int = 0
    pool_over: str = "prompt"  # or generated, or both
    trust_remote_code: bool = False
    tensor_parallel: int = 1
    gpu_memory_share: float = 0.8
    connection: Connection = Connection()
    role: str = "player"  # of a chat model: player, writer or teacher. It names the endpoint's setting and key
    may_think: bool = True  # before a chat model's reply in free text, if it does so by default
    random_weights: int | None = None  # a seed, for the architecture without its training
    section: str = "labeller"  # of the experiment file, so that an error names the key to change

    def pooled_span(self, prompt_tokens: int, generated_tokens: int) -> slice:
        """Return the positions, in the prompt followed by its generation, whose states are averaged into the label."""
        start = prompt_tokens if self.pool_over == "generated" else 0
        stop = prompt_tokens if self.pool_over == "prompt" else prompt_tokens + generated_tokens
        if self.pooling == "last":
            return slice(stop - 1, stop)
        if self.pooling == "first":
            return slice(start, start + 1)
        return slice(start, stop)


def labels_from_layers(vectors: np.ndarray, extra_layers: Sequence[int]) -> Labels:
    """Split (prompts, layers, width) vectors into labels. The main layer comes first, and then `extra_layers`."""
    return Labels(vectors[:, 0], {layer: vectors[:, index] for index, layer in enumerate(extra_layers, start=1)})
