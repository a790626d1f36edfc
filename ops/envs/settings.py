"""The `env` settings say which game an experiment plays, and a game's name tells a few things without importing it.

A *recipe* holds the settings that shape one asset. In it, names of code and files are *pinned*, which ties them to
their content. A *scene* is what a prompt is told about one observation. An *instruction game* is Craftax with *goals*
that are asked for in sentences, its *wordings*. An *arm* is one of the agents that the study compares.
"""

import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from ops.settings import AddedLater, AnyCase, Conflict, Count, Listed, Settings
from resources import plugins

FULL = "Craftax-Symbolic-v1"
CLASSIC = "Craftax-Classic-Symbolic-v1"
FULL_PIXELS = "Craftax-Pixels-v1"
CLASSIC_PIXELS = "Craftax-Classic-Pixels-v1"
FORAGE = "Forage-v1"

OBSERVATION_SIZES = {FULL: 8268, CLASSIC: 1345}


class CraftaxFacts(NamedTuple):
    """`CraftaxFacts` are what is known of a Craftax environment without importing it."""

    symbolic: str  # the environment with the same worlds and symbolic observations
    shape: tuple[int, ...]  # of an observation
    map_size: int  # how many of an observation's leading columns are the map's bits
    actions: int
    time_limit: int


CRAFTAX_GAMES = {
    FULL: CraftaxFacts(FULL, shape=(OBSERVATION_SIZES[FULL],), map_size=8217, actions=43, time_limit=100_000),
    CLASSIC: CraftaxFacts(CLASSIC, shape=(OBSERVATION_SIZES[CLASSIC],), map_size=1323, actions=17, time_limit=10_000),
    FULL_PIXELS: CraftaxFacts(FULL, shape=(130, 110, 3), map_size=0, actions=43, time_limit=100_000),
    CLASSIC_PIXELS: CraftaxFacts(CLASSIC, shape=(63, 63, 3), map_size=0, actions=17, time_limit=10_000),
}
PIXEL_GAMES = (FULL_PIXELS, CLASSIC_PIXELS)
INSTRUCTION_GAMES = {"Craftax-Classic-Instructions-v1": CLASSIC, "Craftax-Instructions-v1": FULL}  # and their worlds
BUILT_IN_GAMES = (*CRAFTAX_GAMES, *INSTRUCTION_GAMES, FORAGE)  # all that come with Craftline

DESCRIBED_ATARI = ("Breakout-v5", "Pong-v5", "Seaquest-v5")  # whose RAM can be put into words
ALIASES = {"quadruped_walk": "QuadrupedWalk-v1"}
_PROCGEN_NAME = re.compile(r"[A-Z][a-z]+(Easy|Hard|Extreme|Memory|Exploration)-v0")
_PRESET_TIME_LIMITS = {"Pendulum-v1": 200, "QuadrupedWalk-v1": 1000}
_METAWORLD_TIME_LIMIT = 500

GYMNASIUM_VIEW = "ops.envs.to_gymnasium:GymnasiumView"  # the entry point that exported datasets name
NO_TIME_LIMIT = 2**31 - 1  # the limit that they state for a game with none, since d3rlpy needs one

Split = Annotated[Literal["train", "test"], AnyCase]
Family = Literal["jax", "minigrid", "procgen", "atari", "other"]


class EnvSettings(Settings):
    """`EnvSettings` name a game as recipes hold it. Once pinned, `wordings` is the file's content as JSON."""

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
    # Each of these is left out of stored files while it is unset, so that older files keep their digests.
    version: Annotated[Count, AddedLater(old_behaviour=1)] = Field(1, exclude_if=lambda version: version == 1)
    describe: Annotated[str | None, AddedLater(old_behaviour=None)] = Field(None, exclude_if=lambda name: name is None)
    goals: Annotated[tuple[str, ...], AddedLater(old_behaviour=())] = Field((), exclude_if=lambda goals: not goals)
    wordings: Annotated[str | None, AddedLater(old_behaviour=None)] = Field(None, exclude_if=lambda text: text is None)
    split: Annotated[Split, AddedLater(old_behaviour="train")] = Field(
        "train", exclude_if=lambda split: split == "train"
    )

    @property
    def private_columns(self) -> int:
        """An instruction game's observations end with this many columns: the goal, one-hot, and its wording's draw.

        PPO and `describe` see them, and every arm gets zeros there.
        """
        return len(self.goals) + 1 if self.goals else 0

    def without_scenes(self) -> Self:
        """Return a copy without the keys that shape only scenes, so that editing them rebuilds only their readers."""
        return self.without("describe", "wordings", "split")

    def unused_keys(self) -> list[str]:
        """Return `split` if there are no wordings, and `version` until it has been raised."""
        unused = [] if self.wordings else ["split"]
        if self.version == 1:
            unused.append("version")
        return unused


class EnvSection(EnvSettings):
    """An `EnvSection` is the `env` section as an experiment file states it, before any name in it is pinned."""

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
    def _refuse_instruction_keys_in_other_games(self) -> Self:
        if self.name in INSTRUCTION_GAMES:
            return self
        for key in ("goals", "wordings", "split"):
            if getattr(self, key) != EnvSettings.model_fields[key].default:
                raise Conflict(key, f"is only for {' and '.join(INSTRUCTION_GAMES)}. Leave it out, or set env.name")
        return self

    @field_validator("describe")
    @classmethod
    def _require_a_function(cls, name: str | None) -> str | None:
        if name is not None and not plugins.is_reference(name):
            raise ValueError("must name a function, as in my_game:describe")
        return name


def is_jax(name: str) -> bool:
    """Return whether every study plays a game as an `Environment`, as it does Craftline's and users' factories."""
    if name in BUILT_IN_GAMES:
        return True
    names_code = plugins.is_reference(name) or plugins.is_pinned(name)
    return names_code and not plugins.is_game_id(name)


def symbolic_game_of(name: str) -> str | None:
    """Return the Craftax game whose symbolic observation this game's begins with, or None if there is none."""
    if name in OBSERVATION_SIZES:
        return name
    return INSTRUCTION_GAMES.get(name)


def family_of(name: str) -> Family:
    """Tell a game's family from its name. `atari` is only for the games whose RAM can be put into words."""
    if is_jax(name):
        return "jax"
    if name.startswith(("MiniGrid-", "BabyAI-")):
        return "minigrid"
    if _PROCGEN_NAME.fullmatch(name):
        return "procgen"
    if name in DESCRIBED_ATARI:
        return "atari"
    return "other"


def is_gymnasium_game(name: str) -> bool:
    """Return whether a `VectorEnv` of this game is made with Gymnasium, and not with JAX or envpool."""
    if family_of(name) != "other":
        return False
    import gymnasium

    return name in gymnasium.registry or ":" in name


def has_descriptions(name: str) -> bool:
    """Return whether a `VectorEnv` of this game can put its state into words."""
    return family_of(name) in ("jax", "minigrid", "atari")


def usual_time_limit(name: str) -> int | None:
    """Return the time limit of a game that the presets use, or None for any other, which must be opened to tell."""
    name = ALIASES.get(name, name)
    if name.startswith("MetaWorld/"):
        return _METAWORLD_TIME_LIMIT
    if name in CRAFTAX_GAMES:
        return CRAFTAX_GAMES[name].time_limit
    return _PRESET_TIME_LIMITS.get(name)
