"""Playing fixed worlds. Every world is played to its end, so short episodes can't crowd out long ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ops.envs.environment import Environment
from ops.envs.worlds import Worlds
from ops.evaluation.feeds import Feed
from ops.evaluation.settings import EvaluationSettings
from ops.labels.schedule import is_labelled
from ops.randomness import generator_for, key_for, sample_actions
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

    for step in range(settings.max_steps):
        observations = worlds.observations
        observations[~playing] = 0  # a world that is stepped past its end can hold anything
        if player.feed and is_labelled(step, player.feed.every):
            fresh = player.feed.labels(observations[playing], slots[playing].tolist(), step)
            labels = np.zeros((len(slots), fresh.shape[1]), np.float32)
            labels[playing] = fresh
        logits = player.logits(observations, labels)
        actions = logits.argmax(axis=1) if player.is_greedy else sample_actions(logits, generators)
        rewards, terminated, truncated = worlds.step(actions)
        returns += rewards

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
