"""A chat model answers questions in words. Here are its protocol, what its back ends share, and its replies' store."""

import base64
import io
import json
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from resources.files import list_folder, sha256_of_json, write_json
from resources.models.labeller import Prompt
from resources.models.thinking import THOUGHT_END, answer_in

log = logging.getLogger(__name__)

TOP_TOKENS = 20  # the most whose probabilities OpenAI and vLLM give

# Text takes about four characters a token, so a reply with fewer than this for each allowed token was not cut off.
_FEWEST_CHARACTERS_PER_TOKEN = 2
_ENDINGS_OF_WHOLE_REPLIES = (".", "!", "?", "```")


class Question(NamedTuple):
    """A `Question` is one user's turn for a chat model, with the form that the reply must take."""

    text: str
    seed: int
    max_tokens: int
    choices: tuple[str, ...] = ()  # if there are any, the reply must be one of them
    image: np.ndarray | None = None  # (H, W, 3) uint8, after the text
    schema: dict[str, Any] | None = None  # the reply must be JSON that fits it
    wants_probabilities: bool = False  # of the choices, which must then be one token each

    @property
    def prompt(self) -> Prompt:
        """The model reads this prompt, which is the question's text and image."""
        return Prompt(self.text, self.image)

    @property
    def is_constrained(self) -> bool:
        """A constrained reply must be one of the choices, or fit the schema."""
        return bool(self.choices or self.schema)

    @property
    def key(self) -> str:
        """The key is a SHA-256 that equal questions share. A reply is stored under it."""
        parts: list[object] = [self.text, self.seed, self.max_tokens, self.choices]
        # These count only where they are set, so that replies that were stored without them keep their keys.
        if self.image is not None:
            parts.append(self.prompt.key)  # a hash that covers the image
        if self.schema:
            parts.append(self.schema)
        if self.wants_probabilities:
            parts.append(self.wants_probabilities)
        return sha256_of_json(parts)


class Reply(NamedTuple):
    """A `Reply` is a chat model's answer to one question."""

    text: str
    tokens: int  # read and written
    probabilities: tuple[float, ...] = ()  # of each choice, if they were wanted and the back end has them
    is_vetted: bool = True  # False for a stored reply from before thoughts without an opening tag were recognised


class ChatModel(Protocol):
    """A `ChatModel` is a back end that answers questions in words."""

    def reply(self, questions: Sequence[Question]) -> list[Reply]:
        """Return a reply to each question, which must not depend on the other questions. On failure, raise."""


def may_lack_its_answer(question: Question, reply: Reply) -> bool:
    """Say whether an endpoint's stored reply may have been cut off while the model thought.

    A thought that the server's chat template opened has no tag. So a reply that was not vetted is doubted if it is long
    enough to have reached its limit, and breaks off in mid-sentence.
    """
    if not answer_in(reply.text):
        return True
    if reply.is_vetted or question.is_constrained or THOUGHT_END in reply.text:
        return False
    is_long = len(reply.text) >= _FEWEST_CHARACTERS_PER_TOKEN * question.max_tokens
    return is_long and not reply.text.rstrip().endswith(_ENDINGS_OF_WHOLE_REPLIES)


def user_messages(text: str, image: np.ndarray | None) -> list[dict[str, Any]]:
    """Put a text and an (H, W, 3) uint8 image as the `messages` of OpenAI's chat routes, which vLLM's also take."""
    if image is None:
        return [{"role": "user", "content": text}]

    png = io.BytesIO()
    Image.fromarray(image).save(png, "png")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    content = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]
    return [{"role": "user", "content": content}]


def object_schema(**properties: dict[str, Any]) -> dict[str, Any]:
    """Make the JSON schema of an object with all these keys and no other, as OpenAI's strict mode demands."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def strip_markup(token: str) -> str:
    """Strip the spaces, JSON or Markdown from around an answer."""
    return token.strip(' \n"*.:{}')


def choice_probabilities(choices: Sequence[str], top_tokens: Iterable[tuple[str, float]]) -> tuple[float, ...]:
    """Return each choice's probability, from the likeliest tokens at one place and their log-probabilities.

    They are scaled to add up to 1. There are none if no token spells a choice.
    """
    masses = dict.fromkeys(choices, 0.0)
    for token, log_probability in top_tokens:
        choice = strip_markup(token)
        if choice in masses:
            masses[choice] += math.exp(log_probability)

    total = sum(masses.values())
    if not total:
        return ()
    return tuple(mass / total for mass in masses.values())


@dataclass(frozen=True)
class ReplyStore:
    """A `ReplyStore` keeps one model's replies, each in a file named by its question's key.

    It has no size limit, and never drops a reply.
    """

    folder: Path

    @property
    def is_empty(self) -> bool:
        """The store is empty until a first reply is put in it."""
        return not list_folder(self.folder, "*.json")

    def get(self, question: Question) -> Reply | None:
        """Return the stored reply to a question, or None if there is none or it is damaged."""
        path = self._path_of(question)
        try:
            entry = json.loads(path.read_bytes())
            probabilities = tuple(entry.get("probabilities", ()))
            reply = Reply(entry["reply"], entry["tokens"], probabilities, is_vetted="is_vetted" in entry)
            if entry["checksum"] == _checksum(question, reply):
                return reply
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            pass  # it is damaged, as it is if its checksum differs
        log.warning("%s is damaged, so its question is asked again.", path)
        return None

    def put(self, question: Question, reply: Reply) -> Reply:
        """Store a reply, and return it as `get` will: stripped, and with any invalid character replaced."""
        reply = reply._replace(text=reply.text.encode(errors="replace").decode().strip())
        entry: dict[str, object] = {"question": question.text, "reply": reply.text, "tokens": reply.tokens}
        if reply.probabilities:
            entry["probabilities"] = reply.probabilities
        if reply.is_vetted:
            entry["is_vetted"] = True
        entry["checksum"] = _checksum(question, reply)
        write_json(self._path_of(question), entry)
        return reply

    def _path_of(self, question: Question) -> Path:
        return self.folder / f"{question.key}.json"


def _checksum(question: Question, reply: Reply) -> str:
    return sha256_of_json([question.key, reply.text, reply.tokens, *reply.probabilities])
