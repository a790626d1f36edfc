"""Which environment an experiment plays."""

from pydantic import Field, field_validator

from ops.settings import Count, Settings, nearest
from resources import plugins

FULL, CLASSIC = "Craftax-Symbolic-v1", "Craftax-Classic-Symbolic-v1"
OBSERVATION_SIZES = {FULL: 8268, CLASSIC: 1345}


class EnvSettings(Settings):
    name: str = Field(FULL, description=f"`{FULL}`, `{CLASSIC}`, or your own as `module:factory`.")
    time_limit: Count | None = Field(
        None, description="Steps after which an episode is truncated. Empty keeps the game's own limit."
    )

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if name in OBSERVATION_SIZES or plugins.is_reference(name) or plugins.is_pinned(name):
            return name
        raise ValueError(
            f"must be a Craftax game, or your own as module:factory. Did you mean {nearest(name, OBSERVATION_SIZES)}?"
        )
