"""The `returns` asset: discounted returns over whole episodes.

A step's target is `return_to_go + bootstrap_discount * V(last observation)`. The second term is zero where the
episode terminated, and stands in for the unseen future where it was truncated or cut.
"""

import numpy as np
import polars as pl
from scipy.signal import lfilter

from ops.data.settings import RETURNS, ReturnsRecipe
from ops.job import Job
from ops.policies.loading import loader_of
from resources.store.manifest import Summary
from resources.store.tables import write_table
from resources.store.trajectories import Trajectories


def build(job: Job[ReturnsRecipe]) -> Summary:
    shard = Trajectories(job.one("trajectories"))
    gamma = job.recipe.returns.gamma
    episodes = _rewards_by_episode(job, shard)
    terminated = (shard.index["end"] == "terminated").to_list()
    returns = np.concatenate([return_to_go(rewards, gamma) for rewards in episodes])
    discounts = np.concatenate(
        [bootstrap_discount(len(rewards), ended, gamma) for rewards, ended in zip(episodes, terminated, strict=True)]
    )
    table = {
        "episode": np.repeat(np.arange(len(shard)), shard.lengths),
        "step": np.concatenate([np.arange(length) for length in shard.lengths]),
        "return_to_go": returns,
        "bootstrap_discount": discounts,
    }
    write_table(job.output / RETURNS, pl.DataFrame(table))
    return {
        "steps": len(returns),
        "mean_return_to_go": float(returns.mean()),
        "bootstrapped_episodes": terminated.count(False),
    }


def _rewards_by_episode(job: Job[ReturnsRecipe], shard: Trajectories) -> list[np.ndarray]:
    if not job.all("preference_policy"):
        return np.split(shard.rewards[:], np.cumsum(shard.lengths)[:-1])
    reward = loader_of(job.one("preference_policy"), job.policy_loaders).learned_reward(job.execution.device)
    return [reward(own.observations[:-1].reshape(len(own.actions), -1), own.actions) for own in shard.episodes()]


def return_to_go(rewards: np.ndarray, gamma: float) -> np.ndarray:
    """(T,) float64: each step's reward plus `gamma` times the next step's return."""
    return lfilter([1.0], [1.0, -gamma], rewards[::-1].astype(np.float64))[::-1]


def bootstrap_discount(length: int, terminated: bool, gamma: float) -> np.ndarray:
    """(T,) float64: the discount that remains at the last observation."""
    return np.zeros(length) if terminated else gamma ** np.arange(length, 0, -1, dtype=np.float64)
