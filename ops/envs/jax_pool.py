"""Craftax, or a user's JAX environment, as a pool."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.descriptions import describe_craftax
from ops.envs.loading import load_environment
from ops.envs.settings import GAMES, EnvSettings
from ops.envs.vector import Actions, Description, Stepped, resized
from ops.envs.worlds import Worlds
from ops.randomness import key_for
from resources.plugins import Locations


class JaxPool:
    """A pixel game is played as its symbolic twin, which draws the same frames and can also be described."""

    def __init__(
        self, env: EnvSettings, locations: Locations, seeds: Sequence[int], frame_size: int | None, device: str
    ) -> None:
        game = GAMES.get(env.name)
        self._env = load_environment(EnvSettings.part_of(env, name=game.symbolic) if game else env, locations, device)
        self._seeds = seeds
        self._episodes = np.zeros(len(seeds), int)
        self._frame_size = frame_size
        self._worlds = Worlds(self._env, [key_for("pool world", seed, 0) for seed in seeds])
        self._describe = describe_craftax if game else lambda scene: Description(str(scene), {})
        self.actions = Actions(self._env.spec.action_count)
        self.time_limit = env.time_limit or (game.time_limit if game else None)

    def reset(self, slots: np.ndarray) -> np.ndarray:
        for slot in slots.tolist():
            self._worlds.restart(slot, key_for("pool world", self._seeds[slot], self._episodes[slot]))
        self._episodes[slots] += 1
        return self._observe(slots)

    def step(self, slots: np.ndarray, actions: np.ndarray) -> Stepped:
        worlds = self._worlds
        moves = np.isin(np.arange(len(self._seeds)), slots)
        every = np.zeros(len(moves), np.int32)
        every[slots] = actions
        # One compiled shape serves: all worlds step, and those that were not asked to are put back.
        before = None if moves.all() else (jax.tree.map(jnp.copy, worlds.batch), worlds.steps)
        rewards, terminated, truncated = worlds.step(every)
        if before:
            worlds.batch = _chosen(moves, worlds.batch, before[0])
            worlds.steps = before[1] + moves
        return Stepped(self._observe(slots), rewards[slots], terminated[slots], truncated[slots])

    def describe(self, slots: np.ndarray) -> Sequence[Description]:
        return list(map(self._describe, self._env.describe(self._worlds.observations[slots])))

    def pictures(self, slots: np.ndarray) -> np.ndarray:
        return np.stack([self._worlds.picture(slot) for slot in slots.tolist()])

    def _observe(self, slots: np.ndarray) -> np.ndarray:
        if self._frame_size:
            return resized(self._worlds.frames()[slots], self._frame_size)
        return self._worlds.observations[slots]


@jax.jit
def _chosen(mask: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(jnp.expand_dims(mask, range(1, a.ndim)), a, b), new, old)
