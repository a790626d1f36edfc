"""Playing one episode in each world of a pool, each to its end."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ops.envs.make import seeds_for
from ops.envs.vector import Pool
from ops.evaluation.settings import EvaluationSettings
from ops.randomness import generator_for
from resources.store.trajectories import ending

Choose = Callable[[np.ndarray, list[np.random.Generator]], np.ndarray]
"""(observations, a stream of noise for each) -> actions"""


def play_pool(
    open_worlds: Callable[[list[int]], Pool],
    choose: Choose,
    settings: EvaluationSettings,
    seed: int,
    watch_first: Callable[[Pool], None] = lambda pool: None,
) -> list[dict[str, Any]]:
    """A row for each evaluation world. `watch_first` sees each moment of world 0, which is in slot 0."""
    rows = []
    for first in range(0, settings.episodes, settings.num_envs):
        numbers = range(first, min(first + settings.num_envs, settings.episodes))
        pool = open_worlds(seeds_for("evaluation world", settings.seed, numbers))
        live = np.arange(len(numbers))
        generators = [generator_for("evaluation actions", settings.seed, seed, number) for number in numbers]
        observations = np.array(pool.reset(live))
        returns = np.zeros(len(numbers))
        for step in range(1, settings.max_steps + 1):
            if numbers[live[0]] == 0:
                watch_first(pool)
            # The policy is given every row, so that one compiled shape serves.
            stepped = pool.step(live, choose(observations, generators)[live])
            observations[live] = stepped.observations
            returns[live] = returns[live] + stepped.rewards
            is_over = stepped.ended | (step == settings.max_steps)
            for slot, died, is_late in zip(*(part[is_over] for part in (live, *stepped[2:])), strict=True):
                end = ending(died, is_late)
                rows.append({"world": numbers[slot], "return": float(returns[slot]), "length": step, "end": end})
                if numbers[slot] == 0:
                    watch_first(pool)
            if not len(live := live[~is_over]):
                break
    return sorted(rows, key=lambda row: row["world"])
