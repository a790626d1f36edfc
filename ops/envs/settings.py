"""Which environment an experiment plays."""

from typing import Annotated, NamedTuple

from pydantic import Field, field_validator

from ops.settings import AddedLater, Count, Settings
from resources import plugins

FULL, CLASSIC = "Craftax-Symbolic-v1", "Craftax-Classic-Symbolic-v1"
FULL_PIXELS, CLASSIC_PIXELS = "Craftax-Pixels-v1", "Craftax-Classic-Pixels-v1"
FORAGE = "Forage-v1"
GYMNASIUM_VIEW = "ops.envs.to_gymnasium:GymnasiumView"  # as exported datasets name it
NO_TIME_LIMIT = 2**31 - 1  # as they state it, since d3rlpy needs one
OBSERVATION_SIZES = {FULL: 8268, CLASSIC: 1345}


class Game(NamedTuple):
    """What is known of a Craftax environment without importing it."""

    symbolic: str  # the environment with the same worlds and symbolic observations
    shape: tuple[int, ...]
    map_size: int
    actions: int
    time_limit: int


GAMES = {
    FULL: Game(FULL, (OBSERVATION_SIZES[FULL],), 8217, 43, 100_000),
    CLASSIC: Game(CLASSIC, (OBSERVATION_SIZES[CLASSIC],), 1323, 17, 10_000),
    FULL_PIXELS: Game(FULL, (130, 110, 3), 0, 43, 100_000),
    CLASSIC_PIXELS: Game(CLASSIC, (63, 63, 3), 0, 17, 10_000),
}
PIXEL_GAMES = (FULL_PIXELS, CLASSIC_PIXELS)


class EnvSettings(Settings):
    name: str = Field(
        FULL,
        min_length=1,
        description=f"`{FULL}`, `{CLASSIC}`, either with `Pixels` for `Symbolic`, `{FORAGE}`, a Gymnasium id, or your "
        "own as `module:factory`. The `clip` and `preferences` studies also take envpool's ids.",
    )
    time_limit: Count | None = Field(
        None, description="Steps after which an episode is truncated. Empty keeps the game's own limit."
    )
    # Left out of files while it is empty, so that they keep their digests.
    describe: Annotated[str | None, AddedLater(old_behaviour=None)] = Field(None, exclude_if=lambda own: own is None)


class EnvSection(EnvSettings):
    """As an experiment file states it."""

    describe: str | None = Field(
        None, description="Your own `module:function` from an observation to its scene. Empty keeps the game's own."
    )

    @field_validator("describe")
    @classmethod
    def _names_a_function(cls, name: str | None) -> str | None:
        if name is not None and not plugins.is_reference(name):
            raise ValueError("must name a function, as in my_game:describe")
        return name


def is_jax(name: str) -> bool:
    return name in (*GAMES, FORAGE) or plugins.is_reference(name) or plugins.is_pinned(name)
