"""A chat model's settings say which model to ask, and are the same for every role that one can have.

There are three *roles*: the `player` chooses a game's actions, a `writer` writes the skills study's code or the text
that a labeller reads, and the `teacher` says which of two clips is better in the preferences study.
"""

from typing import Annotated, Literal

from pydantic import Field

from ops.settings import AddedLater, AnyCase, NonNegative, Settings

Role = Literal["player", "writer", "teacher"]

SECTIONS: dict[Role, str] = {"player": "player", "writer": "skills.writer", "teacher": "preferences.model"}
"""Each role's model is set in this section of the experiment file. Its endpoint is `execution.<role>_url`."""


class ChatSettings(Settings):
    """`ChatSettings` name a chat model and how it samples. Each role's settings add their own keys to these."""

    backend: Annotated[Literal["transformers", "vllm", "openai"], AnyCase] = Field(
        "transformers", description="`transformers`, `vllm`, or `openai` for an endpoint that `execution` names."
    )
    model: str = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        min_length=1,
        description="A chat model: a Hugging Face name, a local folder, or the endpoint's name for it.",
    )
    revision: str | None = Field(None, description="A branch, tag or commit. Empty follows `main`.")
    dtype: Annotated[Literal["float32", "bfloat16"], AnyCase] = Field("float32", description="The model's precision.")
    temperature: NonNegative = Field(1, description="0 is greedy.")
    thinking: Annotated[bool | None, AddedLater(old_behaviour=None)] = Field(
        None,
        description="Whether a reasoning model may think before it replies in free text. Empty follows the model.",
    )

    def unused_keys(self) -> list[str]:
        """Return the keys that an endpoint decides for itself, and `thinking` if it is empty."""
        unused = ["revision", "dtype"] if self.backend == "openai" else []
        if self.thinking is None:
            unused.append("thinking")
        return unused
