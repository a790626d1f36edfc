"""The `behaviours` asset counts how often each behaviour of the steering test happens in the arms' training data.

A policy can't learn to do on request what its data hardly shows, so the report uses these counts to say that a
behaviour is too rare to be tested. A *behaviour* is something that a policy can be asked to do, and its *measure* tells
whether it happens in one step.
"""

from typing import TypedDict

import numpy as np

from ops.data.selection import best_episodes
from ops.envs.loading import load_environment
from ops.evaluation.settings import BEHAVIOUR_COUNTS, BEHAVIOURS_FIELD, BehavioursRecipe
from ops.job import Job
from ops.llm.text.steps import Measures
from ops.llm.text.stored_steps import EpisodeBlock
from resources.files import write_json
from resources.store.manifest import Summary
from resources.store.trajectories import Trajectories


class BehaviourCounts(TypedDict):
    """`BehaviourCounts` is the content of `behaviours.json`."""

    episodes: int  # that the arms learn from
    episodes_with: dict[str, int]  # by behaviour, those in which it happens


def build(job: Job[BehavioursRecipe]) -> Summary:
    """Count the episodes in which each behaviour happens, among those that `awr.best_share` keeps."""
    recipe = job.recipe
    env = load_environment(recipe.env, job.locations, job.execution.device)
    measures = Measures(recipe.behaviours, env, job.locations, BEHAVIOURS_FIELD)
    shards = [Trajectories(artifact) for artifact in job.all("trajectories")]
    is_used = best_episodes(shards, job.all("returns"), recipe.best_share)

    counts = np.zeros(len(recipe.behaviours), int)
    with job.progress(sum(len(shard) for shard in shards), "episodes") as advance:
        for shard, is_used_in_shard in zip(shards, is_used, strict=True):
            for episodes in shard.blocks():
                block = EpisodeBlock.read(shard, episodes)
                happenings = measures.happenings(block.played_steps(env))
                by_episode = np.logical_or.reduceat(happenings, np.cumsum(block.lengths) - block.lengths)
                counts += by_episode[is_used_in_shard[episodes]].sum(axis=0)
                advance(len(episodes))

    episode_count = int(sum(mask.sum() for mask in is_used))
    names = [behaviour.name for behaviour in recipe.behaviours]
    by_name = dict(zip(names, counts.tolist(), strict=True))
    write_json(job.output / BEHAVIOUR_COUNTS, BehaviourCounts(episodes=episode_count, episodes_with=by_name))
    return {"episodes": episode_count, "episodes_with_the_rarest": int(counts.min())}
