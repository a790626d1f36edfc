"""Playing fixed worlds. Every world is played to its end, so short episodes can't crowd out long ones."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ops.envs.environment import Environment
from ops.envs.worlds import Stepped, Worlds
from ops.evaluation.feeds import Feed, Sight
from ops.evaluation.settings import EvaluationSettings
from ops.llm.player.language_agent import LanguagePlayer
from ops.llm.text.prompting import Past
from ops.llm.text.schedule import is_labelled
from ops.policies.policy import Policy
from ops.randomness import generator_for, key_for, sample_actions
from resources.store.trajectories import ending

Row = dict[str, Any]
Watch = Callable[[Worlds, np.ndarray | None, np.ndarray | None], None]
"""Is shown the worlds, the labels and the actions before each step, and at the end with no actions."""


@dataclass(frozen=True)
class Player:
    logits: Callable[[np.ndarray, np.ndarray | None], np.ndarray]
    feed: Feed | None
    is_greedy: bool
    seed: int  # of its action noise, which arms with one training seed share
    forget: Callable[[np.ndarray], None] = lambda slots: None  # is given a mask of those that start an episode
    policy: Policy | None = None  # whose logits these are

    def choose(self, slots: "_Slots", observations: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
        self.forget(slots.worlds.steps == 0)
        logits = self.logits(observations, labels)
        return logits.argmax(axis=1) if self.is_greedy else sample_actions(logits, slots.generators)


def play(
    env: Environment,
    player: Player | LanguagePlayer,
    settings: EvaluationSettings,
    numbers: Sequence[int],
    watch: Watch = lambda worlds, labels, actions: None,
) -> Iterator[Row]:
    """A row for each of the worlds `numbers`, as it ends. The next world takes over its slot."""
    if not numbers:
        return
    seed, feed = (player.seed, player.feed) if isinstance(player, Player) else (0, None)
    slots = _Slots(env, seed, settings, numbers)
    labels = None
    step = 0
    recent: deque[Past] = deque(maxlen=feed.history if feed else 0)  # each across all slots

    while slots.waiting or slots.playing.any():
        # Worlds start only at a labelled step, so that all of them want labels at once.
        wants_labels = feed is not None and is_labelled(step, feed.every)
        if wants_labels or feed is None:
            slots.refill()
        observations = slots.worlds.observations
        observations[~slots.playing] = 0  # a world that is stepped past its end can hold anything
        if feed and wants_labels:
            fresh = feed.labels(slots.sight(observations, recent))
            labels = np.zeros((len(observations), fresh.shape[1]), np.float32)
            labels[slots.playing] = fresh
        if isinstance(player, Player):
            actions = player.choose(slots, observations, labels)
        else:
            actions = player.choose(slots.worlds, slots.playing)
        watch(slots.worlds, labels, actions)
        stepped = slots.worlds.step(actions)
        recent.append(Past(observations, actions, stepped.rewards))
        for row in slots.record(stepped):
            yield row if isinstance(player, Player) else row | _said(player, slots.key(row["world"]))
        step = step + 1 if slots.playing.any() else 0  # with every slot idle, there is no label to wait for
    watch(slots.worlds, labels, None)


def evaluation_world(settings: EvaluationSettings, number: int) -> np.ndarray:
    """Its key."""
    return key_for("evaluation world", settings.seed, number)


def _said(player: LanguagePlayer, key: np.ndarray) -> Row:
    _, replies, actions, are_legal = zip(*player.take_turns(key), strict=True)
    return {"illegal_replies": are_legal.count(False), "actions": list(actions), "replies": list(replies)}


class _Slots:
    """Idle slots play on unrecorded, so that one compiled shape serves throughout."""

    def __init__(self, env: Environment, seed: int, settings: EvaluationSettings, numbers: Sequence[int]) -> None:
        self._env, self._seed, self._settings = env, seed, settings
        count = min(settings.num_envs, settings.episodes)
        self._numbers = np.resize(numbers, count)
        self._returns = np.zeros(count)
        self.worlds = Worlds(env, [self.key(number) for number in self._numbers])
        self.generators = [self._generator(number) for number in self._numbers]
        self.playing = np.arange(count) < len(numbers)
        self.waiting = deque(numbers[count:])

    def refill(self) -> None:
        for slot in np.flatnonzero(~self.playing)[: len(self.waiting)].tolist():
            self._numbers[slot] = number = self.waiting.popleft()
            self.worlds.restart(slot, self.key(number))
            self.generators[slot] = self._generator(number)
            self._returns[slot] = 0
            self.playing[slot] = True

    def record(self, stepped: Stepped) -> Iterator[Row]:
        self._returns += stepped.rewards
        is_capped = self.worlds.steps == self._settings.max_steps
        for slot in np.flatnonzero(self.playing & (stepped.terminated | stepped.truncated | is_capped)):
            self.playing[slot] = False
            yield {
                "world": int(self._numbers[slot]),
                "return": float(self._returns[slot]),
                "length": int(self.worlds.steps[slot]),
                "end": ending(stepped.terminated[slot], stepped.truncated[slot]),
                "achievements": [self._env.spec.achievements[n] for n in np.flatnonzero(self.worlds.achieved()[slot])],
            }

    def sight(self, observations: np.ndarray, recent: Sequence[Past]) -> Sight:
        slots = np.flatnonzero(self.playing)
        steps, pasts = self.worlds.steps[slots].tolist(), []
        for slot, step in zip(slots, steps, strict=True):
            own = list(recent)[max(len(recent) - step, 0) :]  # what came before is another episode's
            seen = np.array([earlier.observations[slot] for earlier in own], np.float32)
            pasts.append(
                Past(
                    seen.reshape(-1, observations.shape[1]),
                    np.array([earlier.actions[slot] for earlier in own]),
                    np.array([earlier.rewards[slot] for earlier in own]),
                )
            )
        numbers = self._numbers[slots].tolist()
        return Sight(numbers, steps, observations[slots], pasts, lambda: self.worlds.frames()[slots])

    def key(self, number: int) -> np.ndarray:
        return evaluation_world(self._settings, number)

    def _generator(self, number: int) -> np.random.Generator:
        return generator_for("evaluation actions", self._settings.seed, self._seed, number)
