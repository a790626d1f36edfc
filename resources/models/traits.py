"""A model's traits are what planning must know of it: its kind, its widths, and how it was trained to be read.

Finding them takes torch. So it is done once on a machine, in a child process that runs this module, and the answer is
kept in the cache folder.
"""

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

INSPECTION_VERSION = 1  # raise it when `resources.models.inspection` would find other traits for the same model


@dataclass(frozen=True)
class Traits:
    """`Traits` describes a model whose hidden states are to be pooled into one vector for each prompt."""

    kind: Kind
    widths: tuple[int, ...]  # of the embeddings, and of each layer's output
    pooling: str  # of its tokens, as it was trained to be read
    has_chat_template: bool = False
    sentence_width: int | None = None  # of sentence-transformers' vector, if it is one of that library's

    @property
    def layers(self) -> int:
        """The model has so many layers, not counting its embeddings."""
        return len(self.widths) - 1

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        """Read traits that were stored as JSON, where `widths` is a list."""
        return replace(cls(**document), widths=tuple(document["widths"]))


class TraitsQuery(NamedTuple):
    """A `TraitsQuery` names the model whose traits are wanted. Its fields are the arguments of `inspect_model`."""

    model: str
    revision: str  # a commit, or a folder's digest
    reads_images: bool
    trust_remote_code: bool


def cached_traits(question: TraitsQuery) -> Traits | None:
    """Return a model's traits if this machine has found them before."""
    try:
        return Traits.from_json(json.loads(_cache_file(question).read_bytes()))
    except (OSError, ValueError):
        return None


def traits_of(question: TraitsQuery) -> Traits:
    """Return a model's traits, from the cache or else by inspecting it. Raise `BadInput` if it can't be inspected."""
    traits = cached_traits(question)
    if traits:
        return traits

    is_torch_loaded = "torch" in sys.modules  # then a child process would spare nothing
    answer = _inspect_here(question) if is_torch_loaded else _inspect_in_child_process(question)
    if "problem" in answer:
        raise BadInput(answer["problem"], field="labeller.model")

    with suppress(OSError):
        write_atomically(_cache_file(question), json.dumps(answer).encode())
    return Traits.from_json(answer)


def _cache_file(question: TraitsQuery) -> Path:
    key = sha256_of_json([INSPECTION_VERSION, question.revision, question.reads_images])
    return cache_folder() / "models" / f"{key[:32]}.json"


def _inspect_here(question: TraitsQuery) -> dict[str, Any]:
    """Return a model's traits as JSON, or else `{"problem": message}`."""
    # That module is imported only now, since it imports both torch and this one.
    inspect_model = pkgutil.resolve_name("resources.models.inspection:inspect_model")
    try:
        return asdict(inspect_model(*question))
    except BadInput as error:
        return {"problem": error.message}


def _inspect_in_child_process(question: TraitsQuery) -> dict[str, Any]:
    """Return what `_inspect_here` gives in a child process."""
    child = run_guarded([sys.executable, "-P", "-m", __name__, json.dumps(question)])
    if child.returncode != 0:
        return {"problem": f"labeller.model: {question.model} can't be inspected. {child.stderr[-300:]}"}
    return json.loads(child.stdout.splitlines()[-1])


if __name__ == "__main__":
    # The answer has the last line to itself, whatever the model's own code has printed.
    print("\n" + json.dumps(_inspect_here(TraitsQuery(*json.loads(sys.argv[1])))))
