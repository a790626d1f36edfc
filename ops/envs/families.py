"""What an environment's name says about it, without importing it."""

import re
from typing import Literal

from ops.envs.settings import GAMES, is_jax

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
