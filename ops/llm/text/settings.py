"""These settings shape prompts. In the experiment file they are part of `labeller`.

The *labeller* is the model that reads a prompt about a step, and its hidden state is that step's *label*. A *scene* is
the game's description of an observation. A *recipe* holds the settings that shape one *shard*, or piece, of an asset,
and names in it are *pinned*, which ties them to their content.
"""

from typing import Annotated, Literal

from pydantic import Field

from ops.envs.settings import EnvSettings
from ops.settings import AUTO, AddedLater, AnyCase, Count, Settings, Whole

# The files in a `prompts` artifact.
PROMPTS = "prompts.parquet"
FRAMES = "frames.zarr"

TEMPLATE_FIELD = "labeller.template"
PLAY_TEMPLATE_FIELD = "labeller.play_template"
CAPTIONS_FIELD = "labeller.captions"


class PromptSettings(Settings):
    """`PromptSettings` say which steps get a prompt, and what it holds.

    Once pinned, `template` is the template's text, or the pinned name of a function. `captions` is then the
    behaviours themselves, as JSON.
    """

    template: str = Field(
        AUTO,
        min_length=1,
        description="`full` or `brief`, which give Craftax's rules, `plain`, `caption`, a Jinja file, or your own as "
        "`module:function`. `auto` is `plain` with a Gymnasium id or `env.describe`, and else `full`.",
    )
    every: Count = Field(5, description="Label an episode's steps 0, n, 2n…, and hold the label in between.")
    inputs: Annotated[Literal["text", "image", "both"], AnyCase, AddedLater(old_behaviour="text")] = Field(
        "text", description="What the model is shown: the scene as `text`, the game's frame as an `image`, or `both`."
    )
    history: Annotated[Whole, AddedLater(old_behaviour=0)] = Field(
        0, ge=0, le=1000, description="Earlier steps of the episode that each prompt includes, as text."
    )
    future: Annotated[Whole, AddedLater(old_behaviour=0)] = Field(
        0, ge=0, le=1000, description="Later steps of the episode that `template` gets as `future`, for stored steps."
    )
    captions: Annotated[str | None, AddedLater(old_behaviour=None)] = Field(
        None,
        min_length=1,
        description="`craftax`, or a file of behaviours. `future.caption` is a `train` wording of the next to happen.",
    )

    @property
    def reads_images(self) -> bool:
        """The model reads images if it is shown the game's frame, with or without the scene as text."""
        return self.inputs != "text"


class PromptsRecipe(Settings):
    """A `PromptsRecipe` holds all that shapes a shard's prompts. The model is not in it, so models share prompts."""

    env: EnvSettings
    labeller: PromptSettings
