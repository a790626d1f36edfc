"""A user's game in JAX, written against the second release."""

import jax

from ops.envs.environment import EnvSpec, Outcome


class Coins:
    spec = EnvSpec(observation_size=2, action_count=2, binary_size=2)

    def reset(self, key):
        side = jax.random.randint(key, (), 0, 2)
        return jax.nn.one_hot(side, 2), side

    def step(self, key, state, action):
        return Outcome(*self.reset(key), action == state, False, False)

    def describe(self, observations):
        return [("heads", "tails")[row.argmax()] for row in observations]
