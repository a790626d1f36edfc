"""Which chat model to ask."""

from typing import Annotated, Literal

from pydantic import Field

from ops.settings import AnyCase, NonNegative, Settings

Role = Literal["player", "writer", "teacher"]

SECTIONS: dict[Role, str] = {"player": "player", "writer": "skills.writer", "teacher": "preferences.model"}
"""Where each is in the experiment file. Its endpoint is `execution.<role>_url`."""


class ChatSettings(Settings):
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
