"""A skill's `skill.json` records everything that was said and decided about it.

A *skill* is a *chain* of tasks, whose last is its *goal*. Its *author*, usually a language model, writes it as a
*module* of code, or chooses from menus that Craftline turns into one. It is trained briefly in a *trial*, after which
the author may revise it, and then in full. A *test* measures its success on fresh episodes.
"""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import BaseModel, Field

from ops.studies.skills.settings import RECORD
from resources.store.artifact import Artifact


class SkillFailed(Exception):
    """A skill can't be learned. The message becomes the `reason` in its record."""


def amounts_in_words(counts: Mapping[str, int]) -> str:
    """Return words such as "2 wood, 1 stone", or "nothing"."""
    amounts = [f"{count} {name}" for name, count in counts.items() if count]
    return ", ".join(amounts) if amounts else "nothing"


class Statement(BaseModel):
    """A `Statement` is what an author who chooses from menus says about a goal."""

    needs: dict[str, int]  # how many of each item, tool or block
    walk_toward: str  # a thing on the map, or "nothing"

    @property
    def words(self) -> str:
        """The statement reads as this sentence, in prompts and in the module's docstring."""
        return f"It needs {amounts_in_words(self.needs)}, and walks toward {self.walk_toward}."


class Exchange(BaseModel):
    """An `Exchange` is one question to the model, with its reply."""

    purpose: str  # the template's name
    prompt: str
    reply: str
    tokens: int  # read and written


class Validation(BaseModel):
    """A `Validation` is one version of a skill's code, with the reason if it was rejected."""

    code: str
    error: str | None


class SuccessTest(BaseModel):
    """A `SuccessTest` is the result of playing fresh worlds to their ends, at one step of a skill's training."""

    step: int
    rates: list[float]  # for each task, the share of episodes that got past it
    words: str  # how the episodes went
    # The last two are filled in only where an author may revise the skill.
    facts: str = Field(default="", exclude_if=lambda facts: not facts)  # what the goal took, and where failures stalled
    used_up: dict[str, int] | None = Field(default=None, exclude_if=lambda items: items is None)  # by meeting the goal

    @property
    def success(self) -> float:
        """An episode succeeds if it gets past the last task, and this share of them did."""
        return self.rates[-1]


class SkillRecord(BaseModel):
    """A `SkillRecord` is the content of `skill.json`. Prompt templates read the earlier ones, as `skills`."""

    status: Literal["learned", "failed", "not tried"] = "not tried"
    reason: str = ""  # why it was not learned
    stops: bool = False  # whether later skills are left untried
    name: str | None = None  # None if the author never got as far as a name
    description: str = ""
    statement: Statement | None = Field(default=None, exclude_if=lambda statement: statement is None)
    tasks: list[str] = []  # the chain's labels
    defines: list[str] = []  # the names of the tasks that are new
    uses: list[str] = []  # the names of the tasks that come from earlier skills
    steps: int = 0  # of training, with its trials
    tests: list[SuccessTest] = []  # their steps count from the skill's start
    exchanges: list[Exchange] = []
    validations: list[Validation] = []

    @property
    def tokens(self) -> int:
        """The model read and wrote this many tokens for the skill."""
        return sum(exchange.tokens for exchange in self.exchanges)

    @classmethod
    def read(cls, skill: Artifact) -> Self:
        """Read the record of a `skill` or `random_skill` artifact."""
        return cls.model_validate(skill.read_json(RECORD))
