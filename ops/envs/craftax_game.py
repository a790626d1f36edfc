"""Craftax and Craftax-Classic behind the `Environment` protocol."""

from collections.abc import Sequence

import jax
import numpy as np
from craftax.craftax_env import make_craftax_env_from_name

from ops.envs.environment import EnvSpec, Outcome, State
from ops.envs.settings import CLASSIC, FULL
from ops.text.layout import game_constants, layout_of
from ops.text.scenes import Scene, describe

BEST_RETURNS = {FULL: 226.0, CLASSIC: 22.0}


class CraftaxGame:
    def __init__(self, name: str) -> None:
        # The auto-resetting variant replaces an episode's last observation with the next one's first.
        self._game = make_craftax_env_from_name(name, auto_reset=False)
        self._params = self._game.default_params
        self._layout = layout_of(name)
        achievements = sorted(game_constants(name).Achievement, key=lambda achievement: achievement.value)
        self.spec = EnvSpec(
            observation_size=self._layout.size,
            action_count=self._game.num_actions,
            binary_size=self._layout.map_size,
            achievements=tuple(achievement.name.lower() for achievement in achievements),
            best_return=BEST_RETURNS[name],
            has_score=name == CLASSIC,
        )

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]:
        return self._game.reset_env(key, self._params)

    def step(self, key: jax.Array, state: State, action: jax.Array) -> Outcome:
        observation, state, reward, done, _ = self._game.step_env(key, state, action, self._params)
        # `done` also covers the time limit. Would the game be over with the clock turned back?
        terminated = self._game.is_terminal(state.replace(timestep=0), self._params)
        return Outcome(observation, state, reward, terminated, done & ~terminated)

    def achieved(self, state: State) -> jax.Array:
        return state.achievements

    def describe(self, observations: np.ndarray) -> Sequence[Scene]:
        return describe(observations, self._layout)
