"""Where and how fast the work runs. None of this is part of a fingerprint."""

from typing import Annotated, Literal

from pydantic import Field

from ops.settings import AnyCase, Count, NonNegative, Settings


class ExecutionSettings(Settings):
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = Field(
        "auto", description="`auto` takes a GPU where there is one; or `cpu`, `cuda`."
    )
    label_batch_size: Count = Field(16, description="Prompts in one forward pass of the model.")
    checkpoint_seconds: NonNegative = Field(30, description="How often a long step saves its progress.")
