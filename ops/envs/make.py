"""From `env` settings to a pool of worlds."""

from collections.abc import Sequence
from typing import NamedTuple

from ops.envs.families import ALIASES, family_of
from ops.envs.settings import EnvSettings
from ops.envs.vector import Pool
from ops.randomness import key_for
from resources.plugins import Locations


class Levels(NamedTuple):
    """Of Procgen."""

    first: int
    number: int


def seeds_for(purpose: str, seed: int, worlds: Sequence[int]) -> list[int]:
    return [int(key_for(purpose, seed, world)[0]) >> 1 for world in worlds]


def open_pool(
    env: EnvSettings,
    locations: Locations,
    seeds: Sequence[int],
    *,
    frame_size: int | None = None,
    levels: Levels | None = None,
    device: str = "auto",
) -> Pool:
    """A world for each seed. An id that Gymnasium has registered is Gymnasium's, and any other is envpool's."""
    name = ALIASES.get(env.name, env.name)
    if family_of(name) == "jax":
        from ops.envs.jax_pool import JaxPool

        return JaxPool(env, locations, seeds, frame_size, device)
    import gymnasium

    from ops.envs.envpool_env import EnvPool
    from ops.envs.gymnasium_env import GymPool

    if family_of(name) == "other" and (name in gymnasium.registry or ":" in name):
        return GymPool(name, env.time_limit, seeds, frame_size)
    return EnvPool(name, env.time_limit, seeds, frame_size, levels)
