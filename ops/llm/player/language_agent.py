"""A `LanguageModelPolicy` plays many worlds at once, by asking a chat model for each action.

Its `Prompter` writes what the model is asked, and reads the action from its reply.

The model is called the *player*. A *world* is one copy of the game, in a numbered *slot*, and a *scene* is its
observation in words. A *harnessed* prompt adds worked examples, recent steps and the actions that are possible now. A
*constrained* reply can be nothing but an action's name.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ops.envs.environment import Environment
from ops.envs.worlds import JaxVectorEnv
from ops.execution.settings import ExecutionSettings
from ops.job import Job
from ops.llm.chat.backends import load_chat_model
from ops.llm.player.examples import FIELD
from ops.llm.player.settings import Example, PlayerSpec
from ops.randomness import key_for
from resources.errors import BadInput
from resources.files import sha256_of_json
from resources.models.chat_model import ChatModel, Question, Reply, may_lack_its_answer
from resources.models.thinking import answer_in
from resources.plugins import Locations
from resources.store.label_cache import LabelCache

# A prompt ends with one of these requests.
_THINK = "What should you do next? Answer in a sentence or two."
_CHOOSE = "Which action do you take? Reply with its name alone."
_THINK_AND_CHOOSE = "What should you do next? Think briefly, then end with a line of the form Action: name"

_ACTION_TOKENS = 24  # room for an action's name, with what surrounds it
_FALLBACK_ACTION = 0  # `noop` in Craftax
_AROUND_THE_ACTION = re.compile(r"(?i)^.*\baction\W*?[:=]|\(.*\)")  # all up to `Action:`, and anything in brackets


class RecentStep(NamedTuple):
    """A `RecentStep` is an earlier step of the episode, as a harnessed prompt tells it."""

    scene: str
    action: str
    reward: float


@dataclass(frozen=True)
class Prompter:
    """A `Prompter` writes the player's prompts for a game with these actions, and reads the model's replies."""

    spec: PlayerSpec
    actions: Sequence[str]  # their names, in order

    def __post_init__(self) -> None:
        for example in self.spec.examples:
            if example.action not in self.actions:
                raise BadInput(
                    f"{FIELD}: an example takes the action {example.action!r}, which this game doesn't have. "
                    "Use examples from the same game.",
                    field=FIELD,
                )

    @cached_property
    def fixed_prefix(self) -> str:
        """Every prompt starts with the rules, the actions and the examples. The model reads them once."""
        paragraphs = [str(self.spec.rules), f"The actions are: {', '.join(self.actions)}."]
        paragraphs.extend(_example_text(example) for example in self.spec.examples)
        return _join_paragraphs(paragraphs)

    def situation(self, scene: str, recent: Sequence[RecentStep], possible: Sequence[str] | None) -> str:
        """Write a prompt up to its closing request: the prefix, recent steps, the scene and the possible actions."""
        paragraphs = []
        for position, step in enumerate(recent):
            ago = len(recent) - position
            paragraphs.append(
                f"{ago} before now:\n{step.scene}\nYou chose {step.action}, for a reward of {step.reward:g}."
            )
        paragraphs.append(f"Now:\n{scene}")
        if possible:
            paragraphs.append(f"Possible now: {', '.join(possible)}.")
        return self.fixed_prefix + _join_paragraphs(paragraphs)

    def named_action(self, reply: str) -> int | None:
        """Return the action that a reply chooses, or None if it chooses none.

        The reply must end with a name, alone on its line or after `Action:`. One that it mentions in passing is no
        choice.
        """
        lines = answer_in(reply).splitlines()
        last_line = lines[-1] if lines else ""
        chosen_words = _words_in(_AROUND_THE_ACTION.sub("", last_line))

        for action, name in enumerate(self.actions):
            if _words_in(name) == chosen_words:
                return action
        return None


def _example_text(example: Example) -> str:
    lines = ["An example:", example.scene]
    if example.note:
        lines.append(f"Reasoning: {example.note}")
    lines.append(f"Action: {example.action}")
    return "\n".join(lines)


def _join_paragraphs(paragraphs: Sequence[str]) -> str:
    """Join paragraphs with a blank line after each, the last too."""
    return "".join(f"{paragraph}\n\n" for paragraph in paragraphs)


def _words_in(text: str) -> list[str]:
    """Split text into lower-case words, so that `Place stone.` and `place_stone` are the same."""
    return re.findall(r"[^\W_]+", text.lower())


class PlayerTurn(NamedTuple):
    """A `PlayerTurn` is one step of the model's play: what it was asked, what it replied, and the action taken."""

    prompt: str
    reply: str
    action: int
    is_legal: bool  # otherwise the reply named no action, and action 0 was played


@dataclass
class _EpisodeRecord:
    """An `_EpisodeRecord` is what the policy remembers of an episode in play."""

    turns: list[PlayerTurn] = field(default_factory=list)
    recent_steps: list[RecentStep] = field(default_factory=list)  # the last `player.history`, for harnessed prompts


class _Decision(NamedTuple):
    """A `_Decision` is what the model needs to choose one world's next action."""

    situation: str  # the prompt without its closing request
    choices: tuple[str, ...]  # the actions that a constrained reply may name
    seed: int


class LanguageModelPolicy:
    """A `LanguageModelPolicy` chooses actions by asking a chat model.

    Each reply is seeded by its world and step, and cached, so an interrupted episode is soon caught up.
    """

    def __init__(self, env: Environment, prompter: Prompter, backend: ChatModel, cache: LabelCache) -> None:
        self._env = env
        self._prompter = prompter
        self._backend = backend
        self._cache = cache
        self._spec = prompter.spec
        self._is_harnessed = prompter.spec.form == "harnessed"
        self._identity = sha256_of_json(prompter.spec.identity())
        self._records: dict[bytes, _EpisodeRecord] = {}  # by the bytes of the episode's key

    def choose(self, worlds: JaxVectorEnv, playing: np.ndarray) -> np.ndarray:
        """Return (N,) actions, one for every slot. The model is asked only where the (N,) mask `playing` is set."""
        slots = np.flatnonzero(playing).tolist()
        records = [self._records.setdefault(worlds.keys[slot].tobytes(), _EpisodeRecord()) for slot in slots]
        scenes = [self._scene_text(scene) for scene in self._env.describe(worlds.observations[slots])]

        decisions = []
        for slot, record, scene in zip(slots, records, scenes, strict=True):
            if record.recent_steps:  # the last action's reward is known only now
                reward = round(float(worlds.rewards[slot]), 4)
                record.recent_steps[-1] = record.recent_steps[-1]._replace(reward=reward)
            decisions.append(self._decision_in(worlds, slot, scene, record.recent_steps))

        actions = np.full(len(playing), _FALLBACK_ACTION, np.int32)
        for slot, record, scene, turn in zip(slots, records, scenes, self._play_turns(decisions), strict=True):
            actions[slot] = turn.action
            record.turns.append(turn)
            if self._is_harnessed and self._spec.history:
                record.recent_steps.append(RecentStep(scene, self._prompter.actions[turn.action], reward=0))
                record.recent_steps = record.recent_steps[-self._spec.history :]
        return actions

    def pop_turns(self, key: np.ndarray) -> list[PlayerTurn]:
        """Return the turns of the finished episode that has this key, and forget the episode."""
        return self._records.pop(key.tobytes()).turns

    def _scene_text(self, scene: Any) -> str:
        if self._spec.scene == "brief":
            return getattr(scene, "brief", str(scene))  # only Craftax's scenes have a brief form
        return str(scene)

    def _decision_in(
        self, worlds: JaxVectorEnv, slot: int, scene: str, recent_steps: Sequence[RecentStep]
    ) -> _Decision:
        possible = None
        if self._is_harnessed and self._env.spec.free_actions:
            possible = self._possible_actions(worlds, slot)

        key = key_for("player", *worlds.keys[slot], worlds.steps[slot])
        return _Decision(
            situation=self._prompter.situation(scene, recent_steps, possible),
            choices=tuple(possible or self._prompter.actions),
            seed=int(key[0]) >> 1,  # 31 bits, so that it fits a signed 32-bit integer
        )

    def _possible_actions(self, worlds: JaxVectorEnv, slot: int) -> list[str]:
        """Name the actions that would have an effect in a world, and those that the game always allows."""
        effects = zip(self._prompter.actions, worlds.effective_actions(slot), strict=True)
        return [name for name, has_effect in effects if has_effect or name in self._env.spec.free_actions]

    def _play_turns(self, decisions: Sequence[_Decision]) -> list[PlayerTurn]:
        """Ask the model to make each decision.

        A constrained reply can hold only an action's name, so any reasoning is asked for first, in its own question.
        """
        thoughts = [""] * len(decisions)
        if self._spec.constrained:
            if self._spec.reasoning_tokens:
                thoughts = self._replies([self._reasoning_question(decision) for decision in decisions])
            questions = [_constrained_question(*pair) for pair in zip(decisions, thoughts, strict=True)]
        else:
            questions = [self._open_question(decision) for decision in decisions]

        turns = []
        for question, thought, reply in zip(questions, thoughts, self._replies(questions), strict=True):
            action = self._prompter.named_action(reply)
            full_reply = f"{thought}\nAction: {reply}" if thought else reply
            if action is None:
                turns.append(PlayerTurn(question.text, full_reply, _FALLBACK_ACTION, is_legal=False))
            else:
                turns.append(PlayerTurn(question.text, full_reply, action, is_legal=True))
        return turns

    def _open_question(self, decision: _Decision) -> Question:
        request = _THINK_AND_CHOOSE if self._spec.reasoning_tokens else _CHOOSE
        return Question(decision.situation + request, decision.seed, self._spec.reasoning_tokens + _ACTION_TOKENS)

    def _reasoning_question(self, decision: _Decision) -> Question:
        return Question(decision.situation + _THINK, decision.seed, self._spec.reasoning_tokens)

    def _replies(self, questions: Sequence[Question]) -> list[str]:
        """Return the text of a reply to each question. The model gets only those that the cache has none for."""
        keys = [sha256_of_json([self._identity, question.key]) for question in questions]
        texts: dict[str, str] = {}
        for key, question in zip(keys, questions, strict=True):
            text = self._cached_text(key, question)
            if text:  # an empty reply is asked for again, since it may have been cut off
                texts[key] = text

        unanswered = {key: question for key, question in zip(keys, questions, strict=True) if key not in texts}
        if unanswered:
            replies = self._backend.reply(list(unanswered.values()))
            for key, reply in zip(unanswered, replies, strict=True):
                texts[key] = reply.text.encode(errors="replace").decode().strip()
                self._cache.put(key, json.dumps({"text": texts[key]}).encode())
        return [texts[key] for key in keys]

    def _cached_text(self, key: str, question: Question) -> str:
        """Return the text of a question's cached reply, or "" if there is none that can be trusted."""
        cached = self._cache.get(key)
        if not cached:
            return ""
        entry = json.loads(cached)
        is_vetted = isinstance(entry, dict)  # an older entry is the text alone
        reply = Reply(entry["text"] if is_vetted else entry, tokens=0, is_vetted=is_vetted)

        is_doubtful = self._spec.backend == "openai" and may_lack_its_answer(question, reply)
        if is_doubtful and self._prompter.named_action(reply.text) is None:
            return ""
        return reply.text


def _constrained_question(decision: _Decision, thought: str) -> Question:
    conclusion = answer_in(thought)
    reasoning = f"Your reasoning: {conclusion}\n\n" if conclusion else ""
    seed = decision.seed + 1  # the reasoning was sampled with the decision's own
    return Question(decision.situation + reasoning + _CHOOSE, seed, _ACTION_TOKENS, decision.choices)


def load_language_policy(job: Job[Any], env: Environment, spec: PlayerSpec) -> LanguageModelPolicy:
    """Start the language model that plays, with a job's locations, execution settings and cache."""
    return start_language_policy(env, spec, job.locations, job.execution, job.label_cache)


def start_language_policy(
    env: Environment, spec: PlayerSpec, locations: Locations, execution: ExecutionSettings, cache: LabelCache
) -> LanguageModelPolicy:
    """Start the chat model that `spec` names, and return a policy that plays `env` with it."""
    prompter = Prompter(spec, env.spec.names_of_actions)
    backend = load_chat_model(
        "player", spec, locations, execution, max_tokens=spec.reasoning_tokens, fixed_prefix=prompter.fixed_prefix
    )
    return LanguageModelPolicy(env, prompter, backend, cache)
