"""Every study plays its evaluation worlds through the one loop here.

A *world* is one numbered start of the game, and a *slot* is one of the environments that are stepped side by side.
Every world is played to its end, so short episodes can't crowd out long ones.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NotRequired, TypedDict

import numpy as np
import polars as pl

from ops.envs.environment import Environment
from ops.envs.make import seeds_for
from ops.envs.vector import MakeEnvs, VectorEnv
from ops.envs.worlds import JaxVectorEnv, StartedWorld
from ops.evaluation.settings import EvaluationSettings
from ops.randomness import generator_for, key_for
from resources.store.trajectories import End, episode_end

EpisodeColumns = TypedDict(
    "EpisodeColumns",
    {
        "world": int,  # its number
        "return": float,  # undiscounted
        "length": int,  # in steps
        "end": End,  # "terminated", "truncated", or "cut" if it was stopped before the game ended it
        "achievements": NotRequired[list[str]],  # only in a JAX game
    },
)
"""The loop itself records these columns for every episode."""

EpisodeRow = dict[str, Any]
"""An episode's row holds its `EpisodeColumns`, and then whichever columns its agent adds in `Agent.extra_columns`."""

ActionNoise = Callable[[int], np.random.Generator]
"""Such a function takes a world's number, and returns the generator that its actions are sampled with."""

Starts = Mapping[bytes, StartedWorld]
"""These are the situations in which policies take over the worlds, by the bytes of each world's key."""

Watch = Callable[["Slots", np.ndarray | None], None]
"""Such a function is shown the slots and the actions before each step, and the slots with None after the last."""


class Slots:
    """`Slots` wraps a vector environment, and tracks the episode that each of its slots is playing.

    Every array has one row for each slot. A slot whose episode is over stays idle, unless a subclass refills it.
    """

    def __init__(
        self, envs: VectorEnv, observations: np.ndarray, worlds: Sequence[int], action_noise: ActionNoise
    ) -> None:
        slot_count = len(observations)
        self.envs = envs
        self.observations = np.array(observations)
        self._action_noise = action_noise

        self.worlds = np.resize(worlds, slot_count)  # spare slots repeat a world, and are idle from the start
        self.waiting = deque(worlds[slot_count:])  # the worlds that have no slot yet
        self.playing = np.arange(slot_count) < len(worlds)  # a mask of the slots that are not idle
        self.generators = [action_noise(world) for world in self.worlds]

        self.steps = np.zeros(slot_count, int)  # into each episode
        self.returns = np.zeros(slot_count)  # so far
        self.rewards = np.zeros(slot_count, np.float32)  # of the last step

    def are_at_multiple_of(self, period: int) -> bool:
        """Tell whether every episode in play has taken a multiple of `period` steps."""
        return not (self.steps[self.playing] % period).any()

    def refill(self) -> None:
        """Start waiting worlds in idle slots. Only `JaxSlots` can, so this does nothing."""

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take one step, and return masks of the slots whose episodes terminated, and that were truncated."""
        moving = self._slots_to_step()
        stepped = self.envs.step(actions[moving], moving)

        # These are new arrays, since an agent may have kept the last step's.
        self.observations = self.observations.copy()
        self.observations[moving] = stepped.observations
        self.rewards = np.zeros_like(self.rewards)
        self.rewards[moving] = stepped.rewards

        self.steps[self.playing] += 1
        self.returns += np.where(self.playing, self.rewards, 0)

        terminated = np.zeros(len(actions), bool)
        terminated[moving] = stepped.terminated
        truncated = np.zeros(len(actions), bool)
        truncated[moving] = stepped.truncated
        return terminated, truncated

    def finish(self, slot: int, end: End) -> EpisodeColumns:
        """Make a slot idle, and return the record of the episode that it played."""
        self.playing[slot] = False
        return {
            "world": int(self.worlds[slot]),
            "return": float(self.returns[slot]),
            "length": int(self.steps[slot]),
            "end": end,
        }

    def _slots_to_step(self) -> np.ndarray:
        return np.flatnonzero(self.playing)


class JaxSlots(Slots):
    """`JaxSlots` gives a finished world's slot to the next, which it can since a JAX world is made from a key alone."""

    envs: JaxVectorEnv

    def __init__(
        self,
        env: Environment,
        worlds: Sequence[int],
        slot_count: int,
        key_of_world: Callable[[int], np.ndarray],
        action_noise: ActionNoise,
        starts: Starts | None = None,
    ) -> None:
        self._key_of_world = key_of_world
        envs = JaxVectorEnv(env, [key_of_world(world) for world in np.resize(worlds, slot_count)], starts)
        super().__init__(envs, envs.observations, worlds, action_noise)
        self._has_starts = starts is not None
        self._earned_before = [self._earned_at_start(slot) for slot in range(slot_count)]

    def refill(self) -> None:
        """Start waiting worlds in idle slots."""
        idle_slots = np.flatnonzero(~self.playing).tolist()
        for slot in idle_slots[: len(self.waiting)]:
            world = self.waiting.popleft()
            [first_observation] = self.envs.reset([slot], [self._key_of_world(world)])
            self.worlds[slot] = world
            self.observations[slot] = first_observation
            self.generators[slot] = self._action_noise(world)
            self.steps[slot] = 0
            self.returns[slot] = 0
            self.playing[slot] = True
            self._earned_before[slot] = self._earned_at_start(slot)

    def finish(self, slot: int, end: End) -> EpisodeColumns:
        """Make a slot idle, and return the record of the episode that it played, with its achievements."""
        columns = super().finish(slot, end)
        columns["achievements"] = [
            name for name in self.envs.achievements(slot) if name not in self._earned_before[slot]
        ]
        return columns

    def _earned_at_start(self, slot: int) -> list[str]:
        """Return the achievements that came with a start, and so are not the agent's."""
        return self.envs.achievements(slot) if self._has_starts else []

    def _slots_to_step(self) -> np.ndarray:
        return np.arange(len(self.worlds))  # idle slots play on unrecorded, which costs less than holding them


class Agent:
    """An `Agent` is whatever chooses the actions: a policy, a language model or a skill."""

    seed = 0  # of its action noise, which compared agents share if they have the same training seed
    period = 1  # worlds start only at multiples of this step, so that one model call can serve them all

    def act(self, slots: Slots) -> np.ndarray:
        """Return an action for every slot, idle or not, so that one compiled shape serves throughout."""
        raise NotImplementedError

    def observe(self, slots: Slots, before: np.ndarray, actions: np.ndarray) -> np.ndarray | bool:
        """Take in the step just taken from the observations `before`.

        Return a mask of the episodes that the agent is done with, though they have not ended, or False for none.
        """
        return False

    def extra_columns(self, slots: Slots, slot: int) -> EpisodeRow:
        """Return more columns for the row of the episode that has just ended in `slot`."""
        return {}


def play(slots: Slots, agent: Agent, max_steps: int, watch: Watch | None = None) -> Iterator[EpisodeRow]:
    """Play all the worlds that `slots` was given, and yield each episode's row as it ends."""
    while slots.waiting or slots.playing.any():
        if slots.are_at_multiple_of(agent.period):
            slots.refill()
        slots.observations[~slots.playing] = 0  # a world that is stepped past its end can hold anything

        observations_before = slots.observations
        actions = agent.act(slots)
        if watch:
            watch(slots, actions)
        terminated, truncated = slots.step(actions)
        agent_is_done = agent.observe(slots, observations_before, actions)

        is_over = agent_is_done | terminated | truncated | (slots.steps == max_steps)
        for slot in np.flatnonzero(slots.playing & is_over).tolist():
            columns = slots.finish(slot, episode_end(terminated[slot], truncated[slot]))
            yield {**columns, **agent.extra_columns(slots, slot)}

    if watch:
        watch(slots, None)


def play_worlds(
    env: Environment | MakeEnvs,
    agent: Agent,
    settings: EvaluationSettings,
    worlds: Sequence[int] | None = None,
    watch: Watch | None = None,
    starts: Starts | None = None,
) -> Iterator[EpisodeRow]:
    """Play the evaluation worlds of these numbers, or all of them, and yield each episode's row as it ends.

    `env` is a JAX environment, or a function that makes a vector environment from a seed for each slot. Only the
    first can have `starts`.
    """
    if worlds is None:
        worlds = range(settings.episodes)
    slot_count = min(settings.num_envs, settings.episodes)

    def action_noise(world: int) -> np.random.Generator:
        return generator_for("evaluation actions", settings.seed, agent.seed, world)

    if callable(env):  # its slots can't be given new seeds, so it is made afresh for each batch
        for first in range(0, len(worlds), slot_count):
            batch = worlds[first : first + slot_count]
            envs = env(seeds_for("evaluation world", settings.seed, batch))
            slots = Slots(envs, envs.reset(np.arange(len(batch))), batch, action_noise)
            yield from play(slots, agent, settings.max_steps, watch)
    elif worlds:
        slots = JaxSlots(env, worlds, slot_count, partial(evaluation_world_key, settings), action_noise, starts)
        yield from play(slots, agent, settings.max_steps, watch)


def evaluation_world_key(settings: EvaluationSettings, number: int) -> np.ndarray:
    """Return the random key from which a JAX game makes the evaluation world of this number."""
    return key_for("evaluation world", settings.seed, number)


def episodes_table(rows: Iterable[EpisodeRow]) -> pl.DataFrame:
    """Collect episodes' rows in a table, in the order of their worlds."""
    return pl.DataFrame(list(rows)).sort("world")
