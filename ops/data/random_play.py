"""A little random play stands in for a dataset that doesn't exist yet, to try out a template or to size its prompts."""

import numpy as np

from ops.data.rollouts import collect_episodes
from ops.envs.environment import Environment
from ops.envs.worlds import JaxVectorEnv
from ops.llm.text.stored_steps import EpisodeBlock
from ops.randomness import generator_for

_STREAM = (-1,)  # no dataset has a negative seed, so these worlds are in none


def random_episodes(env: Environment, steps: int, worlds: int) -> EpisodeBlock:
    """Play so many steps in all, in `worlds` side by side. They are the same each time."""
    generator = generator_for("random play")

    def choose(_: JaxVectorEnv, observations: np.ndarray, __: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        actions = generator.integers(env.spec.action_count, size=len(observations))
        return actions, np.full(len(actions), -np.log(env.spec.action_count))

    episodes = list(collect_episodes(env, choose, steps, worlds, _STREAM, advance=lambda _: None))
    return EpisodeBlock.of(episodes, env.spec.codec)
