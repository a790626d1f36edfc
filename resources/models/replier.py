"""The protocol of a model that answers in words."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Question(NamedTuple):
    text: str  # a user's turn
    seed: int
    max_tokens: int
    choices: tuple[str, ...] = ()  # if there are any, the reply must be one of them


class Replier(Protocol):
    def reply(self, questions: Sequence[Question]) -> list[str]:
        """A reply must not depend on the other questions. On failure, raise."""
