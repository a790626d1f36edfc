"""Playing fixed worlds. Every world is played to its end, so short episodes can't crowd out long ones."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ops.envs.environment import Environment
from ops.envs.worlds import Worlds
from ops.evaluation.feeds import Feed, Sight
from ops.evaluation.settings import EvaluationSettings
from ops.labels.schedule import is_labelled
from ops.randomness import generator_for, key_for, sample_actions
from ops.text.prompting import Past
from resources.progress import Advance
from resources.store.trajectories import ending


@dataclass(frozen=True)
class Player:
    logits: Callable[[np.ndarray, np.ndarray | None], np.ndarray]
    feed: Feed | None
    is_greedy: bool
    seed: int  # of its action noise, which arms with one training seed share


def play(
    env: Environment, player: Player, settings: EvaluationSettings, numbers: range, advance: Advance
) -> list[dict[str, Any]]:
    """One row for each of the worlds `numbers`, of which there are at most `settings.num_envs`."""
    # Spare slots play on unrecorded, so that one compiled shape serves every group.
    slots = np.arange(numbers.start, numbers.start + min(settings.num_envs, settings.episodes))
    worlds = Worlds(env, [key_for("evaluation world", settings.seed, number) for number in slots.tolist()])
    generators = [generator_for("evaluation actions", settings.seed, player.seed, number) for number in slots.tolist()]
    playing, returns = slots < numbers.stop, np.zeros(len(slots))
    labels, rows = None, []
    recent: deque[Past] = deque(maxlen=player.feed.history if player.feed else 0)  # each across all slots

    for step in range(settings.max_steps):
        observations = worlds.observations
        observations[~playing] = 0  # a world that is stepped past its end can hold anything
        if player.feed and is_labelled(step, player.feed.every):
            fresh = player.feed.labels(_sight(worlds, slots, np.flatnonzero(playing), step, recent))
            labels = np.zeros((len(slots), fresh.shape[1]), np.float32)
            labels[playing] = fresh
        logits = player.logits(observations, labels)
        actions = logits.argmax(axis=1) if player.is_greedy else sample_actions(logits, generators)
        rewards, terminated, truncated = worlds.step(actions)
        returns += rewards
        recent.append(Past(observations, actions, rewards))

        ended = playing & (terminated | truncated | (step + 1 == settings.max_steps))
        for slot in np.flatnonzero(ended):
            achieved = np.flatnonzero(worlds.achieved()[slot])
            rows.append(
                {
                    "world": int(slots[slot]),
                    "return": float(returns[slot]),
                    "length": step + 1,
                    "end": ending(terminated[slot], truncated[slot]),
                    "achievements": [env.spec.achievements[position] for position in achieved],
                }
            )
            advance(1)
        playing &= ~ended
        if not playing.any():
            break
    return sorted(rows, key=lambda row: row["world"])


def _sight(worlds: Worlds, numbers: np.ndarray, slots: np.ndarray, step: int, recent: Sequence[Past]) -> Sight:
    observations = worlds.observations
    pasts = [
        Past(
            np.array([earlier.observations[slot] for earlier in recent], np.float32).reshape(-1, observations.shape[1]),
            np.array([earlier.actions[slot] for earlier in recent]),
            np.array([earlier.rewards[slot] for earlier in recent]),
        )
        for slot in slots
    ]
    return Sight(numbers[slots].tolist(), step, observations[slots], pasts, lambda: worlds.frames()[slots])
