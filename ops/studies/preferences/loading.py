"""A `preference_policy` plays any environment that `env.name` can name, by seed."""

from functools import partial
from typing import Any

from ops.envs.make import make_vector_env
from ops.envs.vector import MakeEnvs
from ops.job import Job
from ops.policies.loading import PolicyLoader, Reward
from ops.studies.preferences.reward_model import LearnedReward
from resources.jax_runtime import prepare_jax


class PreferenceLoader(PolicyLoader):
    def env(self, job: Job[Any]) -> MakeEnvs:
        return envs_of(job)

    def learned_reward(self, device: str) -> Reward:
        prepare_jax(device)
        return LearnedReward(self.checkpoint).rewards


def envs_of(job: Job[Any]) -> MakeEnvs:
    return partial(make_vector_env, job.recipe.env, job.locations, device=job.execution.device)
