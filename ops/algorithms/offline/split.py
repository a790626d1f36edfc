"""Holding out whole episodes. Neighbouring steps are nearly equal, so holding out steps would leak."""

from collections.abc import Sequence

import numpy as np

from ops.randomness import generator_for
from resources.errors import CraftlineError

MIN_TRAINING_EPISODES = 2  # the `shuffled` arm needs another episode to draw from


def hold_out(episode_counts: Sequence[int], share: float) -> list[np.ndarray]:
    """For each shard, which episodes are for validation. Every arm and seed gets the same answer."""
    total = sum(episode_counts)
    if total <= MIN_TRAINING_EPISODES:
        raise CraftlineError(
            f"The dataset has {total} episodes, and training needs at least {MIN_TRAINING_EPISODES + 1}. "
            "Raise dataset.shards, dataset.steps_per_shard or dataset.num_envs, or import or record more.",
            field="dataset.steps_per_shard",
        )
    count = min(max(round(share * total), 1), total - MIN_TRAINING_EPISODES)
    held_out = generator_for("validation").permutation(total) < count
    return np.split(held_out, np.cumsum(episode_counts)[:-1])
