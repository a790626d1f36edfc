"""The labeller, as a user names it and as it is pinned."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ops.settings import AnyCase, Conflict, Count, Settings, Whole
from ops.text.settings import PromptSettings
from resources import plugins

BUILT_IN_BACKENDS = ("transformers",)


class LabellerSettings(PromptSettings):
    backend: str = Field("transformers", description="`transformers`, or your own as `module:factory`.")
    model: str = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        min_length=1,
        description="A decoder-only model: a Hugging Face name or a local folder.",
    )
    revision: str | None = Field(None, description="A branch, tag or commit. Empty follows `main`.")
    layer: Whole = Field(
        -1, description="0 is the embeddings, k the output of layer k, -1 the last, after the final norm."
    )
    pooling: Annotated[Literal["last", "mean"], AnyCase] = Field(
        "last", description="The `last` token's state, or the `mean` over all of the prompt's tokens."
    )
    chat: bool = Field(True, description="Send the prompt as a user's turn, in the model's chat template.")
    dtype: Annotated[Literal["float32", "bfloat16"], AnyCase] = Field(
        "float32", description="The model's precision: `float32` or `bfloat16`. Labels are stored as float32."
    )
    width: Count | None = Field(None, description="Length of a label. Only your own back end needs it.")

    @property
    def is_built_in(self) -> bool:
        return self.backend in BUILT_IN_BACKENDS

    @model_validator(mode="after")
    def _backend_is_usable(self) -> Self:
        if self.is_built_in:
            return self
        if not (plugins.is_reference(self.backend) or plugins.is_pinned(self.backend)):
            raise Conflict("backend", f"must be {' or '.join(BUILT_IN_BACKENDS)}, or your own as module:factory")
        if self.width is None:
            raise Conflict("width", "must be set to the length of the vectors that your back end returns")
        return self


class LabellerSpec(LabellerSettings):
    """The labeller's identity: the same keys, with every name pinned to content and the layer counted from 0."""

    width: Count


class LabelsRecipe(Settings):
    labeller: LabellerSpec
