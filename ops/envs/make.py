"""From `env` settings to a `VectorEnv`."""

from collections.abc import Sequence

from ops.envs.settings import ALIASES, GAMES, EnvSettings, family_of, is_gymnasiums
from ops.envs.vector import Levels, VectorEnv
from ops.randomness import key_for
from resources.plugins import Locations


def seeds_for(purpose: str, seed: int, worlds: Sequence[int]) -> list[int]:
    return [int(key_for(purpose, seed, world)[0]) >> 1 for world in worlds]


def make_vector_env(
    env: EnvSettings,
    locations: Locations,
    seeds: Sequence[int],
    *,
    frame_size: int | None = None,
    levels: Levels | None = None,
    device: str = "auto",
) -> VectorEnv:
    """A world for each seed. An id that Gymnasium has registered is Gymnasium's, and any other is envpool's."""
    name = ALIASES.get(env.name, env.name)
    if family_of(name) == "jax":
        from ops.envs.loading import load_environment
        from ops.envs.worlds import SeededJaxVectorEnv

        # A pixel game is played as its symbolic twin, which draws the same frames and can also be described.
        game = GAMES.get(env.name)
        symbolic = load_environment(EnvSettings.part_of(env, name=game.symbolic) if game else env, locations, device)
        return SeededJaxVectorEnv(symbolic, seeds, env.time_limit or (game.time_limit if game else None), frame_size)
    if is_gymnasiums(name):
        from ops.envs.gymnasium_env import GymnasiumVectorEnv

        return GymnasiumVectorEnv(env, locations, seeds, frame_size)
    from ops.envs.envpool_env import EnvPoolVectorEnv

    return EnvPoolVectorEnv(name, env.time_limit, seeds, frame_size, levels)
