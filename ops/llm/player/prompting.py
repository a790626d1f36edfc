"""What the player is asked, and how its reply is read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ops.llm.player.examples import FIELD
from ops.llm.player.settings import PlayerSpec
from resources.errors import BadInput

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
