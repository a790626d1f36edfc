"""Playing whole episodes with a skill's experts, to measure success and to say what happened."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ops.envs.craftax.decoder import decode
from ops.envs.environment import Environment
from ops.envs.worlds import Worlds
from ops.randomness import sample_actions
from ops.studies.skills.policy import SkillActor
from ops.studies.skills.progress import meets_goal


class Moment(NamedTuple):
    step: int
    inventory: dict[str, int]
    status: dict[str, Any]


class Attempt(NamedTuple):
    done: list[Moment]  # when each task was
    last: Moment
    end: str  # `success`, `death` or `timeout`
    achievements: list[str]  # the game's own, which don't depend on the module's tests
    met_goal: bool  # at any step, even with earlier tasks undone


def attempt(
    env: Environment, actor: SkillActor, keys: Sequence[np.ndarray], max_steps: int, *, is_greedy: bool = False
) -> list[Attempt]:
    """Every world is played to its end. Counting episodes as they finish would favour quick successes."""
    worlds = Worlds(env, keys)
    generators = [np.random.default_rng(key) for key in keys]
    done: list[list[Moment]] = [[] for _ in keys]
    finished: dict[int, Attempt] = {}
    memory = None
    died = np.zeros(len(keys), bool)
    is_late = np.zeros(len(keys), bool)
    met_goal = np.zeros(len(keys), bool)
    for step in range(max_steps + 1):
        seen = worlds.observations
        logits, memory = actor.run("logits", seen, None, memory)
        for slot in (slot for slot in range(len(keys)) if slot not in finished):
            if memory[slot, -1] > len(done[slot]):
                done[slot].append(_moment(actor, step, seen[slot]))
            succeeded = len(done[slot]) == len(actor.chain.tasks)
            if succeeded or died[slot] or is_late[slot] or step == max_steps:
                end = "success" if succeeded else "death" if died[slot] else "timeout"
                earned = [env.spec.achievements[n] for n in np.flatnonzero(worlds.achieved()[slot])]
                finished[slot] = Attempt(
                    done[slot], _moment(actor, step, seen[slot]), end, earned, bool(met_goal[slot])
                )
        if len(finished) == len(keys):
            break
        _, died, is_late = worlds.step(logits.argmax(axis=1) if is_greedy else sample_actions(logits, generators))
        met_goal |= np.asarray(meets_goal(actor.chain, actor.layout, seen, worlds.observations), bool)
    return [finished[slot] for slot in range(len(keys))]


def task_rates(attempts: Sequence[Attempt], tasks: int) -> list[float]:
    """The share of episodes that got past each task."""
    return [sum(len(one.done) > position for one in attempts) / len(attempts) for position in range(tasks)]


def _moment(actor: SkillActor, step: int, observation: np.ndarray) -> Moment:
    decoded = decode(observation[None], actor.layout)
    return Moment(step, {name: n for name, n in decoded.inventory(0).items() if n}, decoded.status(0))
