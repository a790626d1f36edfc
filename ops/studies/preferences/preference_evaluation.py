"""The `preference_evaluation` asset holds one policy's true returns on the fixed worlds.

The partition `random/0` has no policy as its input. It plays at random, which gives the others a scale.

The study's policies may have trained on a reward that was learned from comparisons, and the *true* return is the game's
own. A *world* is one seeded episode, and every policy plays the same ones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ops.envs.gymnasium_env import vector_flattening
from ops.envs.settings import is_gymnasium_game, is_jax
from ops.envs.vector import ActionSpace, MakeEnvs
from ops.evaluation.agents import PolicyAgent, ReactiveAgent
from ops.evaluation.episodes import Agent, episodes_table, play_worlds
from ops.evaluation.settings import EPISODES
from ops.job import Job
from ops.policies.loading import PolicyLoader, Reward
from ops.policies.observations import FlattenBatch
from ops.studies.preferences.reward_model import learned_reward
from ops.studies.preferences.settings import TrueReturnRecipe
from ops.studies.preferences.trainer import env_maker
from resources.jax_runtime import prepare_jax
from resources.store.manifest import Summary
from resources.store.tables import write_table


def build(job: Job[TrueReturnRecipe]) -> Summary:
    """Play each evaluation world with the job's policy, or at random if it has none, and store the episodes."""
    settings = job.recipe.evaluation
    seed = job.recipe.training_seed
    make_envs = env_maker(job)

    agent: Agent
    if job.inputs:
        policy = PreferenceLoader(job.one("preference_policy")).policy(job.execution.device)
        agent = PolicyAgent(policy, seed, is_greedy=settings.actions == "greedy")
    else:
        agent = _random_agent(make_envs([0]).actions, seed)

    episodes = episodes_table(play_worlds(make_envs, agent, settings))
    write_table(job.output / EPISODES, episodes)
    return {"episodes": len(episodes), "mean": float(episodes["return"].to_numpy().mean())}


def _random_agent(action_space: ActionSpace, seed: int) -> Agent:
    """Return an agent that draws uniform actions, whether they are discrete or continuous."""

    def draw_actions(_: np.ndarray, generators: Sequence[np.random.Generator]) -> np.ndarray:
        return np.concatenate([action_space.sample(generator, 1) for generator in generators])

    return ReactiveAgent(draw_actions, seed)


class PreferenceLoader(PolicyLoader):
    """A `PreferenceLoader` loads a `preference_policy`, its game, and the reward that it learned."""

    def env(self, job: Job[Any]) -> MakeEnvs:
        """Return a maker of the job's game, with the flat observations that the policy was trained on."""
        return env_maker(job)

    def game_flattening(self) -> FlattenBatch | None:
        """Return what made the game's observations into rows in training. One of envpool's tasks takes only rows."""
        env = self.card.env
        assert env
        if is_jax(env.name):
            return super().game_flattening()
        return vector_flattening(env, self.locations) if is_gymnasium_game(env.name) else None

    def learned_reward(self, device: str) -> Reward:
        """Return the policy's last reward model, as a function of observations and actions."""
        prepare_jax(device)
        return learned_reward(self.checkpoint)
