"""Small Gymnasium games, as a user would write them."""

import random

import gymnasium
import numpy as np
from gymnasium import spaces


class Signs(gymnasium.Env):
    """The action that the sign names pays 1. It is truncated after five steps."""

    observation_space = spaces.Dict({"sign": spaces.Discrete(3), "step": spaces.Box(0, 5, (1,))})
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show(), {}

    def step(self, action):
        reward, self.steps = float(action == self.sign), self.steps + 1
        return self._show(), reward, False, self.steps == 5, {}

    def describe(self, observation):
        return f"The sign says {observation['sign']}."

    def _show(self):
        self.sign = self.np_random.integers(3)
        return {"sign": self.sign, "step": np.float32([self.steps])}


class UnseededSigns(Signs):
    def _show(self):
        return super()._show() | {"step": np.float32([random.random()])}


def shouted(observation):
    return f"SIGN {observation['sign']}!"


class Junction(gymnasium.Env):
    """From the start, action 0 leaves for 0.3, and action 1 leads to the junction. There, action 1 pays 1.

    A side door leads to the junction too, but only `reset(options=...)` starts there.
    """

    START, SIDE_DOOR, JUNCTION, END = range(4)
    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = (options or {}).get("place", self.START)
        return self.place, {}

    def step(self, action):
        reward = {(self.START, 0): 0.3, (self.JUNCTION, 1): 1.0}.get((self.place, action), 0.0)
        self.place = self.END if self.place == self.JUNCTION or reward else self.JUNCTION
        return self.place, reward, self.place == self.END, False, {}
