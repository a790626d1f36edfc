"""Playing many worlds at once with a language model."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ops.envs.environment import Environment
from ops.envs.worlds import JaxVectorEnv
from ops.execution.settings import ExecutionSettings
from ops.job import Job
from ops.llm.chat.backends import load_chat_model
from ops.llm.player.examples import FIELD
from ops.llm.player.settings import PlayerSpec
from ops.randomness import key_for
from resources.errors import BadInput
from resources.files import sha256_of_json
from resources.models.chat_model import ChatModel, Question
from resources.plugins import Locations
from resources.store.label_cache import LabelCache

# What the player is asked, and how its reply is read.


THINK = "What should you do next? Answer in a sentence or two."
CHOOSE = "Which action do you take? Reply with its name alone."
THINK_AND_CHOOSE = "What should you do next? Think briefly, then end with a line of the form Action: name"


class Recent(NamedTuple):
    scene: str
    action: str
    reward: float


@dataclass(frozen=True)
class Prompter:
    spec: PlayerSpec
    actions: Sequence[str]

    def __post_init__(self) -> None:
        if unknown := [example.action for example in self.spec.examples if example.action not in self.actions]:
            raise BadInput(
                f"{FIELD}: an example takes the action {unknown[0]!r}, which this game doesn't have. "
                "Use examples from the same game.",
                field=FIELD,
            )

    @cached_property
    def fixed_prefix(self) -> str:
        """What every prompt starts with. The model reads it once."""
        examples = [
            f"An example:\n{scene}\n" + (f"Reasoning: {note}\n" if note else "") + f"Action: {action}"
            for scene, action, note in ((e.scene, e.action, e.note) for e in self.spec.examples)
        ]
        return "\n\n".join([str(self.spec.rules), f"The actions are: {', '.join(self.actions)}.", *examples, ""])

    def situation(self, scene: str, recent: Sequence[Recent], possible: Sequence[str] | None) -> str:
        """All of a prompt but its question."""
        parts = [
            f"{len(recent) - number} before now:\n{seen}\nYou chose {action}, for a reward of {reward:g}."
            for number, (seen, action, reward) in enumerate(recent)
        ]
        parts += [f"Now:\n{scene}", *([f"Possible now: {', '.join(possible)}."] if possible else [])]
        return self.fixed_prefix + "\n\n".join([*parts, ""])

    def named_action(self, reply: str) -> int | None:
        """The reply must end with a name, alone on its line or after `Action:`. One in passing is no choice."""
        if reply.count("<think>") > reply.count("</think>"):
            return None  # it was cut off before it had decided
        last_line = (reply.rpartition("</think>")[2].strip().splitlines() or [""])[-1]
        stated = _words(re.sub(r"(?i)^.*\baction\W*?[:=]|\(.*\)", "", last_line))
        return next((number for number, name in enumerate(self.actions) if _words(name) == stated), None)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


NAME_TOKENS = 24  # room for an action's name, with what surrounds it
FALLBACK = 0  # `noop` in Craftax


class Turn(NamedTuple):
    prompt: str
    reply: str
    action: int
    is_legal: bool  # otherwise the reply named no action, and `FALLBACK` was played


@dataclass
class _Game:
    turns: list[Turn]
    recent: list[Recent]


class LanguageModelPolicy:
    """Each reply is seeded by its world and step, and cached, so an interrupted episode is soon caught up."""

    def __init__(self, env: Environment, prompter: Prompter, backend: ChatModel, cache: LabelCache) -> None:
        self._env, self._prompter, self._backend, self._cache = env, prompter, backend, cache
        self._spec = prompter.spec
        self._identity = sha256_of_json(prompter.spec.identity())
        self._games: dict[bytes, _Game] = {}

    def choose(self, worlds: JaxVectorEnv, playing: np.ndarray) -> np.ndarray:
        """An action for every slot. The model is asked only about those that the mask `playing` selects."""
        slots = np.flatnonzero(playing).tolist()
        names = self._prompter.actions
        is_harnessed = self._spec.form == "harnessed"
        games = [self._games.setdefault(worlds.keys[slot].tobytes(), _Game([], [])) for slot in slots]
        scenes = list(map(self._text, self._env.describe(worlds.observations[slots])))
        situations, choices, seeds = [], [], []
        for slot, game, scene in zip(slots, games, scenes, strict=True):
            if game.recent:
                game.recent[-1] = game.recent[-1]._replace(reward=round(float(worlds.rewards[slot]), 4))
            possible = self._possible(worlds, slot) if is_harnessed and self._env.spec.free_actions else None
            situations.append(self._prompter.situation(scene, game.recent, possible))
            choices.append(tuple(possible or names))
            seeds.append(int(key_for("player", *worlds.keys[slot], worlds.steps[slot])[0]) >> 1)

        actions = np.full(len(playing), FALLBACK, np.int32)
        for slot, game, scene, turn in zip(slots, games, scenes, self._ask(situations, choices, seeds), strict=True):
            actions[slot] = turn.action
            game.turns.append(turn)
            if is_harnessed and self._spec.history:
                game.recent = [*game.recent, Recent(scene, names[turn.action], 0)][-self._spec.history :]
        return actions

    def take_turns(self, key: np.ndarray) -> list[Turn]:
        """Those of the finished episode that has this key."""
        return self._games.pop(key.tobytes()).turns

    def _ask(self, situations: list[str], choices: list[tuple[str, ...]], seeds: list[int]) -> list[Turn]:
        spec, thoughts = self._spec, [""] * len(situations)
        if not spec.constrained:
            request = THINK_AND_CHOOSE if spec.reasoning_tokens else CHOOSE
            tokens = spec.reasoning_tokens + NAME_TOKENS
            questions = [Question(text + request, seed, tokens) for text, seed in zip(situations, seeds, strict=True)]
        else:
            if spec.reasoning_tokens:
                asked = zip(situations, seeds, strict=True)
                thoughts = self._replies([Question(text + THINK, seed, spec.reasoning_tokens) for text, seed in asked])
            questions = [
                Question(
                    text + (f"Your reasoning: {thought}\n\n" if thought else "") + CHOOSE, seed + 1, NAME_TOKENS, own
                )
                for text, thought, seed, own in zip(situations, thoughts, seeds, choices, strict=True)
            ]
        turns = []
        for question, thought, reply in zip(questions, thoughts, self._replies(questions), strict=True):
            action = self._prompter.named_action(reply)
            said = f"{thought}\nAction: {reply}" if thought else reply
            turns.append(Turn(question.text, said, FALLBACK if action is None else action, action is not None))
        return turns

    def _replies(self, questions: Sequence[Question]) -> list[str]:
        keys = [sha256_of_json([self._identity, question.key]) for question in questions]
        # An empty reply is asked for again, since it may have been cut off.
        known = {key: text for key in keys if (value := self._cache.get(key)) and (text := json.loads(value))}
        if missing := {key: question for key, question in zip(keys, questions, strict=True) if key not in known}:
            replies = self._backend.reply(list(missing.values()))
            for key, reply in zip(missing, replies, strict=True):
                known[key] = reply.text.encode(errors="replace").decode().strip()
                self._cache.put(key, json.dumps(known[key]).encode())
        return [known[key] for key in keys]

    def _text(self, scene: Any) -> str:
        return getattr(scene, "brief", str(scene)) if self._spec.scene == "brief" else str(scene)

    def _possible(self, worlds: JaxVectorEnv, slot: int) -> list[str]:
        listed = zip(self._prompter.actions, worlds.effective_actions(slot), strict=True)
        return [name for name, has_effect in listed if has_effect or name in self._env.spec.free_actions]


def load_language_policy(job: Job[Any], env: Environment, spec: PlayerSpec) -> LanguageModelPolicy:
    return start_language_policy(env, spec, job.locations, job.execution, job.label_cache)


def start_language_policy(
    env: Environment, spec: PlayerSpec, locations: Locations, execution: ExecutionSettings, cache: LabelCache
) -> LanguageModelPolicy:
    prompter = Prompter(spec, env.spec.names_of_actions)
    backend = load_chat_model(
        "player", spec, locations, execution, max_tokens=spec.reasoning_tokens, fixed_prefix=prompter.fixed_prefix
    )
    return LanguageModelPolicy(env, prompter, backend, cache)
