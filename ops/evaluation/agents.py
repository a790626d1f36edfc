"""The agents that the evaluation loop plays: a policy with its labels, a language model, or a plain function."""

import string
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import assert_never

import numpy as np

from ops.envs.environment import Environment
from ops.evaluation.episodes import Agent, JaxSlots, Row, Slots
from ops.evaluation.settings import UNSEEN_TEXTS
from ops.evaluation.unseen_texts import UnseenTexts
from ops.llm.labels.labelling import Labelling
from ops.llm.player.language_agent import LanguageModelPolicy
from ops.llm.text.prompting import Past, prompt_texts
from ops.policies.arms import SecondInput
from ops.policies.card import PolicyCard
from ops.policies.policy import Policy
from ops.randomness import generator_for, sample_actions
from resources.models.labeller import Prompt

# Where a policy's hidden states come from while it plays.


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


@dataclass
class ReactiveAgent(Agent):
    """It needs only the observations, and a stream of noise for each."""

    choose: Callable[[np.ndarray, list[np.random.Generator]], np.ndarray]
    seed: int = 0

    def act(self, slots: Slots) -> np.ndarray:
        return self.choose(slots.observations, slots.generators)


def random_agent(action_count: int, seed: int) -> Agent:
    return ReactiveAgent(lambda seen, generators: sample_actions(np.zeros((len(seen), action_count)), generators), seed)


class PolicyAgent(Agent):
    """Labels are refreshed and held as in training."""

    def __init__(self, policy: Policy, seed: int, *, is_greedy: bool, feed: Feed | None = None) -> None:
        self.policy, self.seed, self._is_greedy, self.feed = policy, seed, is_greedy, feed
        self.period = feed.every if feed else 1
        self.labels: np.ndarray | None = None
        self._recent: deque[Past] = deque(maxlen=feed.history if feed else 0)  # each across all slots

    def with_feed(self, feed: Feed) -> "PolicyAgent":
        return PolicyAgent(self.policy, self.seed, is_greedy=self._is_greedy, feed=feed)

    def act(self, slots: Slots) -> np.ndarray:
        if not slots.steps.any():
            self._acting = self.policy.start(len(slots.steps))
        self._acting.forget(slots.steps == 0)
        if self.feed and slots.are_at_multiple_of(self.period):
            fresh = self.feed.labels(self._request(slots))
            self.labels = np.zeros((len(slots.steps), fresh.shape[1]), np.float32)
            self.labels[slots.playing] = fresh
        logits = self._acting.logits(slots.observations, self.labels)
        return self.policy.select(logits, None if self._is_greedy else slots.generators)

    def observe(self, slots: Slots, before: np.ndarray, actions: np.ndarray) -> bool:
        self._recent.append(Past(before, actions, slots.rewards))
        return False

    def notes(self, slots: Slots, slot: int) -> Row:
        if isinstance(self.feed, LiveFeed) and self.feed.unseen_texts:
            return {UNSEEN_TEXTS: self.feed.unseen_texts.take(int(slots.worlds[slot]))}
        return {}

    def _request(self, slots: Slots) -> LabelRequest:
        assert isinstance(slots, JaxSlots)
        playing, recent = np.flatnonzero(slots.playing), list(self._recent)
        steps, pasts = slots.steps[playing].tolist(), []
        for slot, step in zip(playing, steps, strict=True):
            own = recent[max(len(recent) - step, 0) :]  # what came before is another episode's
            seen, actions, rewards = (np.array([past[part][slot] for past in own]) for part in range(3))
            pasts.append(Past(seen.astype(np.float32).reshape(-1, slots.observations.shape[1]), actions, rewards))
        worlds, observations = slots.worlds[playing].tolist(), slots.observations[playing]
        return LabelRequest(worlds, steps, observations, pasts, lambda: slots.envs.frames()[playing])


@dataclass
class LanguageModelAgent(Agent):
    player: LanguageModelPolicy

    def act(self, slots: Slots) -> np.ndarray:
        assert isinstance(slots, JaxSlots)
        return self.player.choose(slots.envs, slots.playing)

    def notes(self, slots: Slots, slot: int) -> Row:
        assert isinstance(slots, JaxSlots)
        _, replies, actions, are_legal = zip(*self.player.take_turns(slots.envs.keys[slot]), strict=True)
        return {"illegal_replies": are_legal.count(False), "actions": list(actions), "replies": list(replies)}
