"""Where a policy's hidden states come from while it plays."""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import assert_never

import numpy as np

from ops.envs.environment import Environment
from ops.evaluation.unseen_texts import UnseenTexts
from ops.llm.labels.labelling import Labelling
from ops.llm.text.prompting import Past, prompt_texts
from ops.policies.arms import SecondInput
from ops.policies.card import PolicyCard
from ops.randomness import generator_for
from resources.models.labeller import Prompt

GARBAGE_PROMPTS, GARBAGE_WORDS = 256, 16


@dataclass(frozen=True)
class LabelRequest:
    """The worlds that are still being played, at one step."""

    worlds: Sequence[int]
    steps: Sequence[int]  # into each one's episode
    observations: np.ndarray
    pasts: Sequence[Past]
    frames: Callable[[], np.ndarray]  # rendered only if asked for


@dataclass(frozen=True)
class LiveFeed:
    env: Environment
    labelling: Labelling
    every: int
    history: int
    unseen_texts: UnseenTexts | None = None

    def labels(self, request: LabelRequest) -> np.ndarray:
        spec, nothing = self.labelling.spec, [None] * len(request.worlds)
        texts = prompt_texts(self.env, self.labelling.template, spec, request.observations, request.pasts)
        self._note(request, texts)
        frames = request.frames() if spec.reads_images else nothing
        observations = request.observations if spec.sends_observations else nothing
        parts = zip(texts, frames, observations, strict=True)
        return self.labelling.vectors([Prompt(text, frame, observation=seen) for text, frame, seen in parts])

    def _note(self, request: LabelRequest, texts: Sequence[str]) -> None:
        if self.unseen_texts is None:
            return
        template = self.unseen_texts.template
        if template is not self.labelling.template:
            texts = prompt_texts(self.env, template, self.labelling.spec, request.observations, request.pasts)
        self.unseen_texts.note(request.worlds, texts)


@dataclass(frozen=True)
class ShuffledFeed:
    bank: np.ndarray
    seed: int
    every: int
    history: int = 0
    purpose: str = "shuffled evaluation"

    def labels(self, request: LabelRequest) -> np.ndarray:
        moments = zip(request.worlds, request.steps, strict=True)
        generators = [generator_for(self.purpose, self.seed, world, step) for world, step in moments]
        return self.bank[[generator.integers(len(self.bank)) for generator in generators]]


@dataclass(frozen=True)
class GarbageFeed:
    """The model reads random letters, and noise in place of a frame. They are few, so the cache serves most."""

    labelling: Labelling
    every: int
    history: int = 0

    def labels(self, request: LabelRequest) -> np.ndarray:
        moments = zip(request.worlds, request.steps, strict=True)
        numbers = [generator_for("garbage choice", *moment).integers(GARBAGE_PROMPTS) for moment in moments]
        shape = request.frames().shape[1:] if self.labelling.spec.reads_images else None
        return self.labelling.vectors([garbage_prompt(int(number), shape) for number in numbers])


def garbage_prompt(number: int, frame_shape: tuple[int, ...] | None) -> Prompt:
    generator = generator_for("garbage prompt", number)
    text = " ".join(map("".join, generator.choice(list(string.ascii_lowercase), (GARBAGE_WORDS, 5))))
    return Prompt(text, generator.integers(256, size=frame_shape, dtype=np.uint8) if frame_shape else None)


@dataclass(frozen=True)
class ConstantFeed:
    label: np.ndarray
    every: int = 1
    history: int = 0

    def labels(self, request: LabelRequest) -> np.ndarray:
        return np.tile(self.label, (len(request.worlds), 1))


Feed = LiveFeed | ShuffledFeed | GarbageFeed | ConstantFeed
"""Each gives raw (N, width) labels `every` so many steps, and needs `history` earlier steps for them."""


def feed_for(card: PolicyCard, *, live: Callable[[], Feed], shuffled: Callable[[], Feed]) -> Feed | None:
    """The one that the policy's arm declares."""
    match card.second_input:
        case SecondInput.NONE | SecondInput.ZEROS | SecondInput.TEACHER:
            return None
        case SecondInput.LABELS:
            return live()
        case SecondInput.SHUFFLED:
            return shuffled()
        case unknown:
            assert_never(unknown)
