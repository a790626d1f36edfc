"""What the player is asked, and how its reply is read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ops.player.examples import FIELD
from ops.player.settings import PlayerSpec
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
        """After the last `Action:`, or alone on the last line. A mention in passing, such as "do", is no choice."""
        stated = re.findall(r"(?im)\baction\W*?[:=][^\w\n]*\s*([^\n.,;(]*)", reply)
        words = re.findall(r"[^\W_]+", (stated or reply.strip().splitlines() or [""])[-1].lower())
        names = ["_".join(re.findall(r"[^\W_]+", name.lower())) for name in self.actions]
        candidates = ["_".join(words[:count]) for count in range(len(words), 0, -1)] if stated else ["_".join(words)]
        return next((names.index(name) for name in candidates if name in names), None)
