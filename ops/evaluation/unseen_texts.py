"""Evaluation notes which texts an episode shows that training never did.

Some policies read a model's hidden state for a *prompt*, which a *template* writes about each step. A *text* is a word
of a prompt that is new, in whatever sentence it comes, or a new sentence that has no new word.

What a policy makes of such a text is partly luck, and every *world*, or numbered start of the game, that shows the text
shares that luck. So each episode's texts are recorded, and comparisons widen their intervals for them.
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

_MOST_PROMPTS = 100_000  # that are read of a dataset; a text that is too rare to be among them counts as unseen

_SENTENCE_END = re.compile(r"(?<=[.!?;])\s+")
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class TrainingTexts:
    """`TrainingTexts` are the lines, sentences and words of the prompts that a policy was trained on."""

    lines: frozenset[str]
    sentences: frozenset[str]
    words: frozenset[str]

    @classmethod
    def of(cls, prompts: Iterable[str]) -> Self:
        """Split prompts into their lines, sentences and words."""
        lines = frozenset(line for prompt in prompts for line in prompt.splitlines())
        sentences = frozenset(sentence for line in lines for sentence in _sentences_of(line))
        words = frozenset(word for sentence in sentences for word in _WORD.findall(sentence))
        return cls(lines, sentences, words)

    def with_fixed_texts_of(self, prompts: Sequence[str]) -> Self:
        """Count as seen what all these prompts share. A template's own wording was chosen, and so has no luck."""
        each = [type(self).of([prompt]) for prompt in prompts]
        return type(self)(
            lines=self.lines | frozenset.intersection(*(texts.lines for texts in each)),
            sentences=self.sentences | frozenset.intersection(*(texts.sentences for texts in each)),
            words=self.words | frozenset.intersection(*(texts.words for texts in each)),
        )

    def unseen_in(self, prompt: str) -> set[str]:
        """Return each text in a prompt that training never showed."""
        unseen = set()
        new_lines = [line for line in prompt.splitlines() if line not in self.lines]
        for line in new_lines:
            for sentence in _sentences_of(line):
                if sentence not in self.sentences:
                    new_words = [word for word in _WORD.findall(sentence) if word not in self.words]
                    unseen.update(new_words or [sentence])
        return unseen


def _sentences_of(line: str) -> list[str]:
    """Split a line into sentences, in lower case."""
    return [sentence for sentence in _SENTENCE_END.split(line.strip().casefold()) if sentence]


def training_texts_of(checkpoint: Artifact, store: ArtifactStore) -> TrainingTexts | None:
    """Read the prompts behind a checkpoint. An imported one has none, and any that were deleted count as unseen."""
    ancestors = lineage(store, [checkpoint], with_starts=True)
    shards = [ancestor for ancestor in ancestors if ancestor.ref.asset == "prompts"]
    if not shards:
        return None
    return _read_shards(tuple((shard.artifact.path, shard.ref.digest) for shard in shards if shard.artifact))


@functools.lru_cache(maxsize=1)  # a dataset's policies are evaluated one after another
def _read_shards(paths_and_digests: tuple[tuple[Path, str], ...]) -> TrainingTexts:
    """Read an equal share of prompts from each shard. The digests serve only as part of the cache's key."""
    prompts: set[str] = set()
    for path, _ in paths_and_digests:
        rows = slice(0, _MOST_PROMPTS // len(paths_and_digests) + 1)
        prompts.update(read_table(Artifact.open(path), PROMPTS, rows)["prompt"].unique())
    return TrainingTexts.of(prompts)


class UnseenTexts:
    """`UnseenTexts` collects the unseen texts of each episode that is being played.

    A text is listed once for each time that it appears, however many steps it then stays.
    """

    def __init__(self, training: TrainingTexts, template: Template) -> None:
        self.template = template  # the one for play, even where a condition plays with another
        self._training = training
        self._appeared: defaultdict[int, list[str]] = defaultdict(list)  # by world
        self._showing: dict[int, set[str]] = {}  # by world, in its latest prompt

    def note(self, worlds: Sequence[int], prompts: Sequence[str]) -> None:
        """Take in each world's next prompt."""
        for world, prompt in zip(worlds, prompts, strict=True):
            unseen = self._training.unseen_in(prompt)
            newly_shown = unseen - self._showing.get(world, set())
            self._appeared[world] += sorted(newly_shown)
            self._showing[world] = unseen

    def take(self, world: int) -> list[str]:
        """Return the texts of an episode that is over, and forget it."""
        self._showing.pop(world, None)
        return self._appeared.pop(world, [])
