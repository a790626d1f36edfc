"""A user's Gymnasium game, written against the second release."""

import gymnasium


class Doors(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(3)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.door = int(self.np_random.integers(3))
        return self.door, {}

    def step(self, action):
        reward = float(action == self.door)
        self.steps += 1
        self.door = int(self.np_random.integers(3))
        return self.door, reward, self.steps == 5, False, {}

    def describe(self, observation):
        return f"The {('red', 'green', 'blue')[observation]} door is open."
