"""The `preference_evaluation` asset: one policy's true returns on the fixed worlds. `random/0` gives the scale."""

from typing import Any

import numpy as np

from ops.envs.vector import MakeEnvs
from ops.evaluation.agents import PolicyAgent, ReactiveAgent
from ops.evaluation.episodes import Agent, episodes_table, play_worlds
from ops.evaluation.settings import EPISODES
from ops.job import Job
from ops.policies.loading import PolicyLoader, Reward
from ops.studies.preferences.reward_model import learned_reward
from ops.studies.preferences.settings import TrueReturnRecipe
from ops.studies.preferences.trainer import envs_of
from resources.jax_runtime import prepare_jax
from resources.store.manifest import Summary
from resources.store.tables import write_table


def build(job: Job[TrueReturnRecipe]) -> Summary:
    settings, seed, make = job.recipe.evaluation, job.recipe.training_seed, envs_of(job)
    agent: Agent
    if job.inputs:
        policy = PreferenceLoader(job.one("preference_policy")).policy(job.execution.device)
        agent = PolicyAgent(policy, seed, is_greedy=settings.actions == "greedy")
    else:
        actions = make([0]).actions
        agent = ReactiveAgent(lambda _, streams: np.concatenate([actions.random(own, 1) for own in streams]), seed)
    write_table(job.output / EPISODES, table := episodes_table(play_worlds(make, agent, settings)))
    return {"episodes": len(table), "mean": float(table["return"].to_numpy().mean())}


class PreferenceLoader(PolicyLoader):
    def env(self, job: Job[Any]) -> MakeEnvs:
        return envs_of(job)

    def learned_reward(self, device: str) -> Reward:
        prepare_jax(device)
        return learned_reward(self.checkpoint)
