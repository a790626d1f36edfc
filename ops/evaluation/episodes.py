"""The one evaluation loop. Every world is played to its end, so short episodes can't crowd out long ones."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from ops.envs.environment import Environment
from ops.envs.make import seeds_for
from ops.envs.vector import MakeEnvs, VectorEnv
from ops.envs.worlds import JaxVectorEnv
from ops.evaluation.settings import EvaluationSettings
from ops.randomness import generator_for, key_for
from resources.store.trajectories import End, ending

Row = dict[str, Any]
Noise = Callable[[int], np.random.Generator]  # a world's stream, for its actions
Watch = Callable[["Slots", np.ndarray | None], None]
"""Is shown the slots and the actions before each step, and the slots alone after the last."""


class Agent:
    """Whatever chooses the actions: a policy, a language model, a skill."""

    seed = 0  # of its action noise, which arms with one training seed share
    period = 1  # worlds start only at multiples of this step, so that all of them want labels at once

    def act(self, slots: "Slots") -> np.ndarray:
        """An action for every slot, idle or not, so that one compiled shape serves throughout."""
        raise NotImplementedError

    def observe(self, slots: "Slots", before: np.ndarray, actions: np.ndarray) -> np.ndarray | bool:
        """After each step. Returns a mask of the episodes that it is done with, though they have not ended."""
        return False

    def notes(self, slots: "Slots", slot: int) -> Row:
        """More columns for an episode that is over."""
        return {}


def play(slots: "Slots", agent: Agent, max_steps: int, watch: Watch | None = None) -> Iterator[Row]:
    """A row for each episode, as it ends."""
    while slots.waiting or slots.playing.any():
        if slots.are_at_multiple_of(agent.period):
            slots.refill()
        slots.observations[~slots.playing] = 0  # a world that is stepped past its end can hold anything
        before, actions = slots.observations, agent.act(slots)
        if watch:
            watch(slots, actions)
        terminated, truncated = slots.step(actions)
        is_over = agent.observe(slots, before, actions) | terminated | truncated | (slots.steps == max_steps)
        for slot in np.flatnonzero(slots.playing & is_over).tolist():
            yield slots.finish(slot, ending(terminated[slot], truncated[slot])) | agent.notes(slots, slot)
    if watch:
        watch(slots, None)


def play_worlds(
    env: Environment | MakeEnvs,
    agent: Agent,
    settings: EvaluationSettings,
    worlds: Sequence[int] | None = None,
    watch: Watch | None = None,
) -> Iterator[Row]:
    """Plays the evaluation worlds of these numbers, or all of them."""
    worlds = range(settings.episodes) if worlds is None else worlds
    width = min(settings.num_envs, settings.episodes)

    def noise(world: int) -> np.random.Generator:
        return generator_for("evaluation actions", settings.seed, agent.seed, world)

    if callable(env):  # its slots can't be given new seeds, so it is made afresh for each batch
        for batch in (worlds[first : first + width] for first in range(0, len(worlds), width)):
            envs = env(seeds_for("evaluation world", settings.seed, batch))
            slots = Slots(envs, envs.reset(np.arange(len(batch))), batch, noise)
            yield from play(slots, agent, settings.max_steps, watch)
    elif worlds:
        slots = JaxSlots(env, worlds, width, lambda world: evaluation_world(settings, world), noise)
        yield from play(slots, agent, settings.max_steps, watch)


def evaluation_world(settings: EvaluationSettings, number: int) -> np.ndarray:
    """Its key."""
    return key_for("evaluation world", settings.seed, number)


def episodes_table(rows: Iterable[Row]) -> pl.DataFrame:
    return pl.DataFrame(list(rows)).sort("world")


class Slots:
    """A vector environment, with the episode that each of its slots is playing."""

    def __init__(self, envs: VectorEnv, observations: np.ndarray, worlds: Sequence[int], noise: Noise) -> None:
        width = len(observations)
        self.envs, self.observations, self._noise = envs, np.array(observations), noise
        self.worlds = np.resize(worlds, width)
        self.waiting = deque(worlds[width:])
        self.playing = np.arange(width) < len(worlds)
        self.generators = [noise(world) for world in self.worlds]
        self.steps, self.returns = np.zeros(width, int), np.zeros(width)
        self.rewards = np.zeros(width, np.float32)  # of the last step

    def are_at_multiple_of(self, period: int) -> bool:
        return not (self.steps[self.playing] % period).any()

    def refill(self) -> None:
        """Starts waiting worlds in idle slots."""

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns masks of the episodes that terminated, and that were truncated."""
        moving = self._moving()
        stepped = self.envs.step(actions[moving], moving)
        self.observations, self.rewards = self.observations.copy(), np.zeros_like(self.rewards)
        terminated, truncated = np.zeros((2, len(actions)), bool)
        self.observations[moving], self.rewards[moving], terminated[moving], truncated[moving] = stepped
        self.steps += self.playing
        self.returns += np.where(self.playing, self.rewards, 0)
        return terminated, truncated

    def finish(self, slot: int, end: End) -> Row:
        self.playing[slot] = False
        world, length = int(self.worlds[slot]), int(self.steps[slot])
        return {"world": world, "return": float(self.returns[slot]), "length": length, "end": end}

    def _moving(self) -> np.ndarray:
        return np.flatnonzero(self.playing)


class JaxSlots(Slots):
    """A JAX world is made from its key alone, so when one ends, the next takes over its slot."""

    envs: JaxVectorEnv

    def __init__(
        self, env: Environment, worlds: Sequence[int], width: int, key: Callable[[int], np.ndarray], noise: Noise
    ) -> None:
        envs, self._key = JaxVectorEnv(env, list(map(key, np.resize(worlds, width)))), key
        super().__init__(envs, envs.observations, worlds, noise)

    def refill(self) -> None:
        for slot in np.flatnonzero(~self.playing)[: len(self.waiting)].tolist():
            self.worlds[slot] = world = self.waiting.popleft()
            [self.observations[slot]] = self.envs.reset([slot], [self._key(world)])
            self.generators[slot] = self._noise(world)
            self.steps[slot], self.returns[slot], self.playing[slot] = 0, 0, True

    def finish(self, slot: int, end: End) -> Row:
        return super().finish(slot, end) | {"achievements": self.envs.achievements(slot)}

    def _moving(self) -> np.ndarray:
        return np.arange(len(self.worlds))  # idle slots play on unrecorded, which costs less than holding them
