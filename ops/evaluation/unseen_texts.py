"""Noting which texts an episode shows that training never did.

What a policy makes of such a text is partly luck, and every world that shows the text shares that luck. A text is a
new word, in whatever sentence it comes, or a new sentence that has no new word.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ops.llm.text.settings import PROMPTS
from ops.llm.text.template import Template
from resources.store.artifact import Artifact
from resources.store.lineage import lineage
from resources.store.store import ArtifactStore
from resources.store.tables import read_table

MOST_PROMPTS = 100_000  # that are read of a dataset; a text that is too rare to be among them counts as unseen

_SENTENCE_END = re.compile(r"(?<=[.!?;])\s+")
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class TrainingTexts:
    """The lines, sentences and words of the prompts that a policy was trained on."""

    lines: frozenset[str]
    sentences: frozenset[str]
    words: frozenset[str]

    @classmethod
    def of(cls, prompts: Iterable[str]) -> Self:
        """Take these prompts apart."""
        lines = frozenset(line for prompt in prompts for line in prompt.splitlines())
        sentences = frozenset(sentence for line in lines for sentence in _sentences_of(line))
        words = frozenset(word for sentence in sentences for word in _WORD.findall(sentence))
        return cls(lines, sentences, words)

    def unseen_in(self, prompt: str) -> set[str]:
        """Name each text in a prompt that training never showed."""
        unseen = set()
        new_lines = [line for line in prompt.splitlines() if line not in self.lines]
        for line in new_lines:
            for sentence in _sentences_of(line):
                if sentence not in self.sentences:
                    new_words = [word for word in _WORD.findall(sentence) if word not in self.words]
                    unseen.update(new_words or [sentence])
        return unseen


def _sentences_of(line: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(line.strip().casefold()) if sentence]


def training_texts_of(checkpoint: Artifact, store: ArtifactStore) -> TrainingTexts | None:
    """Read the prompts behind a checkpoint. An imported one has none, and any that were deleted count as unseen."""
    shards = [
        ancestor for ancestor in lineage(store, [checkpoint], with_starts=True) if ancestor.ref.asset == "prompts"
    ]
    if not shards:
        return None
    return _read(tuple((shard.artifact.path, shard.ref.digest) for shard in shards if shard.artifact))


@functools.lru_cache(maxsize=1)  # a dataset's policies are evaluated one after another
def _read(paths_and_digests: tuple[tuple[Path, str], ...]) -> TrainingTexts:
    prompts: set[str] = set()
    for path, _ in paths_and_digests:
        rows = slice(0, MOST_PROMPTS // len(paths_and_digests) + 1)
        prompts.update(read_table(Artifact.open(path), PROMPTS, rows)["prompt"].unique())
    return TrainingTexts.of(prompts)


class UnseenTexts:
    """The unseen texts of each episode that is being played. A text is listed once for each time that it appears."""

    def __init__(self, training: TrainingTexts, template: Template) -> None:
        self.template = template  # that of training, even where a condition plays with another
        self._training = training
        self._appeared: defaultdict[int, list[str]] = defaultdict(list)
        self._showing: dict[int, set[str]] = {}

    def note(self, worlds: Sequence[int], prompts: Sequence[str]) -> None:
        """Take in each world's next prompt."""
        for world, prompt in zip(worlds, prompts, strict=True):
            unseen = self._training.unseen_in(prompt)
            self._appeared[world] += sorted(unseen - self._showing.get(world, set()))
            self._showing[world] = unseen

    def take(self, world: int) -> list[str]:
        """Give the texts of an episode that is over, and forget it."""
        self._showing.pop(world, None)
        return self._appeared.pop(world, [])
