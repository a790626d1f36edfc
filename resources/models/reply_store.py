"""One model's replies, each in a file named by its question. Unlike the label cache, nothing is ever dropped."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from resources.files import list_folder, sha256_of_json, write_json
from resources.models.chat_model import Question, Reply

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
