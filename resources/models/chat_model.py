"""The protocol of a model that answers in words."""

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

# A prompt as the messages of OpenAI's chat routes, which vLLM's also take.


def user_messages(text: str, image: np.ndarray | None) -> list[dict[str, Any]]:
    if image is None:
        return [{"role": "user", "content": text}]
    png = io.BytesIO()
    Image.fromarray(image).save(png, "png")
    picture = {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"}
    return [{"role": "user", "content": [{"type": "text", "text": text}, {"type": "image_url", "image_url": picture}]}]


TOP_TOKENS = 20  # the most whose probabilities OpenAI and vLLM give


class Question(NamedTuple):
    text: str  # a user's turn
    seed: int
    max_tokens: int
    choices: tuple[str, ...] = ()  # if there are any, the reply must be one of them
    image: np.ndarray | None = None  # (H, W, 3) uint8, after the text
    schema: dict[str, Any] | None = None  # the reply must be JSON that fits it
    wants_probabilities: bool = False  # of the choices, which must then be one token each

    @property
    def prompt(self) -> Prompt:
        return Prompt(self.text, self.image)

    @property
    def key(self) -> str:
        optional = (None if self.image is None else self.prompt.key, self.schema, self.wants_probabilities)
        return sha256_of_json([self.text, self.seed, self.max_tokens, self.choices, *filter(None, optional)])


class Reply(NamedTuple):
    text: str
    tokens: int  # read and written
    probabilities: tuple[float, ...] = ()  # of each choice, if they were wanted and the back end has them


def object_schema(**properties: dict[str, Any]) -> dict[str, Any]:
    """With every key required and no other allowed, as OpenAI's strict mode demands."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def bare(token: str) -> str:
    """Without the JSON or Markdown around an answer."""
    return token.strip(' \n"*.:{}')


def probabilities_of(choices: Sequence[str], tokens: Iterable[tuple[str, float]]) -> tuple[float, ...]:
    """From the likeliest tokens at one place, with their log-probabilities. Empty if none spells a choice."""
    masses = dict.fromkeys(choices, 0.0)
    for token, log_probability in tokens:
        if bare(token) in masses:
            masses[bare(token)] += math.exp(log_probability)
    total = sum(masses.values())
    return tuple(mass / total for mass in masses.values()) if total else ()


class ChatModel(Protocol):
    def reply(self, questions: Sequence[Question]) -> list[Reply]:
        """A reply must not depend on the other questions. On failure, raise."""


# One model's replies, each in a file named by its question. Unlike the label cache, nothing is ever dropped.


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplyStore:
    folder: Path

    @property
    def is_empty(self) -> bool:
        return not list_folder(self.folder, "*.json")

    def get(self, question: Question) -> Reply | None:
        path = self.folder / f"{question.key}.json"
        try:
            entry = json.loads(path.read_bytes())
            reply = Reply(entry["reply"], entry["tokens"], tuple(entry.get("probabilities", ())))
            if entry["checksum"] == _checksum(question, reply):
                return reply
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            pass
        log.warning("%s is damaged, so its question is asked again.", path)
        return None

    def put(self, question: Question, reply: Reply) -> Reply:
        """Returns it as it will be found."""
        reply = reply._replace(text=reply.text.encode(errors="replace").decode().strip())
        entry: dict[str, object] = {"question": question.text, "reply": reply.text, "tokens": reply.tokens}
        entry |= {"probabilities": reply.probabilities} if reply.probabilities else {}
        write_json(self.folder / f"{question.key}.json", entry | {"checksum": _checksum(question, reply)})
        return reply


def _checksum(question: Question, reply: Reply) -> str:
    return sha256_of_json([question.key, reply.text, reply.tokens, *reply.probabilities])
