"""The `player` settings describe the language model that plays, as a user names it and as it is pinned.

The model is asked for each action, with a prompt that holds the *scene*, which is the observation in words. To *pin* a
name is to replace it with its content or its exact version, so that a change to that rebuilds what depends on it.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ops.llm.chat.settings import ChatSettings
from ops.settings import AnyCase, Conflict, Count, Listed, NonNegative, Settings, Whole

PLAYER = "llm"
"""The language model has this name among the agents that are evaluated."""


class Example(Settings):
    """An `Example` is one worked step for a prompt: a scene, the action taken, and a note on why, if any."""

    scene: str
    action: str
    note: str


class _SharedPlayerSettings(ChatSettings):
    """`_SharedPlayerSettings` are the keys that the experiment file's section and the pinned player both have."""

    form: Annotated[Literal["plain", "harnessed"], AnyCase] = Field(
        "plain",
        description="`plain` gives the rules, the actions and the scene. `harnessed` adds examples, recent steps and "
        "the actions that are possible now.",
    )
    rules: str | None = Field(None, description="How the prompt starts. Empty is Craftax's rules, as in `full`.")
    scene: Annotated[Literal["brief", "full"], AnyCase] = Field(
        "full", description="The `full` map, or in `brief` the nearest of each kind of thing."
    )
    history: Whole = Field(4, ge=0, le=1000, description="Recent steps in a harnessed prompt.")
    constrained: bool = Field(False, description="Let the model write only an action's name, so that small ones play.")
    reasoning_tokens: Whole = Field(128, ge=0, description="The most tokens that it may write before it chooses.")
    temperature: NonNegative = Field(1, description="0 is greedy, as is `evaluation.actions: greedy`.")


class PlayerSettings(_SharedPlayerSettings):
    """`PlayerSettings` are the `player` section as an experiment file states it."""

    enabled: bool = Field(False, description=f"Evaluate it beside the other agents, as `{PLAYER}`.")
    examples: Annotated[tuple[str, ...], Listed] = Field(
        (), description="Worked examples for a harnessed prompt: names of recordings, or `.jsonl` files."
    )
    max_examples: Count = Field(8, description="How many of them a prompt holds: the last ones.")

    @model_validator(mode="after")
    def _refuse_unused_examples(self) -> Self:
        if self.examples and self.form == "plain":
            raise Conflict("form", "must be harnessed for the prompt to hold player.examples")
        return self


class PlayerSpec(_SharedPlayerSettings):
    """A `PlayerSpec` is the player's identity, with its model, rules and examples pinned to content."""

    examples: tuple[Example, ...]

    def identity(self) -> dict[str, Any]:
        """Return every value as plain JSON, the examples included, for fingerprints and cache keys."""
        return self.model_dump(mode="json", exclude=self.keys_at_defaults(["thinking"]))  # which was added later

    def unused_keys(self) -> list[str]:
        """Return the history too, if the prompt is plain."""
        unused = super().unused_keys()
        if self.form == "plain":
            unused.append("history")
        return unused
