"""Any of the main study's games as a Gymnasium environment, with the observations that its datasets hold.

Exported datasets name `GymnasiumView` in their `env_spec`, so it must keep its name and its arguments.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ops.envs.loading import load_environment
from ops.envs.settings import EnvSettings
from ops.envs.spaces import space_of
from ops.envs.worlds import JaxVectorEnv
from resources import plugins


class GymnasiumView(gymnasium.Env[np.ndarray, int]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(
        self, name: str, time_limit: int | None = None, render_mode: str | None = None, goals: Sequence[str] = ()
    ) -> None:
        """The arguments are as the `env` settings."""
        pinned = plugins.pin(name, "env.name") if plugins.needs_pinning(name, "env.name") else name
        settings = EnvSettings(name=pinned, time_limit=time_limit, goals=tuple(goals))
        self._env = load_environment(settings, {pinned: name})
        self.observation_space = space_of(self._env.spec.codec)
        self.action_space = spaces.Discrete(self._env.spec.action_count)  # type: ignore[assignment]
        self.render_mode = render_mode
        self.metadata = self.metadata | ({} if self._env.can_draw else {"render_modes": []})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._world = JaxVectorEnv(self._env, [self.np_random.integers(1 << 32, size=2, dtype=np.uint32)])
        return self._world.observations.reshape(self._env.spec.codec.shape), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        seen, [reward], [terminated], [truncated] = self._world.step(np.array([action]))
        return seen.reshape(self._env.spec.codec.shape), float(reward), bool(terminated), bool(truncated), {}

    def render(self) -> Any:
        return self._world.pictures([0])[0] if self.render_mode else None
