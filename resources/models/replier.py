"""The protocol of a model that answers in words."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from resources.files import sha256_of_json


class Question(NamedTuple):
    text: str  # a user's turn
    seed: int
    max_tokens: int
    choices: tuple[str, ...] = ()  # if there are any, the reply must be one of them

    @property
    def key(self) -> str:
        return sha256_of_json(list(self))


class Reply(NamedTuple):
    text: str
    tokens: int  # read and written


class Replier(Protocol):
    def reply(self, questions: Sequence[Question]) -> list[Reply]:
        """A reply must not depend on the other questions. On failure, raise."""
