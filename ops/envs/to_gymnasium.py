"""`GymnasiumView` presents any of the main study's games as a Gymnasium environment.

Exported datasets name it in their `env_spec`, so it must keep its name and its arguments.

Inside Craftline those games are pure JAX functions. This wrapper lets other tools, such as Minari and d3rlpy, play the
game that a dataset came from. A *world* is one copy of the game, started from a random key.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ops.envs.loading import load_environment
from ops.envs.settings import EnvSettings
from ops.envs.spaces import stored_observation_space
from ops.envs.worlds import JaxVectorEnv
from resources import plugins


class GymnasiumView(gymnasium.Env[np.ndarray, int]):
    """A `GymnasiumView` plays one world of a game, with observations in the form that its datasets hold."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(
        self, name: str, time_limit: int | None = None, render_mode: str | None = None, goals: Sequence[str] = ()
    ) -> None:
        """Load the game. `name`, `time_limit` and `goals` mean what they do in the `env` settings."""
        pinned_name = plugins.pin(name, "env.name") if plugins.needs_pinning(name, "env.name") else name
        settings = EnvSettings(name=pinned_name, time_limit=time_limit, goals=tuple(goals))
        self._env = load_environment(settings, locations={pinned_name: name})

        self.observation_space = stored_observation_space(self._env.spec.codec)
        self.action_space = spaces.Discrete(self._env.spec.action_count)  # type: ignore[assignment]
        self.render_mode = render_mode
        self.metadata = dict(self.metadata)
        if not self._env.can_draw:
            self.metadata["render_modes"] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode in a new world, and return its first observation and an empty `info`."""
        super().reset(seed=seed)
        key = self.np_random.integers(1 << 32, size=2, dtype=np.uint32)
        self._world = JaxVectorEnv(self._env, [key])
        return self._world.observations.reshape(self._env.spec.codec.shape), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Take one action, and return the observation, the reward, `terminated`, `truncated` and an empty `info`."""
        stepped = self._world.step(np.array([action]))
        observation = stepped.observations.reshape(self._env.spec.codec.shape)
        return observation, float(stepped.rewards[0]), bool(stepped.terminated[0]), bool(stepped.truncated[0]), {}

    def render(self) -> Any:
        """Draw the world as (H, W, 3) uint8, or return None if the view has no `render_mode`."""
        if not self.render_mode:
            return None
        return self._world.pictures([0])[0]
