"""The `returns` asset holds the discounted return from each step of a shard to the end of its episode.

A step's target is `return_to_go + bootstrap_discount * V(last observation)`. The second term is zero where the
episode terminated, and stands in for the unseen future where it was truncated or cut.

A *shard* is one piece of the dataset. An episode is *cut* if the shard ran out of steps before it ended.
"""

import numpy as np
import polars as pl

from ops.data.settings import RETURNS, ReturnsRecipe
from ops.job import Job
from ops.policies.loading import loader_of
from resources.store.manifest import Summary
from resources.store.tables import write_table
from resources.store.trajectories import Trajectories


def build(job: Job[ReturnsRecipe]) -> Summary:
    """Write a table with each step's return to go and bootstrap discount."""
    shard = Trajectories(job.one("trajectories"))
    gamma = job.recipe.returns.gamma
    rewards_by_episode = _rewards_by_episode(job, shard)
    terminations = (shard.index["end"] == "terminated").to_list()

    returns_by_episode = []
    discounts_by_episode = []
    for rewards, terminated in zip(rewards_by_episode, terminations, strict=True):
        returns_by_episode.append(return_to_go(rewards, gamma))
        discounts_by_episode.append(bootstrap_discount(len(rewards), terminated, gamma))
    returns = np.concatenate(returns_by_episode)

    columns = {
        "episode": np.repeat(np.arange(len(shard)), shard.lengths),
        "step": np.concatenate([np.arange(length) for length in shard.lengths]),
        "return_to_go": returns,
        "bootstrap_discount": np.concatenate(discounts_by_episode),
    }
    write_table(job.output / RETURNS, pl.DataFrame(columns))
    return {
        "steps": len(returns),
        "mean_return_to_go": float(returns.mean()),
        "bootstrapped_episodes": terminations.count(False),
    }


def return_to_go(rewards: np.ndarray, gamma: float) -> np.ndarray:
    """Return, as (T,) float64, each step's reward plus `gamma` times the next step's return."""
    # SciPy's `lfilter` does the same, but importing it takes longer than this loop does for a million steps.
    returns_from_last = []
    following_return = 0.0
    for reward in reversed(rewards.tolist()):
        following_return = reward + gamma * following_return
        returns_from_last.append(following_return)
    return np.array(returns_from_last[::-1], np.float64)


def bootstrap_discount(length: int, terminated: bool, gamma: float) -> np.ndarray:
    """Return, as (T,) float64, the weight of the last observation's value in each step's target."""
    if terminated:
        return np.zeros(length)
    steps_left = np.arange(length, 0, -1, dtype=np.float64)
    return gamma**steps_left


def _rewards_by_episode(job: Job[ReturnsRecipe], shard: Trajectories) -> list[np.ndarray]:
    """Return each episode's (T,) rewards: the game's, or those of a reward model if the job has one as an input."""
    if not job.all("preference_policy"):
        return np.split(shard.rewards[:], np.cumsum(shard.lengths)[:-1])

    reward_model = loader_of(job.one("preference_policy"), job.policy_loaders).learned_reward(job.execution.device)
    rewards_by_episode = []
    for episode in shard.episodes():
        observations = episode.observations[:-1].reshape(len(episode), -1)
        rewards_by_episode.append(reward_model(observations, episode.actions))
    return rewards_by_episode
