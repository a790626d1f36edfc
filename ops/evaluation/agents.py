"""The evaluation loop plays one of these agents: a policy, a language model, or a plain function.

A *label* is a vector that some policies read beside the observation. The *labeller* is the model that makes it: a
*template* turns the *scene*, which is the decoded observation, into a prompt, and the label is the model's hidden state
after reading that. A policy gets its labels from a *feed* while it plays. Its *card* says which kind it needs.

A *world* is one numbered start of the game, and a *slot* is one of the environments that are stepped side by side. An
*unseen text* is a word or sentence of a prompt that training never showed.
"""

import string
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, assert_never

import numpy as np

from ops.envs.environment import Environment
from ops.evaluation.episodes import Agent, EpisodeRow, JaxSlots, Slots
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

_GARBAGE_PROMPTS = 256  # so few that the label cache serves most
_GARBAGE_WORDS = 16  # in each prompt
_GARBAGE_LETTERS = 5  # in each word


@dataclass(frozen=True)
class LabelRequest:
    """A `LabelRequest` asks a feed for a label in each of the N worlds that are still being played."""

    worlds: Sequence[int]  # their numbers
    steps: Sequence[int]  # into each one's episode
    observations: np.ndarray  # (N, size)
    pasts: Sequence[Past]
    frames: Callable[[], np.ndarray]  # (N, H, W, 3), rendered only if asked for


@dataclass(frozen=True)
class LiveFeed:
    """A `LiveFeed` has the labeller read each world's scene, as it did for the training data."""

    env: Environment
    labelling: Labelling
    every: int
    history: int
    unseen_texts: UnseenTexts | None = None  # if given, it is shown every prompt
    instructions: Mapping[int, str] | None = None  # what the policy is asked to do, by world

    def labels(self, request: LabelRequest) -> np.ndarray:
        """Return the (N, width) labels of the worlds' present scenes."""
        spec = self.labelling.spec
        prompt_strings = self.prompts(request)
        self._note_unseen_texts(request, prompt_strings)
        texts = self.labelling.texts_to_read(prompt_strings)

        absent = [None] * len(request.worlds)
        frames = request.frames() if spec.reads_images else absent
        observations = request.observations if spec.sends_observations else absent
        prompts = [
            Prompt(text, frame, observation=observation)
            for text, frame, observation in zip(texts, frames, observations, strict=True)
        ]
        return self.labelling.vectors(prompts)

    def prompts(self, request: LabelRequest) -> list[str]:
        """Return the prompt for each world's present scene."""
        instructions = [self.instructions[world] for world in request.worlds] if self.instructions else []
        labelling = self.labelling
        return prompt_texts(
            self.env, labelling.template, labelling.spec, request.observations, request.pasts, instructions=instructions
        )

    def _note_unseen_texts(self, request: LabelRequest, texts: Sequence[str]) -> None:
        if self.unseen_texts is None:
            return
        usual_template = self.unseen_texts.template
        # Where a condition swaps the template, its new wording is chosen and not drawn, so it doesn't count as unseen.
        if usual_template is not self.labelling.template:
            texts = prompt_texts(self.env, usual_template, self.labelling.spec, request.observations, request.pasts)
        self.unseen_texts.note(request.worlds, texts)


@dataclass(frozen=True)
class ShuffledFeed:
    """A `ShuffledFeed` draws from a bank of training labels, which say nothing about the present scene."""

    bank: np.ndarray  # (labels, width)
    seed: int
    every: int
    history: int = 0
    purpose: str = "shuffled evaluation"  # names its random stream

    def labels(self, request: LabelRequest) -> np.ndarray:
        """Return (N, width) labels from the bank. Each depends only on the seed, the world and the step."""
        bank_rows = []
        for world, step in zip(request.worlds, request.steps, strict=True):
            generator = generator_for(self.purpose, self.seed, world, step)
            bank_rows.append(generator.integers(len(self.bank)))
        return self.bank[bank_rows]


@dataclass(frozen=True)
class GarbageFeed:
    """A `GarbageFeed` has the labeller read random letters, and noise in place of a frame."""

    labelling: Labelling
    every: int
    history: int = 0

    def labels(self, request: LabelRequest) -> np.ndarray:
        """Return the (N, width) labels of garbage prompts. Each depends only on the world and the step."""
        frame_shape = request.frames().shape[1:] if self.labelling.spec.reads_images else None
        prompts = []
        for world, step in zip(request.worlds, request.steps, strict=True):
            number = generator_for("garbage choice", world, step).integers(_GARBAGE_PROMPTS)
            prompts.append(_garbage_prompt(int(number), frame_shape))
        return self.labelling.vectors(prompts)


def _garbage_prompt(number: int, frame_shape: tuple[int, ...] | None) -> Prompt:
    generator = generator_for("garbage prompt", number)
    letters = generator.choice(list(string.ascii_lowercase), (_GARBAGE_WORDS, _GARBAGE_LETTERS))
    text = " ".join("".join(word) for word in letters)
    frame = generator.integers(256, size=frame_shape, dtype=np.uint8) if frame_shape else None
    return Prompt(text, frame)


@dataclass(frozen=True)
class ConstantFeed:
    """A `ConstantFeed` gives the same label at every step."""

    label: np.ndarray  # (width,)
    every: int = 1
    history: int = 0

    def labels(self, request: LabelRequest) -> np.ndarray:
        """Return N copies of the label, as (N, width)."""
        return np.tile(self.label, (len(request.worlds), 1))


Feed = LiveFeed | ShuffledFeed | GarbageFeed | ConstantFeed
"""A feed gives labels, not yet normalised, `every` so many steps. It needs `history` earlier steps to make them."""


def feed_for(card: PolicyCard, *, live: Callable[[], Feed], shuffled: Callable[[], Feed]) -> Feed | None:
    """Make the feed that a policy needs, by calling `live` or `shuffled`. Return None if it needs neither."""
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
    """A `ReactiveAgent` acts by a function of the observations, and of a random generator for each."""

    choose: Callable[[np.ndarray, list[np.random.Generator]], np.ndarray]
    seed: int = 0

    def act(self, slots: Slots) -> np.ndarray:
        """Return the action that `choose` gives for each slot."""
        return self.choose(slots.observations, slots.generators)


def random_agent(action_count: int, seed: int) -> Agent:
    """Return an agent that picks uniformly among discrete actions."""

    def choose(observations: np.ndarray, generators: list[np.random.Generator]) -> np.ndarray:
        equal_logits = np.zeros((len(observations), action_count))
        return sample_actions(equal_logits, generators)

    return ReactiveAgent(choose, seed)


class Guidance(NamedTuple):
    """`Guidance` moves a policy's logits further the way that its label moves them (Lifshitz et al., 2023)."""

    weight: float
    blank: np.ndarray  # (width,): the label that says nothing, which is the mean of training's

    def sharpen(self, policy: Policy, observations: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return (N, actions) guided logits, from those that the policy gave for N observations with their labels."""
        blanks = np.broadcast_to(self.blank, (len(observations), len(self.blank)))
        return (1 + self.weight) * logits - self.weight * policy.logits(observations, blanks)


class PolicyAgent(Agent):
    """A `PolicyAgent` plays a trained policy. Its labels are refreshed and held just as they were in training."""

    def __init__(
        self, policy: Policy, seed: int, *, is_greedy: bool, feed: Feed | None = None, guidance: Guidance | None = None
    ) -> None:
        self.policy = policy
        self.guidance = guidance
        self.seed = seed
        self.feed = feed
        self.period = feed.every if feed else 1
        self.labels: np.ndarray | None = None  # (slots, width), held between refreshes
        self._is_greedy = is_greedy
        # Each entry is one step of all the slots, and the oldest comes first.
        self._recent_steps: deque[Past] = deque(maxlen=feed.history if feed else 0)

    def with_feed(self, feed: Feed) -> "PolicyAgent":
        """Return a new agent that plays the same policy with other labels."""
        return PolicyAgent(self.policy, self.seed, is_greedy=self._is_greedy, feed=feed, guidance=self.guidance)

    def act(self, slots: Slots) -> np.ndarray:
        """Refresh the labels if they are due, and return the policy's action for each slot."""
        slot_count = len(slots.steps)
        if not slots.steps.any():  # a new batch of worlds may have another number of slots
            self._acting = self.policy.start(slot_count)
        self._acting.forget(slots.steps == 0)

        if self.feed and slots.are_at_multiple_of(self.period):
            fresh_labels = self.feed.labels(self._label_request(slots))
            self.labels = np.zeros((slot_count, fresh_labels.shape[1]), np.float32)
            self.labels[slots.playing] = fresh_labels

        logits = self._acting.logits(slots.observations, self.labels)
        if self.guidance:
            logits = self.guidance.sharpen(self.policy, slots.observations, logits)
        return self.policy.select(logits, None if self._is_greedy else slots.generators)

    def observe(self, slots: Slots, before: np.ndarray, actions: np.ndarray) -> bool:
        """Remember the step, for prompts that show a history. A policy never ends an episode itself."""
        self._recent_steps.append(Past(before, actions, slots.rewards))
        return False

    def extra_columns(self, slots: Slots, slot: int) -> EpisodeRow:
        """Return the episode's texts that training never showed, if the feed notes them."""
        if isinstance(self.feed, LiveFeed) and self.feed.unseen_texts:
            return {UNSEEN_TEXTS: self.feed.unseen_texts.take(int(slots.worlds[slot]))}
        return {}

    def _label_request(self, slots: Slots) -> LabelRequest:
        assert isinstance(slots, JaxSlots)
        playing = np.flatnonzero(slots.playing)
        return LabelRequest(
            worlds=slots.worlds[playing].tolist(),
            steps=slots.steps[playing].tolist(),
            observations=slots.observations[playing],
            pasts=[self._past_of(slots, slot) for slot in playing.tolist()],
            frames=lambda: slots.envs.frames()[playing],
        )

    def _past_of(self, slots: Slots, slot: int) -> Past:
        """Return the recent steps of the episode in one slot, without those of the episode before it."""
        episode_start = max(len(self._recent_steps) - int(slots.steps[slot]), 0)
        steps = list(self._recent_steps)[episode_start:]
        observations = np.array([step.observations[slot] for step in steps], np.float32)
        return Past(
            observations.reshape(-1, slots.observations.shape[1]),  # which keeps the width if there are no steps
            np.array([step.actions[slot] for step in steps]),
            np.array([step.rewards[slot] for step in steps]),
        )


@dataclass
class LanguageModelAgent(Agent):
    """A `LanguageModelAgent` has a language model choose each action itself."""

    player: LanguageModelPolicy

    def act(self, slots: Slots) -> np.ndarray:
        """Ask the model for an action in each slot that is playing."""
        assert isinstance(slots, JaxSlots)
        return self.player.choose(slots.envs, slots.playing)

    def extra_columns(self, slots: Slots, slot: int) -> EpisodeRow:
        """Return the model's replies in the episode, the actions that they gave, and how many named no action."""
        assert isinstance(slots, JaxSlots)
        turns = self.player.pop_turns(slots.envs.keys[slot])
        illegal_turns = [turn for turn in turns if not turn.is_legal]
        return {
            "illegal_replies": len(illegal_turns),
            "actions": [turn.action for turn in turns],
            "replies": [turn.reply for turn in turns],
        }
