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
from ops.labels.schedule import is_labelled
from ops.randomness import generator_for, key_for, sample_actions
from ops.text.prompting import Past
from resources.store.trajectories import ending

Row = dict[str, Any]


@dataclass(frozen=True)
class Player:
    logits: Callable[[np.ndarray, np.ndarray | None], np.ndarray]
    feed: Feed | None
    is_greedy: bool
    seed: int  # of its action noise, which arms with one training seed share


def play(env: Environment, player: Player, settings: EvaluationSettings, numbers: Sequence[int]) -> Iterator[Row]:
    """A row for each of the worlds `numbers`, as it ends. The next world takes over its slot."""
    if not numbers:
        return
    slots, feed = _Slots(env, player.seed, settings, numbers), player.feed
    labels, step = None, 0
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
        logits = player.logits(observations, labels)
        actions = logits.argmax(axis=1) if player.is_greedy else sample_actions(logits, slots.generators)
        stepped = slots.worlds.step(actions)
        recent.append(Past(observations, actions, stepped.rewards))
        yield from slots.record(stepped)
        step = step + 1 if slots.playing.any() else 0  # with every slot idle, there is no label to wait for


class _Slots:
    """Idle slots play on unrecorded, so that one compiled shape serves throughout."""

    def __init__(self, env: Environment, seed: int, settings: EvaluationSettings, numbers: Sequence[int]) -> None:
        self._env, self._seed, self._settings = env, seed, settings
        count = min(settings.num_envs, settings.episodes)
        self._numbers, self._returns = np.resize(numbers, count), np.zeros(count)
        self.worlds = Worlds(env, [self._key(number) for number in self._numbers])
        self.generators = [self._generator(number) for number in self._numbers]
        self.playing, self.waiting = np.arange(count) < len(numbers), deque(numbers[count:])

    def refill(self) -> None:
        for slot in np.flatnonzero(~self.playing)[: len(self.waiting)].tolist():
            self._numbers[slot] = number = self.waiting.popleft()
            self.worlds.restart(slot, self._key(number))
            self.generators[slot], self._returns[slot], self.playing[slot] = self._generator(number), 0, True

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

    def _key(self, number: int) -> np.ndarray:
        return key_for("evaluation world", self._settings.seed, number)

    def _generator(self, number: int) -> np.random.Generator:
        return generator_for("evaluation actions", self._settings.seed, self._seed, number)
