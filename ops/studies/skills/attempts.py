"""An attempt is one whole episode played with a skill's experts.

A *skill* is a *chain* of tasks, such as collecting wood and then placing a table, and the last task is its *goal*. Each
task has a test of success in the skill's source code, its *module*, and a network, its *expert*. A *slot* holds one of
the copies of the game, or *worlds*, that play side by side.

Attempts measure a skill's success. They are also put into words, for the report and for the model that revises it.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from statistics import mode
from typing import Any, NamedTuple

import numpy as np

from ops.envs.craftax.decoder import decode
from ops.envs.environment import Environment
from ops.evaluation.episodes import Agent, EpisodeRow, JaxSlots, Slots, play
from ops.randomness import sample_actions
from ops.studies.skills.chain import Chain
from ops.studies.skills.policy import SkillActor
from ops.studies.skills.progress import meets_goal
from ops.studies.skills.record import amounts_in_words

_NARRATED_EPISODES = 2  # of the successes, and of the failures
_FAILURE_WORDS = {"death": "died", "timeout": "ran out of time"}
_VITALS = ("health", "food", "drink", "energy")


class Moment(NamedTuple):
    """A `Moment` is the player's condition at one step of an episode."""

    step: int
    inventory: dict[str, int]  # without what it has none of
    status: dict[str, Any]  # such as its health, by name


class Attempt(NamedTuple):
    """An `Attempt` says how one episode went."""

    task_ends: list[Moment]  # when each task was done, as far as it got
    before_last: Moment  # one step before `last`
    last: Moment
    end: str  # `success`, `death` or `timeout`
    achievements: list[str]  # the game's own, which don't depend on the module's tests
    met_goal: bool  # at any step, even with earlier tasks undone

    @property
    def tasks_done(self) -> int:
        """The episode got past this many tasks. For a failure, that is also the position of the task that failed."""
        return len(self.task_ends)


class _SkillAgent(Agent):
    """A `_SkillAgent` plays one episode in each slot, notes when each task is done, and stops after the last."""

    def __init__(self, actor: SkillActor, slots: Slots, *, is_greedy: bool) -> None:
        self._actor = actor
        self._is_greedy = is_greedy
        self._logits, self._memory = actor.run("logits", slots.observations, None, None)
        self._task_ends: list[list[Moment]] = [[] for _ in slots.worlds]
        self._met_goal = np.zeros(len(slots.worlds), bool)

    def act(self, slots: Slots) -> np.ndarray:
        """Return an action for each slot, from the logits of the latest observations."""
        if self._is_greedy:
            return self._logits.argmax(axis=1)
        return sample_actions(self._logits, slots.generators)

    def observe(self, slots: Slots, before: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Follow each slot along the chain after a step, and return a (slots,) mask of those that have finished it."""
        actor = self._actor
        self._previous_observations = before
        self._met_goal |= np.asarray(meets_goal(actor.chain, actor.layout, before, slots.observations), bool)
        self._logits, self._memory = actor.run("logits", slots.observations, None, self._memory)

        positions = self._memory[:, -1]
        has_moved_on = slots.playing & (positions > self._tasks_done())
        for slot in np.flatnonzero(has_moved_on).tolist():
            self._task_ends[slot].append(self._moment(slots.steps[slot], slots.observations[slot]))
        return self._tasks_done() == len(actor.chain.tasks)

    def extra_columns(self, slots: Slots, slot: int) -> EpisodeRow:
        """Return the columns that an `Attempt` needs, for an episode that is over."""
        return {
            "task_ends": self._task_ends[slot],
            "last": self._moment(slots.steps[slot], slots.observations[slot]),
            "met_goal": bool(self._met_goal[slot]),
            "before_last": self._moment(slots.steps[slot] - 1, self._previous_observations[slot]),
        }

    def _tasks_done(self) -> np.ndarray:
        return np.array([len(moments) for moments in self._task_ends])

    def _moment(self, step: int, observation: np.ndarray) -> Moment:
        decoded = decode(observation[None], self._actor.layout)
        inventory = {name: count for name, count in decoded.inventory(0).items() if count}
        return Moment(int(step), inventory, decoded.status(0))


def play_attempts(
    env: Environment, actor: SkillActor, keys: Sequence[np.ndarray], max_steps: int, *, is_greedy: bool = False
) -> list[Attempt]:
    """Play one episode in the world of each key, all side by side, and return them in the order of the keys."""

    def world_key(world: int) -> np.ndarray:
        return keys[world]

    def action_noise(world: int) -> np.random.Generator:
        return np.random.default_rng(keys[world])

    slots = JaxSlots(env, range(len(keys)), len(keys), world_key, action_noise)
    rows = play(slots, _SkillAgent(actor, slots, is_greedy=is_greedy), max_steps)
    return [_as_attempt(row, actor.chain) for row in sorted(rows, key=lambda row: row["world"])]


def _as_attempt(row: EpisodeRow, chain: Chain) -> Attempt:
    if len(row["task_ends"]) == len(chain.tasks):
        end = "success"
    elif row["end"] == "terminated":
        end = "death"
    else:
        end = "timeout"
    return Attempt(row["task_ends"], row["before_last"], row["last"], end, row["achievements"], row["met_goal"])


def task_rates(attempts: Sequence[Attempt], tasks: int) -> list[float]:
    """Return, for each of a chain's tasks, the share of episodes that got past it."""
    rates = []
    for position in range(tasks):
        got_past = [episode for episode in attempts if episode.tasks_done > position]
        rates.append(len(got_past) / len(attempts))
    return rates


def narrate(chain: Chain, attempts: Sequence[Attempt]) -> str:
    """Say how many episodes succeeded and where the others failed, and tell the story of a few of each."""
    successes = _successes(attempts)
    failures = _failures(attempts)
    lines = [f"{len(successes)} of {len(attempts)} episodes succeeded."]

    failure_counts = Counter((episode.tasks_done, episode.end) for episode in failures)
    for (position, end), count in sorted(failure_counts.items()):
        lines.append(f"{count} {_FAILURE_WORDS[end]} on task {position + 1}, {chain.labels[position]}.")

    # The failures that got furthest say most about the new task.
    furthest_failures = sorted(failures, key=lambda episode: -episode.tasks_done)
    lines += [f"A success: {_story(chain, episode)}" for episode in successes[:_NARRATED_EPISODES]]
    lines += [f"A failure: {_story(chain, episode)}" for episode in furthest_failures[:_NARRATED_EPISODES]]
    return "\n".join(lines)


def _story(chain: Chain, episode: Attempt) -> str:
    events = []
    for label, moment in zip(chain.labels, episode.task_ends, strict=False):
        events.append(f"finished {label} {_moment_in_words(moment)}")
    if episode.end != "success":
        failed_task = chain.labels[episode.tasks_done]
        vitals = ", ".join(f"{name} {episode.last.status[name]:g}" for name in _VITALS)
        events.append(f"{_FAILURE_WORDS[episode.end]} on {failed_task} {_moment_in_words(episode.last)} ({vitals})")
    return f"it {'; '.join(events)}."


def _moment_in_words(moment: Moment) -> str:
    return f"at step {moment.step}, holding {amounts_in_words(moment.inventory)}"


def items_used_up(attempts: Sequence[Attempt]) -> dict[str, int] | None:
    """Return the items that the last step of a success most often used up, or None if no episode succeeded."""
    losses = []
    for episode in _successes(attempts):
        lost = Counter(episode.before_last.inventory) - Counter(episode.last.inventory)
        losses.append(tuple(lost.items()))
    return dict(mode(losses)) if losses else None


def facts_in_words(chain: Chain, attempts: Sequence[Attempt]) -> str:
    """Say what the goal took, and where the chain stalled. The text is short, for a small model."""
    name = chain.module.name
    used_items = items_used_up(attempts)
    if used_items is None:
        facts = f"{name} never worked."
    else:
        inventories = [Counter(episode.before_last.inventory) for episode in _successes(attempts)]
        always_held = reduce(operator.and_, inventories)  # the least of each item
        facts = (
            f"Whenever {name} worked, the player held at least {amounts_in_words(always_held)}. "
            f"It used up {amounts_in_words(used_items)}."
        )

    failures = _failures(attempts)
    if failures:
        facts += f" {_where_most_stalled(chain, failures)}"
    return facts


def _where_most_stalled(chain: Chain, failures: Sequence[Attempt]) -> str:
    position = mode(episode.tasks_done for episode in failures)
    starting_inventories = []
    for episode in failures:
        if episode.tasks_done == position:
            inventory = episode.task_ends[-1].inventory if episode.task_ends else {}
            starting_inventories.append(amounts_in_words(inventory))
    return f"Most failures stalled at {chain.tasks[position].name}, which they began with {mode(starting_inventories)}."


def _successes(attempts: Sequence[Attempt]) -> list[Attempt]:
    return [episode for episode in attempts if episode.end == "success"]


def _failures(attempts: Sequence[Attempt]) -> list[Attempt]:
    return [episode for episode in attempts if episode.end != "success"]
