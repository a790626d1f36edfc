"""envpool's MiniGrid, Procgen, Atari and MuJoCo tasks as a `VectorEnv`.

After an episode's end, envpool would spend the next step on a reset. It is reset explicitly, so that never happens.
"""

import functools
import importlib
import subprocess
import sys
import warnings
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

import gymnasium
import numpy as np

from ops.envs.descriptions import describe_atari, describe_minigrid
from ops.envs.gymnasium_env import actions_of, no_descriptions
from ops.envs.settings import ALIASES, GAMES, family_of
from ops.envs.vector import Description, Levels, Stepped, resized
from resources.errors import BadInput, one_line

INSTALL = "pip install '.[envpool]'"
KEPT_FRAMES = 20_000  # of MiniGrid, which takes milliseconds to draw one, and shows the same ones again and again
PICTURE_SIZE = 240
_QUADRUPED = ("egocentric_state", "torso_velocity", "torso_upright", "imu", "force_torque")


class EnvPoolVectorEnv:
    def __init__(
        self, name: str, time_limit: int | None, seeds: Sequence[int], frame_size: int | None, levels: Levels | None
    ) -> None:
        self._name = name
        self._family = family_of(name)
        self._frame_size = frame_size
        envpool = _envpool_with(name)
        try:
            with warnings.catch_warnings(action="ignore"):
                config = envpool.make_spec(name).config._asdict()
                options = self._options(config, levels) | ({"max_episode_steps": time_limit} if time_limit else {})
                self._envs = envpool.make_gymnasium(name, num_envs=len(seeds), seed=list(seeds), **options)
                self.actions = actions_of(self._envs.action_space, name)
        except (ImportError, RuntimeError) as error:
            fix = " On Debian or Ubuntu, run: apt-get install libqt5gui5" * ("Qt" in str(error))
            raise BadInput(
                f"env.name: envpool can't make {name} ({one_line(error)}).{fix}", field="env.name"
            ) from error
        self.time_limit: int | None = time_limit or config["max_episode_steps"]
        self._is_mujoco = "frame_stack" in config
        self._ram = np.zeros((len(seeds), 128), np.uint8)
        self._drawn: dict[Any, np.ndarray] = {}

    def _options(self, config: dict[str, Any], levels: Levels | None) -> dict[str, Any]:
        size = {"render_width": PICTURE_SIZE, "render_height": PICTURE_SIZE} if "frame_stack" in config else {}
        options: dict[str, Any] = {"render_mode": "rgb_array", **size}
        if "gray_scale" in config:  # Atari
            side = self._frame_size or 84
            options |= {"gray_scale": False, "stack_num": 1, "img_height": side, "img_width": side}
        if "num_levels" in config and levels:
            options |= {"start_level": levels.first, "num_levels": levels.number}
        return options

    def reset(self, slots: np.ndarray) -> np.ndarray:
        return self._observe(slots, *self._envs.reset(np.asarray(slots, np.int32)))

    def step(self, actions: np.ndarray, slots: np.ndarray) -> Stepped:
        observations, rewards, terminated, truncated, info = self._envs.step(
            self.actions.for_the_game(actions), np.asarray(slots, np.int32)
        )
        seen = self._observe(slots, observations, info)
        return Stepped(seen, np.array(rewards, np.float32), terminated.copy(), truncated & ~terminated)

    def describe(self, slots: np.ndarray) -> Sequence[Description]:
        if self._family == "minigrid":
            return list(map(describe_minigrid, self._envs.debug_states(np.asarray(slots, np.int32))))
        if self._family == "atari":
            return [describe_atari(self._name, self._ram[slot].tolist()) for slot in slots]
        raise no_descriptions(self._name)

    def pictures(self, slots: np.ndarray) -> np.ndarray:
        if self._is_mujoco and not _can_draw(self._name):
            problem = f"env.name: drawing {self._name} needs OpenGL. On Debian or Ubuntu, run: apt-get install "
            raise BadInput(problem + "libegl1 libgl1-mesa-dri", field="env.name")
        return self._envs.render(np.asarray(slots, np.int32))

    def _observe(self, slots: np.ndarray, observations: Any, info: dict[str, Any]) -> np.ndarray:
        assert np.array_equal(info["env_id"], slots)
        if self._family == "atari":
            self._ram[slots] = info["ram"]
        if self._frame_size is None:
            keys = _QUADRUPED if self._name in ("QuadrupedWalk-v1", "QuadrupedRun-v1") else observations
            parts = [observations[key] for key in keys] if isinstance(observations, dict) else [observations]
            return np.concatenate([part.reshape(len(slots), -1) for part in parts], axis=1, dtype=np.float32)
        if self._family == "minigrid":
            return self._grid_frames(slots, self._frame_size)
        is_image = isinstance(observations, np.ndarray) and observations.ndim == 4
        return resized(observations.transpose(0, 2, 3, 1) if is_image else self.pictures(slots), self._frame_size)

    def _grid_frames(self, slots: np.ndarray, size: int) -> np.ndarray:
        frames = []
        for slot, state in zip(slots, self._envs.debug_states(np.asarray(slots, np.int32)), strict=True):
            if (key := (bytes(state.grid), state.agent_pos, state.agent_dir)) not in self._drawn:
                if len(self._drawn) == KEPT_FRAMES:
                    self._drawn.clear()
                [self._drawn[key]] = resized(self.pictures(np.array([slot])), size)
            frames.append(self._drawn[key])
        return np.stack(frames)


def _envpool_with(name: str) -> Any:
    try:
        envpool = importlib.import_module("envpool")
    except ImportError:
        envpool = None
    known = envpool.list_all_envs() if envpool else []
    if name in known:
        return envpool
    names = {choice.lower(): choice for choice in (*known, *gymnasium.registry, *GAMES, *ALIASES)}
    nearest = ", ".join(names[close] for close in get_close_matches(name.lower(), names, n=3, cutoff=0))
    if envpool is None:
        problem = (
            f"{name} is not one of Gymnasium's, and envpool is not installed. In Craftline's folder, run: {INSTALL}"
        )
    else:
        problem = f"there is no environment {name}"
    raise BadInput(f"env.name: {problem}. The nearest are {nearest}.", field="env.name")


@functools.cache
def _can_draw(name: str) -> bool:
    """Without OpenGL, MuJoCo ends the whole process, so another one tries first."""
    trial = (
        "import envpool, sys; p = envpool.make_gymnasium(sys.argv[1], render_mode='rgb_array'); p.reset(); p.render()"
    )
    return subprocess.run([sys.executable, "-P", "-c", trial, name], capture_output=True).returncode == 0
