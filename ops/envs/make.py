"""`make_vector_env` turns the `env` settings into a `VectorEnv`, made with JAX, Gymnasium or envpool.

Each of those libraries is imported only when a game needs it.

A `VectorEnv` steps several copies of a game, its *worlds*, side by side from Python. `locations` says where a user's
own game is on this machine.
"""

from collections.abc import Sequence

from ops.envs.settings import ALIASES, CRAFTAX_GAMES, EnvSettings, family_of, is_gymnasium_game
from ops.envs.vector import LevelRange, VectorEnv
from ops.randomness import key_for
from resources.plugins import Locations


def seeds_for(purpose: str, seed: int, worlds: Sequence[int]) -> list[int]:
    """Derive a seed for each numbered world. It has 31 bits, so that it fits a signed 32-bit integer."""
    return [int(key_for(purpose, seed, world)[0]) >> 1 for world in worlds]


def make_vector_env(
    env: EnvSettings,
    locations: Locations,
    seeds: Sequence[int],
    *,
    frame_size: int | None = None,
    levels: LevelRange | None = None,
    device: str = "auto",
) -> VectorEnv:
    """Make a `VectorEnv` with a world for each seed. With `frame_size`, it observes square frames of that side.

    An id that Gymnasium has registered is Gymnasium's, and any other is envpool's. Only Procgen reads `levels`.
    """
    name = ALIASES.get(env.name, env.name)
    if family_of(name) == "jax":
        return _make_jax_vector_env(env, locations, seeds, frame_size, device)

    if is_gymnasium_game(name):
        from ops.envs.gymnasium_env import GymnasiumVectorEnv

        return GymnasiumVectorEnv(env, locations, seeds, frame_size)

    from ops.envs.envpool_env import EnvPoolVectorEnv

    return EnvPoolVectorEnv(name, env.time_limit, seeds, frame_size, levels)


def _make_jax_vector_env(
    settings: EnvSettings, locations: Locations, seeds: Sequence[int], frame_size: int | None, device: str
) -> VectorEnv:
    from ops.envs.loading import load_environment
    from ops.envs.worlds import SeededJaxVectorEnv

    time_limit = settings.time_limit
    if settings.name in CRAFTAX_GAMES:
        craftax = CRAFTAX_GAMES[settings.name]
        time_limit = time_limit or craftax.time_limit
        # A pixel game is played as its symbolic twin, which draws the same frames and can also be described.
        settings = EnvSettings.part_of(settings, name=craftax.symbolic)

    env = load_environment(settings, locations, device)
    return SeededJaxVectorEnv(env, seeds, time_limit, frame_size)
