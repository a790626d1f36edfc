"""Gymnasium games are made from their ids here, and `GymnasiumVectorEnv` steps them side by side.

A `VectorEnv` is Craftline's interface to copies of a game, its *worlds*, in numbered *slots*. Each world here is an
`Instance`, a `gymnasium.Env` whose results are checked. The name of a user's game is *pinned*, which ties it to the
content of its source, and `locations` says where that source is.
"""

import functools
import importlib
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from ops.envs.batches import flatten_batch
from ops.envs.instances import CheckedGame, Instance, MakeEnv, blaming_the_game
from ops.envs.settings import EnvSettings, family_of
from ops.envs.spaces import fit_to_space
from ops.envs.vector import ActionSpace, Description, VectorStep, resized
from resources import plugins
from resources.errors import BadInput, one_line


@dataclass(frozen=True)
class Registration:
    """A `Registration` identifies a game in Gymnasium's registry, and can be a cache's key."""

    name: str  # as `env.name` is pinned
    version: int  # `env.version`
    id_or_spec: str | EnvSpec = field(compare=False)  # for `gymnasium.make`; a spec can't be hashed


_users_specs: dict[tuple[str, int], EnvSpec] = {}  # by `env.name` and `env.version`


def register_games_for(name: str) -> None:
    """Import the library that registers the id `name`, where Gymnasium doesn't know it by itself."""
    if family_of(name) == "minigrid":
        importlib.import_module("minigrid")


def registration_of(env: EnvSettings, locations: plugins.Locations) -> Registration:
    """Find the game that `env.name` gives the id of, which may be one that a user's module registers."""
    id_or_spec = _load_users_spec(env, locations) if plugins.is_pinned(env.name) else env.name
    return Registration(env.name, env.version, id_or_spec)


def _load_users_spec(env: EnvSettings, locations: plugins.Locations) -> EnvSpec:
    """Run a user's module, and keep the spec that it registers, since another module or source may use the same id."""
    key = (env.name, env.version)
    if key in _users_specs:
        plugins.load(env.name, locations, "env.name")  # which refuses the module if it has been edited
        return _users_specs[key]

    game_id = plugins.attribute_of(env.name)
    earlier_spec = gymnasium.registry.pop(game_id, None)
    plugins.forget_modules()
    try:
        plugins.load(env.name, locations, "env.name")
    finally:
        if earlier_spec:  # a library that the module imports may have registered it, and won't run again
            gymnasium.registry.setdefault(game_id, earlier_spec)

    with blaming_the_game("as Gymnasium looks it up"):
        _users_specs[key] = gymnasium.spec(game_id)
    return _users_specs[key]


def gymnasium_factory(id_or_spec: str | EnvSpec, time_limit: int | None) -> MakeEnv:
    """Return a function that makes a registered game, in the mode that draws frames if it has one."""
    if isinstance(id_or_spec, str):
        register_games_for(id_or_spec)

    with blaming_the_game("as it is made"):
        try:
            example = gymnasium.make(id_or_spec)
        except (gymnasium.error.Error, ImportError) as error:
            name = id_or_spec if isinstance(id_or_spec, str) else id_or_spec.id
            problem = f"env.name: Gymnasium can't make {name} ({one_line(error)})."
            if isinstance(error, gymnasium.error.UnregisteredEnv):  # a worker lacks what a notebook registered
                problem += (
                    " If the game is yours, register it in a file, and not in a notebook or the running script. "
                    f"Then write my_code:{name}."
                )
            raise BadInput(problem, field="env.name") from error
        with example:
            can_draw = "rgb_array" in example.metadata.get("render_modes", ())

    options = {"render_mode": "rgb_array"} if can_draw else {}
    return functools.partial(gymnasium.make, id_or_spec, time_limit, disable_env_checker=True, **options)


def action_space_of(space: Any, name: str) -> ActionSpace:
    """Convert the Gymnasium action space of the game `name`, or refuse one that no learner here can use."""
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return ActionSpace(int(space.n))
    if isinstance(space, spaces.Box) and len(space.shape) == 1 and space.is_bounded():
        return ActionSpace(space.shape[0], bounds=(tuple(space.low.tolist()), tuple(space.high.tolist())))
    raise BadInput(
        f"env.name: the actions of {name} are {space}. Choose one with Discrete or bounded Box actions.",
        field="env.name",
    )


def no_descriptions_error(name: str) -> BadInput:
    """Make the error for a `VectorEnv` that was asked to describe a game that it has no words for."""
    return BadInput(f"env.name: {name} has no descriptions of its state. Use its frames instead.", field="env.name")


class _OpenedGame(NamedTuple):
    """An `_OpenedGame` holds what all the `VectorEnv`s of one game share."""

    game: CheckedGame
    actions: ActionSpace
    time_limit: int | None
    observes_images: bool
    observation_space: Any


@functools.cache
def _open_game(registration: Registration, time_limit: int | None, wants_frames: bool) -> _OpenedGame:
    """Read a game's spaces and check it. The result is cached, since the check plays several episodes."""
    make = gymnasium_factory(registration.id_or_spec, time_limit)
    with closing(make()) as example:
        space = example.observation_space
        actions = action_space_of(example.action_space, registration.name)
        if example.spec:
            time_limit = example.spec.max_episode_steps
    shape = space.shape or ()
    observes_images = space.dtype == np.uint8 and shape[2:] == (3,)

    def read_observation(observation: Any) -> np.ndarray:
        if not wants_frames:
            return np.array(spaces.flatten(space, fit_to_space(space, observation)), np.float32)
        if observes_images:
            return np.array(fit_to_space(space, observation))
        return np.zeros(0)  # the agent sees the game's drawing instead

    return _OpenedGame(CheckedGame(make, read_observation), actions, time_limit, observes_images, space)


def vector_flattening(env: EnvSettings, locations: plugins.Locations) -> Callable[[Any], np.ndarray]:
    """Return a function from a game's own observations, one or a batch, to the rows that its `VectorEnv` gives."""
    opened = _open_game(registration_of(env, locations), env.time_limit, wants_frames=False)
    return functools.partial(flatten_batch, opened.observation_space, opened.game.read_observation)


class GymnasiumVectorEnv:
    """A `GymnasiumVectorEnv` is a `VectorEnv` with one instance of a Gymnasium game for each seed."""

    def __init__(
        self, env: EnvSettings, locations: plugins.Locations, seeds: Sequence[int], frame_size: int | None
    ) -> None:
        """Make the instances. With `frame_size`, observations are square frames of that side."""
        opened = _open_game(registration_of(env, locations), env.time_limit, wants_frames=frame_size is not None)
        self.actions = opened.actions
        self.time_limit = opened.time_limit
        self._observes_images = opened.observes_images
        self._name = env.name
        self._frame_size = frame_size
        self._next_seeds: list[int | None] = list(seeds)
        self._instances = [Instance(opened.game) for _ in seeds]
        weakref.finalize(self, _close_all, self._instances)

    def reset(self, slots: np.ndarray) -> np.ndarray:
        """Start new episodes in `slots`, and return their first observations."""
        observations = [self._instances[slot].reset(self._next_seeds[slot]) for slot in slots]
        for slot in slots:
            self._next_seeds[slot] = None  # later episodes go on from the instance's generator
        return self._observe(slots, observations)

    def step(self, actions: np.ndarray, slots: np.ndarray) -> VectorStep:
        """Take an action in each of `slots`. An episode that ends both ways counts as terminated."""
        game_actions = self.actions.to_game_actions(actions)
        results = [self._instances[slot].step(action) for slot, action in zip(slots, game_actions, strict=True)]
        observations, rewards, terminations, truncations = zip(*results, strict=True)

        terminated = np.array(terminations, bool)
        truncated = np.array(truncations, bool) & ~terminated
        return VectorStep(self._observe(slots, observations), np.array(rewards, np.float32), terminated, truncated)

    def describe(self, slots: np.ndarray) -> Sequence[Description]:
        """Raise an error, since there are no descriptions of a Gymnasium game's state."""
        raise no_descriptions_error(self._name)

    def pictures(self, slots: np.ndarray) -> np.ndarray:
        """Draw the worlds in `slots` for people to look at, as (N, H, W, 3) uint8."""
        if not self._instances[0].env.render_mode:
            raise BadInput(f"env.name: {self._name} can't draw frames. Choose one that can.", field="env.name")
        return np.array([self._instances[slot].render() for slot in slots])

    def _observe(self, slots: np.ndarray, observations: Sequence[np.ndarray]) -> np.ndarray:
        if not self._frame_size:
            return np.stack(observations)
        frames = np.stack(observations) if self._observes_images else self.pictures(slots)
        return resized(frames, self._frame_size)


def _close_all(instances: Sequence[Instance]) -> None:
    for instance in instances:
        instance.close()
