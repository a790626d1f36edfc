"""Making Gymnasium environments by their ids, and stepping them as a `VectorEnv`."""

import functools
import importlib
import weakref
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from ops.envs.instances import Game, Instance, MakeEnv, blaming_the_game
from ops.envs.settings import EnvSettings, family_of
from ops.envs.spaces import fitted_to
from ops.envs.vector import ActionSpace, Description, Stepped, resized
from resources import plugins
from resources.errors import BadInput, one_line


@dataclass(frozen=True)
class Registration:
    """A game in Gymnasium's registry."""

    name: str  # as `env.name` is pinned
    version: int  # `env.version`
    id_or_spec: str | EnvSpec = field(compare=False)  # for `gymnasium.make`; a spec can't be hashed


_users_specs: dict[tuple[str, int], EnvSpec] = {}  # by name and version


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


def registration_of(env: EnvSettings, locations: plugins.Locations) -> Registration:
    """Find the game that `env.name` gives the id of."""
    id_or_spec = _users_spec(env, locations) if plugins.is_pinned(env.name) else env.name
    return Registration(env.name, env.version, id_or_spec)


def _users_spec(env: EnvSettings, locations: plugins.Locations) -> EnvSpec:
    """Run a user's module, and keep what it registers. Another module, or an older source, may use the same id."""
    key, game_id = (env.name, env.version), plugins.attribute_of(env.name)
    if key in _users_specs:
        plugins.load(env.name, locations, "env.name")  # which refuses it if it has been edited
        return _users_specs[key]
    earlier = gymnasium.registry.pop(game_id, None)
    plugins.forget_modules()
    try:
        plugins.load(env.name, locations, "env.name")
    finally:
        if earlier:  # a library that the module imports may have registered it, and won't run again
            gymnasium.registry.setdefault(game_id, earlier)
    with blaming_the_game("as Gymnasium looks it up"):
        _users_specs[key] = gymnasium.spec(game_id)
    return _users_specs[key]


def factory_of(registration: str | EnvSpec, time_limit: int | None) -> MakeEnv:
    """Give a function that makes the game, so that it can draw frames if it has any."""
    if isinstance(registration, str):
        register_games_for(registration)
    with blaming_the_game("as it is made"):
        try:
            example = gymnasium.make(registration)
        except (gymnasium.error.Error, ImportError) as error:
            name = registration if isinstance(registration, str) else registration.id
            raise BadInput(f"env.name: Gymnasium can't make {name} ({one_line(error)}).", field="env.name") from error
        with example:
            mode = {"render_mode": "rgb_array"} if "rgb_array" in example.metadata.get("render_modes", ()) else {}
    return functools.partial(gymnasium.make, registration, time_limit, disable_env_checker=True, **mode)


class _Opened(NamedTuple):
    game: Game
    actions: ActionSpace
    time_limit: int | None
    is_image: bool  # whether its observations are


@functools.cache
def _open(registration: Registration, time_limit: int | None, wants_frames: bool) -> _Opened:
    make = factory_of(registration.id_or_spec, time_limit)
    with closing(make()) as example:
        space = example.observation_space
        actions = actions_of(example.action_space, registration.name)
        limit = example.spec.max_episode_steps if example.spec else time_limit
    is_image = space.dtype == np.uint8 and (space.shape or ())[2:] == (3,)

    def read(observation: Any) -> np.ndarray:
        if not wants_frames:
            return np.array(spaces.flatten(space, fitted_to(space, observation)), np.float32)
        if is_image:
            return np.array(fitted_to(space, observation))
        return np.zeros(0)  # the agent sees the game's drawing instead

    return _Opened(Game(make, read), actions, limit, is_image)


class GymnasiumVectorEnv:
    def __init__(
        self, env: EnvSettings, locations: plugins.Locations, seeds: Sequence[int], frame_size: int | None
    ) -> None:
        opened = _open(registration_of(env, locations), env.time_limit, frame_size is not None)
        self.actions, self.time_limit, self._is_image = opened.actions, opened.time_limit, opened.is_image
        self._name, self._frame_size = env.name, frame_size
        self._instances = [Instance(opened.game) for _ in seeds]
        weakref.finalize(self, _close_all, self._instances)
        self._seeds: list[int | None] = list(seeds)

    def reset(self, slots: np.ndarray) -> np.ndarray:
        observations = [self._instances[slot].reset(self._seeds[slot]) for slot in slots]
        for slot in slots:
            self._seeds[slot] = None  # later episodes go on from its generator
        return self._observe(slots, observations)

    def step(self, actions: np.ndarray, slots: np.ndarray) -> Stepped:
        chosen = self.actions.for_the_game(actions)
        steps = [self._instances[slot].step(action) for slot, action in zip(slots, chosen, strict=True)]
        observations, rewards, terminated, truncated = zip(*steps, strict=True)
        has_ended = np.array(terminated, bool)
        is_late = np.array(truncated, bool) & ~has_ended
        return Stepped(self._observe(slots, observations), np.array(rewards, np.float32), has_ended, is_late)

    def describe(self, slots: np.ndarray) -> Sequence[Description]:
        raise no_descriptions(self._name)

    def pictures(self, slots: np.ndarray) -> np.ndarray:
        if not self._instances[0].env.render_mode:
            raise BadInput(f"env.name: {self._name} can't draw frames. Choose one that can.", field="env.name")
        return np.array([self._instances[slot].render() for slot in slots])

    def _observe(self, slots: np.ndarray, observations: Sequence[np.ndarray]) -> np.ndarray:
        if self._frame_size:
            return resized(np.stack(observations) if self._is_image else self.pictures(slots), self._frame_size)
        return np.stack(observations)


def _close_all(instances: Sequence[Instance]) -> None:
    for instance in instances:
        instance.close()
