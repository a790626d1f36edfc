"""Making Gymnasium environments by their ids, and stepping them as a `VectorEnv`."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ops.envs.families import family_of
from ops.envs.vector import ActionSpace, Description, Stepped, resized
from resources.errors import BadInput, one_line


def actions_of(space: Any, name: str) -> ActionSpace:
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return ActionSpace(int(space.n))
    if isinstance(space, spaces.Box) and len(space.shape) == 1 and space.is_bounded():
        return ActionSpace(space.shape[0], (tuple(space.low.tolist()), tuple(space.high.tolist())))
    problem = f"env.name: the actions of {name} are {space}. Choose one with Discrete or bounded Box actions."
    raise BadInput(problem, field="env.name")


def no_descriptions(name: str) -> BadInput:
    return BadInput(f"env.name: {name} has no descriptions of its state. Use its frames instead.", field="env.name")


def register_games_for(name: str) -> None:
    if family_of(name) == "minigrid":
        importlib.import_module("minigrid")


def factory_of(name: str, time_limit: int | None) -> Callable[[], gymnasium.Env[Any, Any]]:
    """What it makes can draw frames, if the game has any."""
    register_games_for(name)
    try:
        with gymnasium.make(name) as example:
            mode = {"render_mode": "rgb_array"} if "rgb_array" in example.metadata["render_modes"] else {}
    except (gymnasium.error.Error, ImportError) as error:
        raise BadInput(f"env.name: Gymnasium can't make {name} ({one_line(error)}).", field="env.name") from error
    return functools.partial(gymnasium.make, name, time_limit, disable_env_checker=True, **mode)


class GymnasiumVectorEnv:
    def __init__(self, name: str, time_limit: int | None, seeds: Sequence[int], frame_size: int | None) -> None:
        make = factory_of(name, time_limit)
        self._envs = [make() for _ in seeds]
        first, self._name, self._frame_size = self._envs[0], name, frame_size
        self._seeds: list[int | None] = list(seeds)
        self._is_image = first.observation_space.dtype == np.uint8 and (first.observation_space.shape or ())[2:] == (3,)
        self.actions = actions_of(first.action_space, name)
        self.time_limit = first.spec.max_episode_steps if first.spec else time_limit

    def reset(self, slots: np.ndarray) -> np.ndarray:
        observations = [self._envs[slot].reset(seed=self._seeds[slot])[0] for slot in slots]
        for slot in slots:
            self._seeds[slot] = None  # later episodes go on from its generator
        return self._observe(slots, observations)

    def step(self, actions: np.ndarray, slots: np.ndarray) -> Stepped:
        chosen = self.actions.for_the_game(actions)
        outcomes = [self._envs[slot].step(action) for slot, action in zip(slots, chosen, strict=True)]
        observations, rewards, terminated, truncated, _ = zip(*outcomes, strict=True)
        has_ended = np.array(terminated, bool)
        is_late = np.array(truncated, bool) & ~has_ended
        return Stepped(self._observe(slots, observations), np.array(rewards, np.float32), has_ended, is_late)

    def describe(self, slots: np.ndarray) -> Sequence[Description]:
        raise no_descriptions(self._name)

    def pictures(self, slots: np.ndarray) -> np.ndarray:
        if not self._envs[0].render_mode:
            raise BadInput(f"env.name: {self._name} can't draw frames. Choose one that can.", field="env.name")
        return np.array([self._envs[slot].render() for slot in slots], np.uint8)

    def _observe(self, slots: np.ndarray, observations: Sequence[Any]) -> np.ndarray:
        if self._frame_size:
            return resized(np.stack(observations) if self._is_image else self.pictures(slots), self._frame_size)
        space = self._envs[0].observation_space
        return np.array([spaces.flatten(space, observation) for observation in observations], np.float32)
