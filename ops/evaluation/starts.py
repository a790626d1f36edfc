"""A policy can take a world over in a chosen situation, its *start*: after the teacher's play, and with edits made.

The `starts` asset holds the teacher's actions in each evaluation world. Every policy's evaluation replays those, so all
of them get the same starts. The *teacher* is the experiment's PPO agent, and an *edit* is a change to a Craftax world,
such as `wood=3`.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from ops.envs.loading import LoadedEnvironment, load_environment
from ops.envs.worlds import JaxVectorEnv, StartedWorld
from ops.evaluation.agents import PolicyAgent
from ops.evaluation.episodes import Slots, Starts, evaluation_world_key, play_worlds
from ops.evaluation.settings import NEW_GAME, STARTS, EvaluationSettings, Start, StartsRecipe
from ops.job import Job
from ops.policies.loading import PolicyLoader
from ops.policies.policy import Policy
from ops.randomness import generator_for, key_for
from resources.store.manifest import Summary
from resources.store.tables import read_table, write_table

_TEACHERS_NOISE = -1  # in the place of a training seed, so that no arm samples its actions as the teacher did


class _Teacher(PolicyAgent):
    """A `_Teacher` plays each world for its number of steps, and remembers its actions."""

    def __init__(self, policy: Policy, steps_by_world: np.ndarray) -> None:
        super().__init__(policy, _TEACHERS_NOISE, is_greedy=False)
        self._steps_by_world = steps_by_world
        self.actions_by_world: dict[int, list[int]] = defaultdict(list)

    def observe(self, slots: Slots, before: np.ndarray, actions: np.ndarray) -> Any:
        for slot in np.flatnonzero(slots.playing):
            self.actions_by_world[int(slots.worlds[slot])].append(int(actions[slot]))
        return slots.steps >= self._steps_by_world[slots.worlds]


def build(job: Job[StartsRecipe]) -> Summary:
    """Have the teacher play the first steps of every evaluation world, and write its actions.

    Where its episode ends first, the start is halfway to that end, so that no policy is given a game that is over.
    """
    settings = job.recipe.evaluation
    least, most = job.recipe.teacher_steps
    generators = [generator_for("teacher steps", settings.seed, world) for world in range(settings.episodes)]
    steps_by_world = np.array([generator.integers(least, most, endpoint=True) for generator in generators])

    env = load_environment(job.recipe.env, job.locations, job.execution.device)
    policy = PolicyLoader(job.one("ppo_policy"), job.locations).policy(job.execution.device)
    teacher = _Teacher(policy, steps_by_world)
    rows = []
    early_ends = 0
    with job.progress(settings.episodes, "worlds") as advance:
        for episode in play_worlds(env, teacher, settings.model_copy(update={"max_steps": most})):
            world = episode["world"]
            count = steps_by_world[world]
            if episode["end"] != "cut":
                count = episode["length"] // 2
                early_ends += 1
            rows.append((world, teacher.actions_by_world[world][:count]))
            advance(1)

    schema: dict[str, Any] = {"world": pl.Int64, "actions": pl.List(pl.Int32)}
    table = pl.DataFrame(rows, schema, orient="row").sort("world")
    write_table(job.output / STARTS, table)
    return {"worlds": len(table), "mean_steps": table["actions"].list.len().to_numpy().mean(), "early_ends": early_ends}


def load_starts(job: Job[Any], env: LoadedEnvironment, start: Start, section: str) -> Starts | None:
    """Return the start of each of the job's evaluation worlds, or None if they are new games.

    `section` is where `start` is set, for errors.
    """
    if start == NEW_GAME:
        return None
    settings = job.recipe.evaluation
    actions_by_world: tuple[tuple[int, ...], ...] = ((),) * settings.episodes
    if start.has_teacher:
        actions_by_world = tuple(map(tuple, read_table(job.one("starts"), STARTS)["actions"].to_list()))
    worlds = EvaluationSettings(seed=settings.seed, episodes=settings.episodes, num_envs=settings.num_envs)
    return _replay_and_edit(env, worlds, actions_by_world, start.edits, _edits_field(section))


def try_start(env: LoadedEnvironment, start: Start, section: str) -> None:
    """Refuse a start whose edits the game can't make. That never depends on the world, so one is enough to tell."""
    if start.edits:
        world = JaxVectorEnv(env, [key_for("preflight")]).snapshot(0)
        env.edit(world.state, start.edits, _edits_field(section))


def _edits_field(section: str) -> str:
    return f"{section}.start.edits"


@functools.lru_cache(maxsize=1)  # one start's policies are evaluated one after another
def _replay_and_edit(
    env: LoadedEnvironment,
    settings: EvaluationSettings,
    actions_by_world: Sequence[Sequence[int]],
    edits: Sequence[str],
    field: str,
) -> Starts:
    slot_count = min(settings.num_envs, settings.episodes)  # as in evaluation, so that one compiled shape serves both
    starts = {}
    for first in range(0, settings.episodes, slot_count):
        worlds = range(first, min(first + slot_count, settings.episodes))
        keys = [evaluation_world_key(settings, world) for world in worlds]
        started_worlds = _replay(env, keys, [actions_by_world[world] for world in worlds], slot_count)
        for key, started in zip(keys, started_worlds, strict=True):
            starts[key.tobytes()] = _with_edits(env, started, edits, field)
    return starts


def _replay(
    env: LoadedEnvironment, keys: Sequence[np.ndarray], actions: Sequence[Sequence[int]], slot_count: int
) -> list[StartedWorld]:
    """Play each key's world with its actions, side by side, and return each as it was after its last."""
    envs = JaxVectorEnv(env, [keys[slot % len(keys)] for slot in range(slot_count)])
    started = {}
    for step in range(max(map(len, actions)) + 1):
        step_actions = np.zeros(slot_count, np.int32)
        for slot, actions_in_slot in enumerate(actions):
            if step < len(actions_in_slot):
                step_actions[slot] = actions_in_slot[step]
            elif step == len(actions_in_slot):
                started[slot] = envs.snapshot(slot)
        if len(started) < len(keys):
            envs.step(step_actions)
    return [started[slot] for slot in range(len(keys))]


def _with_edits(env: LoadedEnvironment, world: StartedWorld, edits: Sequence[str], field: str) -> StartedWorld:
    if not edits:
        return world
    observation, state = env.edit(world.state, edits, field)
    return StartedWorld(observation, state, world.steps)
