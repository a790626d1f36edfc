"""The protocol of a model that answers in words."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from resources.files import sha256_of_json
from resources.models.labeller import Prompt


class Question(NamedTuple):
    text: str  # a user's turn
    seed: int
    max_tokens: int
    choices: tuple[str, ...] = ()  # if there are any, the reply must be one of them
    image: np.ndarray | None = None  # (H, W, 3) uint8, after the text

    @property
    def prompt(self) -> Prompt:
        return Prompt(self.text, self.image)

    @property
    def key(self) -> str:
        return sha256_of_json([*self[:-1], *([] if self.image is None else [self.prompt.key])])


class Reply(NamedTuple):
    text: str
    tokens: int  # read and written


class ChatModel(Protocol):
    def reply(self, questions: Sequence[Question]) -> list[Reply]:
        """A reply must not depend on the other questions. On failure, raise."""
