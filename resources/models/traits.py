"""What a model is to a labeller. Finding out takes torch, so it is done once on a machine, in a process of its own."""

import json
import pkgutil
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from resources.errors import BadInput
from resources.files import cache_folder, sha256_of_json, write_atomically
from resources.runtime.guardian import run_guarded

Kind = Literal["decoder", "text encoder", "vision encoder"]

VERSION = 1  # of what `inspection` finds


@dataclass(frozen=True)
class Traits:
    kind: Kind
    widths: tuple[int, ...]  # of the embeddings, and of each layer's output
    pooling: str  # of its tokens, as it was trained to be read
    has_chat_template: bool = False
    sentence_width: int | None = None  # of sentence-transformers' vector, if it is one of that library's

    @property
    def layers(self) -> int:
        return len(self.widths) - 1

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        return replace(cls(**document), widths=tuple(document["widths"]))


class Question(NamedTuple):
    model: str
    revision: str  # a commit, or a folder's digest
    reads_images: bool
    trust_remote_code: bool

    @property
    def answer_file(self) -> Path:
        return cache_folder() / "models" / f"{sha256_of_json([VERSION, self.revision, self.reads_images])[:32]}.json"


def known_traits(question: Question) -> Traits | None:
    with suppress(OSError, ValueError):
        return Traits.from_json(json.loads(question.answer_file.read_bytes()))
    return None


def traits_of(question: Question) -> Traits:
    if known := known_traits(question):
        return known
    if "torch" in sys.modules:  # there is nothing left to spare
        answer = _answer(json.dumps(question))
    else:
        command = [sys.executable, "-P", "-m", __name__, json.dumps(question)]
        asked = run_guarded(command)
        failure = {"problem": f"labeller.model: {question.model} can't be inspected. {asked.stderr[-300:]}"}
        answer = failure if asked.returncode else json.loads(asked.stdout.splitlines()[-1])
    if "problem" in answer:
        raise BadInput(answer["problem"], field="labeller.model")
    with suppress(OSError):
        write_atomically(question.answer_file, json.dumps(answer).encode())
    return Traits.from_json(answer)


def _answer(question: str) -> dict[str, Any]:
    try:
        return asdict(pkgutil.resolve_name("resources.models.inspection:inspect_model")(*json.loads(question)))
    except BadInput as error:
        return {"problem": error.message}


if __name__ == "__main__":
    print("\n" + json.dumps(_answer(sys.argv[1])))
