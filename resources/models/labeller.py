"""The protocol that every model back end follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Prompt:
    text: str


@dataclass(frozen=True)
class Labels:
    vectors: np.ndarray  # (prompts, width), in the order asked


class Labeller(Protocol):
    def label(self, prompts: Sequence[Prompt]) -> Labels:
        """A prompt's vector must not depend on the other prompts. On failure, raise."""


@dataclass(frozen=True)
class LabellerConfig:
    """What a back end is built from."""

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
