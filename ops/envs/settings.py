"""Which environment an experiment plays."""

import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from ops.settings import AddedLater, AnyCase, Conflict, Count, Listed, Settings
from resources import plugins

FULL, CLASSIC = "Craftax-Symbolic-v1", "Craftax-Classic-Symbolic-v1"
FULL_PIXELS, CLASSIC_PIXELS = "Craftax-Pixels-v1", "Craftax-Classic-Pixels-v1"
FORAGE = "Forage-v1"
INSTRUCTION_GAMES = {"Craftax-Classic-Instructions-v1": CLASSIC, "Craftax-Instructions-v1": FULL}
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
OWN_GAMES = (*GAMES, *INSTRUCTION_GAMES, FORAGE)

Split = Annotated[Literal["train", "test"], AnyCase]


class EnvSettings(Settings):
    name: str = Field(
        FULL,
        min_length=1,
        description=f"`{FULL}`, `{CLASSIC}`, either with `Pixels` or `Instructions` for `Symbolic`, `{FORAGE}`, a "
        "Gymnasium id, or your own as `module:factory` or `module:Id-v0`. The `clip` and `preferences` studies also "
        "take envpool's ids.",
    )
    time_limit: Count | None = Field(
        None, description="Steps after which an episode is truncated. Empty keeps the game's own limit."
    )
    # Each is left out of files while it is unset, so that they keep their digests. Once pinned, `wordings` is JSON.
    version: Annotated[Count, AddedLater(old_behaviour=1)] = Field(1, exclude_if=lambda version: version == 1)
    describe: Annotated[str | None, AddedLater(old_behaviour=None)] = Field(None, exclude_if=lambda own: own is None)
    goals: Annotated[tuple[str, ...], AddedLater(old_behaviour=())] = Field((), exclude_if=lambda own: not own)
    wordings: Annotated[str | None, AddedLater(old_behaviour=None)] = Field(None, exclude_if=lambda own: own is None)
    split: Annotated[Split, AddedLater(old_behaviour="train")] = Field("train", exclude_if=lambda own: own == "train")

    @property
    def private_columns(self) -> int:
        """At the end of an observation. PPO and `describe` see them, and every arm gets zeros there."""
        return len(self.goals) + 1 if self.goals else 0

    def without_scenes(self) -> Self:
        """Without what shapes only the scenes' text, so that editing that rebuilds only what reads them."""
        return self.without("describe", "wordings", "split")


class EnvSection(EnvSettings):
    """As an experiment file states it."""

    version: Count = Field(
        1, description="Raise it when your game has changed in a way that its files don't show. All is then made again."
    )
    describe: str | None = Field(
        None, description="Your own `module:function` from an observation to its scene. Empty keeps the game's own."
    )
    goals: Annotated[tuple[str, ...], Listed] = Field(
        (), description="In an `Instructions` game, the goals to ask for. Empty takes all that have wordings."
    )
    wordings: str | None = Field(None, description="Your own file of wordings for it. Empty takes the shipped ones.")
    split: Split = Field("train", description="The wordings that it uses: those for `train`, or for `test`.")

    @model_validator(mode="after")
    def _has_instructions(self) -> Self:
        for key in ("goals", "wordings", "split"):
            if self.name not in INSTRUCTION_GAMES and getattr(self, key) != EnvSettings.model_fields[key].default:
                raise Conflict(key, f"is only for {' and '.join(INSTRUCTION_GAMES)}. Leave it out, or set env.name")
        return self

    @field_validator("describe")
    @classmethod
    def _names_a_function(cls, name: str | None) -> str | None:
        if name is not None and not plugins.is_reference(name):
            raise ValueError("must name a function, as in my_game:describe")
        return name


def is_jax(name: str) -> bool:
    """Say whether every study plays it as an `Environment`, as it does Craftline's own games and users' factories."""
    is_code = plugins.is_reference(name) or plugins.is_pinned(name)
    return name in OWN_GAMES or (is_code and not plugins.is_game_id(name))


# What an environment's name says about it, without importing it.


Family = Literal["jax", "minigrid", "procgen", "atari", "other"]

DESCRIBED_ATARI = ("Breakout-v5", "Pong-v5", "Seaquest-v5")
ALIASES = {"quadruped_walk": "QuadrupedWalk-v1"}
_PROCGEN = re.compile(r"[A-Z][a-z]+(Easy|Hard|Extreme|Memory|Exploration)-v0")


def family_of(name: str) -> Family:
    """`atari` is only for the games whose RAM can be read."""
    if is_jax(name):
        return "jax"
    if name.startswith(("MiniGrid-", "BabyAI-")):
        return "minigrid"
    return "procgen" if _PROCGEN.fullmatch(name) else "atari" if name in DESCRIBED_ATARI else "other"


def is_gymnasiums(name: str) -> bool:
    """Say whether a `VectorEnv` of this game is made with Gymnasium, and not with JAX or envpool."""
    if family_of(name) != "other":
        return False
    import gymnasium

    return name in gymnasium.registry or ":" in name


def has_descriptions(name: str) -> bool:
    return family_of(name) in ("jax", "minigrid", "atari")


def usual_time_limit(name: str) -> int | None:
    """Of the environments that the presets use. Any other's is checked once it is open."""
    limits = {"Pendulum-v1": 200, "QuadrupedWalk-v1": 1000} | {game: about.time_limit for game, about in GAMES.items()}
    return 500 if name.startswith("MetaWorld/") else limits.get(ALIASES.get(name, name))
