"""`EnvPoolVectorEnv` plays envpool's MiniGrid, Procgen, Atari and MuJoCo tasks as a `VectorEnv`.

After an episode's end, envpool would spend the next step on a reset. It is reset explicitly, so that never happens.

A `VectorEnv` is Craftline's interface to copies of a game, its *worlds*, that are stepped side by side in numbered
*slots*. A game's *family*, such as `minigrid` or `atari`, is told from its name.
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
from ops.envs.gymnasium_env import action_space_of, no_descriptions_error
from ops.envs.settings import ALIASES, CRAFTAX_GAMES, family_of
from ops.envs.vector import Description, LevelRange, VectorStep, resized
from resources.errors import BadInput, one_line

_INSTALL_COMMAND = "pip install '.[envpool]'"
_MOST_CACHED_FRAMES = 20_000  # MiniGrid takes milliseconds to draw a frame, and shows the same ones again and again
_MUJOCO_PICTURE_SIZE = 240
_ATARI_FRAME_SIZE = 84
_ATARI_RAM_BYTES = 128
_QUADRUPED_TASKS = ("QuadrupedWalk-v1", "QuadrupedRun-v1")
_QUADRUPED_OBSERVATION_KEYS = ("egocentric_state", "torso_velocity", "torso_upright", "imu", "force_torque")


class EnvPoolVectorEnv:
    """An `EnvPoolVectorEnv` is a `VectorEnv` of one of envpool's tasks, with a world for each seed."""

    def __init__(
        self, name: str, time_limit: int | None, seeds: Sequence[int], frame_size: int | None, levels: LevelRange | None
    ) -> None:
        """Make the worlds, which with `frame_size` observe square frames of that side. Only Procgen reads `levels`."""
        self._name = name
        self._family = family_of(name)
        self._frame_size = frame_size

        envpool = _import_envpool_for(name)
        try:
            with warnings.catch_warnings(action="ignore"):
                defaults = envpool.make_spec(name).config._asdict()
                self._is_mujoco = "frame_stack" in defaults
                options = self._options(defaults, time_limit, levels)
                self._envs = envpool.make_gymnasium(name, num_envs=len(seeds), seed=list(seeds), **options)
                self.actions = action_space_of(self._envs.action_space, name)
        except (ImportError, RuntimeError) as error:
            message = f"env.name: envpool can't make {name} ({one_line(error)})."
            if "Qt" in str(error):
                message += " On Debian or Ubuntu, run: apt-get install libqt5gui5"
            raise BadInput(message, field="env.name") from error

        self.time_limit: int | None = time_limit or defaults["max_episode_steps"]
        self._atari_ram = np.zeros((len(seeds), _ATARI_RAM_BYTES), np.uint8)
        self._minigrid_frame_cache: dict[Any, np.ndarray] = {}

    def reset(self, slots: np.ndarray) -> np.ndarray:
        """Start new episodes in `slots`, and return their first observations."""
        observations, info = self._envs.reset(_env_ids(slots))
        return self._observe(slots, observations, info)

    def step(self, actions: np.ndarray, slots: np.ndarray) -> VectorStep:
        """Take an action in each of `slots`. An episode that ends both ways counts as terminated."""
        game_actions = self.actions.to_game_actions(actions)
        observations, rewards, terminated, truncated, info = self._envs.step(game_actions, _env_ids(slots))
        return VectorStep(
            observations=self._observe(slots, observations, info),
            rewards=np.array(rewards, np.float32),
            terminated=terminated.copy(),
            truncated=truncated & ~terminated,
        )

    def describe(self, slots: np.ndarray) -> Sequence[Description]:
        """Describe the worlds in `slots`. Only MiniGrid and a few Atari games can be described."""
        if self._family == "minigrid":
            return [describe_minigrid(state) for state in self._envs.debug_states(_env_ids(slots))]
        if self._family == "atari":
            return [describe_atari(self._name, self._atari_ram[slot].tolist()) for slot in slots]
        raise no_descriptions_error(self._name)

    def pictures(self, slots: np.ndarray) -> np.ndarray:
        """Draw the worlds in `slots` for people to look at, as (N, H, W, 3) uint8."""
        if self._is_mujoco and not _can_draw(self._name):
            raise BadInput(
                f"env.name: drawing {self._name} needs OpenGL. "
                "On Debian or Ubuntu, run: apt-get install libegl1 libgl1-mesa-dri",
                field="env.name",
            )
        return self._envs.render(_env_ids(slots))

    def _options(self, defaults: dict[str, Any], time_limit: int | None, levels: LevelRange | None) -> dict[str, Any]:
        """Return the options to make the task with. The keys of its `defaults` tell what kind of task it is."""
        is_atari = "gray_scale" in defaults
        is_procgen = "num_levels" in defaults

        options: dict[str, Any] = {"render_mode": "rgb_array"}
        if self._is_mujoco:
            options.update(render_width=_MUJOCO_PICTURE_SIZE, render_height=_MUJOCO_PICTURE_SIZE)
        if is_atari:
            side = self._frame_size or _ATARI_FRAME_SIZE
            options.update(gray_scale=False, stack_num=1, img_height=side, img_width=side)
        if is_procgen and levels:
            options.update(start_level=levels.first, num_levels=levels.number)
        if time_limit:
            options.update(max_episode_steps=time_limit)
        return options

    def _observe(self, slots: np.ndarray, observations: Any, info: dict[str, Any]) -> np.ndarray:
        """Turn what envpool returned into flat rows or frames, and keep Atari's RAM for `describe`."""
        assert np.array_equal(info["env_id"], slots)
        if self._family == "atari":
            self._atari_ram[slots] = info["ram"]

        if self._frame_size is None:
            return self._flatten(observations, len(slots))
        if self._family == "minigrid":
            return self._minigrid_frames(slots, self._frame_size)
        if isinstance(observations, np.ndarray) and observations.ndim == 4:  # (N, 3, H, W) images
            return resized(observations.transpose(0, 2, 3, 1), self._frame_size)
        return resized(self.pictures(slots), self._frame_size)

    def _flatten(self, observations: Any, count: int) -> np.ndarray:
        """Join an array, or a dictionary of arrays, into (count, size) float32."""
        if not isinstance(observations, dict):
            parts = [observations]
        elif self._name in _QUADRUPED_TASKS:
            parts = [observations[key] for key in _QUADRUPED_OBSERVATION_KEYS]
        else:
            parts = list(observations.values())
        return np.concatenate([part.reshape(count, -1) for part in parts], axis=1, dtype=np.float32)

    def _minigrid_frames(self, slots: np.ndarray, size: int) -> np.ndarray:
        """Return (N, size, size, 3) frames, drawing only the states that are not in the cache."""
        cache = self._minigrid_frame_cache
        frames = []
        for slot, state in zip(slots, self._envs.debug_states(_env_ids(slots)), strict=True):
            key = (bytes(state.grid), state.agent_pos, state.agent_dir)
            if key not in cache:
                if len(cache) == _MOST_CACHED_FRAMES:
                    cache.clear()
                cache[key] = resized(self.pictures(np.array([slot])), size)[0]
            frames.append(cache[key])
        return np.stack(frames)


def _env_ids(slots: np.ndarray) -> np.ndarray:
    return np.asarray(slots, np.int32)


def _import_envpool_for(name: str) -> Any:
    """Return the envpool module if it has the task `name`, and else refuse the name, with the nearest that exist."""
    try:
        envpool = importlib.import_module("envpool")
    except ImportError:
        envpool = None
    tasks = envpool.list_all_envs() if envpool else []
    if name in tasks:
        return envpool

    if envpool is None:
        problem = (
            f"{name} is not one of Gymnasium's, and envpool is not installed. "
            f"In Craftline's folder, run: {_INSTALL_COMMAND}"
        )
    else:
        problem = f"there is no environment {name}"

    by_lower_case = {choice.lower(): choice for choice in (*tasks, *gymnasium.registry, *CRAFTAX_GAMES, *ALIASES)}
    matches = get_close_matches(name.lower(), by_lower_case, n=3, cutoff=0)
    nearest = ", ".join(by_lower_case[match] for match in matches)
    raise BadInput(f"env.name: {problem}. The nearest are {nearest}.", field="env.name")


@functools.cache
def _can_draw(name: str) -> bool:
    """Try drawing a MuJoCo task in another process, since without OpenGL the attempt ends the whole process."""
    script = (
        "import envpool, sys; p = envpool.make_gymnasium(sys.argv[1], render_mode='rgb_array'); p.reset(); p.render()"
    )
    return subprocess.run([sys.executable, "-P", "-c", script, name], capture_output=True).returncode == 0
