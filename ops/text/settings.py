"""Settings that shape prompts. In the experiment file they are part of `labeller`."""

from pydantic import Field

from ops.envs.settings import EnvSettings
from ops.settings import Count, Settings


class PromptSettings(Settings):
    """Once pinned, `template` is the template's text, or a pinned function."""

    template: str = Field(
        "full", min_length=1, description="`full`, `brief`, a Jinja file, or your own as `module:function`."
    )
    every: Count = Field(5, description="Label an episode's steps 0, n, 2n…, and hold the label in between.")


class PromptsRecipe(Settings):
    env: EnvSettings
    labeller: PromptSettings
