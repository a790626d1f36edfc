"""Playing whole episodes with a skill's experts, to measure success and to say what happened."""

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from operator import and_
from statistics import mode
from typing import Any, NamedTuple

import numpy as np

from ops.envs.craftax.decoder import decode
from ops.envs.environment import Environment
from ops.evaluation.episodes import Agent, JaxSlots, Row, Slots, play
from ops.randomness import sample_actions
from ops.studies.skills.chain import Chain
from ops.studies.skills.policy import SkillActor
from ops.studies.skills.progress import meets_goal
from ops.studies.skills.record import amounts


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
    before_last: Moment  # a step earlier


class SkillAgent(Agent):
    """It is done with an episode once the chain's last task is."""

    def __init__(self, actor: SkillActor, slots: Slots, *, is_greedy: bool) -> None:
        self._actor, self._is_greedy = actor, is_greedy
        self._logits, self._memory = actor.run("logits", slots.observations, None, None)
        self._done: list[list[Moment]] = [[] for _ in slots.worlds]
        self._met_goal = np.zeros(len(slots.worlds), bool)

    def act(self, slots: Slots) -> np.ndarray:
        return self._logits.argmax(axis=1) if self._is_greedy else sample_actions(self._logits, slots.generators)

    def observe(self, slots: Slots, before: np.ndarray, actions: np.ndarray) -> np.ndarray:
        actor, self._before = self._actor, before
        self._met_goal |= np.asarray(meets_goal(actor.chain, actor.layout, before, slots.observations), bool)
        self._logits, self._memory = actor.run("logits", slots.observations, None, self._memory)
        for slot in np.flatnonzero(slots.playing & (self._memory[:, -1] > list(map(len, self._done)))).tolist():
            self._done[slot].append(self._moment(slots.steps[slot], slots.observations[slot]))
        return np.equal(list(map(len, self._done)), len(actor.chain.tasks))

    def notes(self, slots: Slots, slot: int) -> Row:
        return {
            "done": self._done[slot],
            "last": self._moment(slots.steps[slot], slots.observations[slot]),
            "met_goal": bool(self._met_goal[slot]),
            "before_last": self._moment(slots.steps[slot] - 1, self._before[slot]),
        }

    def _moment(self, step: int, observation: np.ndarray) -> Moment:
        decoded = decode(observation[None], self._actor.layout)
        return Moment(int(step), {name: n for name, n in decoded.inventory(0).items() if n}, decoded.status(0))


def attempt(
    env: Environment, actor: SkillActor, keys: Sequence[np.ndarray], max_steps: int, *, is_greedy: bool = False
) -> list[Attempt]:
    """One in the world of each key."""
    slots = JaxSlots(env, range(len(keys)), len(keys), keys.__getitem__, lambda n: np.random.default_rng(keys[n]))
    rows = sorted(play(slots, SkillAgent(actor, slots, is_greedy=is_greedy), max_steps), key=lambda row: row["world"])

    def end(row: Row) -> str:
        has_succeeded = len(row["done"]) == len(actor.chain.tasks)
        return "success" if has_succeeded else "death" if row["end"] == "terminated" else "timeout"

    return [
        Attempt(row["done"], row["last"], end(row), row["achievements"], row["met_goal"], row["before_last"])
        for row in rows
    ]


def task_rates(attempts: Sequence[Attempt], tasks: int) -> list[float]:
    """The share of episodes that got past each task."""
    return [sum(len(one.done) > position for one in attempts) / len(attempts) for position in range(tasks)]


# Episodes in words, for the model that refines a skill and for the report.


SHOWN = 2  # episodes of each kind
_ENDS = {"death": "died", "timeout": "ran out of time"}


def narrate(chain: Chain, attempts: Sequence[Attempt]) -> str:
    successes = [one for one in attempts if one.end == "success"]
    failures = [one for one in attempts if one.end != "success"]
    lines = [f"{len(successes)} of {len(attempts)} episodes succeeded."]
    for (position, end), count in sorted(Counter((len(one.done), one.end) for one in failures).items()):
        lines.append(f"{count} {_ENDS[end]} on task {position + 1}, {chain.labels[position]}.")
    # The failures that got furthest say most about the new task.
    furthest = sorted(failures, key=lambda one: -len(one.done))
    lines += [f"A success: {_story(chain, one)}" for one in successes[:SHOWN]]
    lines += [f"A failure: {_story(chain, one)}" for one in furthest[:SHOWN]]
    return "\n".join(lines)


def _story(chain: Chain, one: Attempt) -> str:
    parts = [f"finished {label} {_when(moment)}" for label, moment in zip(chain.labels, one.done, strict=False)]
    if one.end != "success":
        needs = ", ".join(f"{need} {one.last.status[need]:g}" for need in ("health", "food", "drink", "energy"))
        parts.append(f"{_ENDS[one.end]} on {chain.labels[len(one.done)]} {_when(one.last)} ({needs})")
    return f"it {'; '.join(parts)}."


def _when(moment: Moment) -> str:
    return f"at step {moment.step}, holding {amounts(moment.inventory)}"


def used_up(attempts: Sequence[Attempt]) -> dict[str, int] | None:
    """In the step that met the goal, most often. None if none did."""
    successes = [one for one in attempts if one.end == "success"]
    used = [tuple((Counter(one.before_last.inventory) - Counter(one.last.inventory)).items()) for one in successes]
    return dict(mode(used)) if used else None


def state_facts(chain: Chain, attempts: Sequence[Attempt]) -> str:
    """What the goal took, and where the chain stalled. It is short, for a small model."""
    name = chain.module.name
    if (used := used_up(attempts)) is not None:
        held = reduce(and_, (Counter(one.before_last.inventory) for one in attempts if one.end == "success"))
        facts = [f"Whenever {name} worked, the player held at least {amounts(held)}. It used up {amounts(used)}."]
    else:
        facts = [f"{name} never worked."]
    if failures := [one for one in attempts if one.end != "success"]:
        position = mode(len(one.done) for one in failures)
        began = mode(
            amounts(one.done[-1].inventory if position else {}) for one in failures if len(one.done) == position
        )
        facts.append(f"Most failures stalled at {chain.tasks[position].name}, which they began with {began}.")
    return " ".join(facts)
