"""A user's environment and labeller, written against the first release."""

import jax
import numpy as np

from ops.envs.environment import EnvSpec, Outcome
from resources.models.labeller import Labels


class Coin:
    spec = EnvSpec(observation_size=2, action_count=2, binary_size=2)

    def reset(self, key):
        side = jax.random.randint(key, (), 0, 2)
        return jax.nn.one_hot(side, 2), side

    def step(self, key, state, action):
        return Outcome(*self.reset(key), action == state, False, False)

    def describe(self, observations):
        return [("heads", "tails")[row.argmax()] for row in observations]


class Sides:
    def __init__(self, config):
        pass

    def label(self, prompts):
        return Labels(np.array([[1.0, prompt.text.count("h")] for prompt in prompts]))
