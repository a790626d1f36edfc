"""`best_episodes` chooses the part of a dataset that `awr.best_share` asks for. Every arm and seed gets the same.

A *shard* is one piece of the dataset. An episode is *cut* if the shard ran out of steps before it ended.
"""

import math
from collections.abc import Sequence

import numpy as np

from ops.data.settings import GAME_REWARD, RETURNS
from ops.randomness import generator_for
from resources.errors import BadInput
from resources.store.artifact import Artifact
from resources.store.tables import read_table
from resources.store.trajectories import Trajectories

_LEAST_EPISODES = 3  # two to train on, and one to hold out
_FIELD = "awr.best_share"


def best_episodes(shards: Sequence[Trajectories], returns: Sequence[Artifact], share: float) -> list[np.ndarray]:
    """Return for each shard a mask of its episodes that are among the best `share` of the whole dataset.

    Below a share of 1, cut episodes are left out, since their returns are only a part. Ties are broken at random.
    """
    counts = [len(shard) for shard in shards]
    if share == 1:
        return [np.ones(count, bool) for count in counts]

    episode_returns = np.concatenate([_episode_returns(*pair) for pair in zip(shards, returns, strict=True)])
    is_whole = np.concatenate([(shard.index["end"] != "cut").to_numpy() for shard in shards])
    kept_count = math.ceil(round(share * is_whole.sum(), 6))  # rounded first, since 0.7 * 10 is a little over 7
    if kept_count < _LEAST_EPISODES:
        raise BadInput(
            f"{_FIELD} keeps {kept_count} of the dataset's {is_whole.sum()} whole episodes, and training needs "
            f"{_LEAST_EPISODES}. Raise it, or raise dataset.steps_per_shard so that more episodes end.",
            field=_FIELD,
        )

    candidates = generator_for("ties between episodes").permutation(np.flatnonzero(is_whole))
    best_first = candidates[np.argsort(-episode_returns[candidates], kind="stable")]
    is_kept = np.zeros(len(is_whole), bool)
    is_kept[best_first[:kept_count]] = True
    return np.split(is_kept, np.cumsum(counts)[:-1])


def _episode_returns(shard: Trajectories, returns: Artifact) -> np.ndarray:
    """Return each episode's undiscounted sum of the reward that the arms learn from, which may be a learned one."""
    settings = returns.manifest.settings["returns"]
    if settings.get("reward", GAME_REWARD) == GAME_REWARD:
        return shard.index["return"].to_numpy()

    # Each reward is G[t] - gamma * G[t + 1], so an episode's rewards add up to this.
    to_go = read_table(returns, RETURNS)["return_to_go"].to_numpy()
    first_steps = shard.index["first_step"].to_numpy()
    gamma = settings["gamma"]
    return (1 - gamma) * np.add.reduceat(to_go, first_steps) + gamma * to_go[first_steps]
