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


class Doors(gymnasium.Env):
    """Five steps, each paying 1 for the door that the observation names. The games below each vary one thing."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)
    length = 5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.begin(seed)
        self.steps = 0
        self.door = self.choose_door()
        return self.show(), {}

    def step(self, action):
        reward = self.pay(action)
        self.steps += 1
        self.door = self.choose_door()
        return self.show(), reward, self.steps == self.length, False, {}

    def begin(self, seed):
        pass

    def choose_door(self):
        return int(self.np_random.integers(2))

    def show(self):
        return self.door

    def pay(self, action):
        return float(action == self.door)


class NumpysDoors(Doors):
    def begin(self, seed):
        np.random.seed(seed)

    def choose_door(self):
        return int(np.random.randint(2))


class PythonsDoors(Doors):
    def begin(self, seed):
        random.seed(seed)

    def choose_door(self):
        return random.randrange(2)


class TorchsDoors(Doors):
    def begin(self, seed):
        import torch

        self.torch = torch
        torch.manual_seed(seed)

    def choose_door(self):
        return int(self.torch.randint(2, ()))


class SharedDoors(Doors):
    """Its instances share one generator."""

    def begin(self, seed):
        SharedDoors.generator = np.random.default_rng(seed)

    def choose_door(self):
        return int(SharedDoors.generator.integers(2))


class LateUnseededDoors(Doors):
    length = 70

    def pay(self, action):
        return random.random() if self.steps > 60 else 0.0


class SpokenDoors(Doors):
    """Only `describe` tells which door pays."""

    door = 0

    def show(self):
        return 0

    def describe(self, observation):
        return ("Go left.", "Go right.")[self.door]


class LateSpokenDoors(Doors):
    length = 70
    steps = 0

    def describe(self, observation):
        return f"Door {observation}{', and hurry' if self.steps > 60 else ''}."


class NamedDoors(Doors):
    """Its `describe` needs an instance that has been reset, and is still open."""

    def begin(self, seed):
        self.names = ["left", "right"]

    def close(self):
        self.names = None

    def describe(self, observation):
        return f"Go {self.names[observation]}."


class MissingDoors(Doors):
    def show(self):
        return self.door - 1


class ArrayDoors(Doors):
    def pay(self, action):
        return np.array([super().pay(action)])


class UnpayableDoors(Doors):
    def pay(self, action):
        return np.array([1.0, 2.0])


class OldDoors(Doors):
    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, info


class LateBrokenDoors(Doors):
    length = 70

    def pay(self, action):
        if self.steps == 60:
            raise KeyError("the cellar has no door")
        return 0.0


class CountedDoors(Doors):
    open_now = most_open = 0

    def __init__(self):
        CountedDoors.open_now += 1
        CountedDoors.most_open = max(CountedDoors.most_open, CountedDoors.open_now)

    def close(self):
        CountedDoors.open_now -= 1


def short_doors():
    return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.wrappers.TimeLimit(Doors(), 2))
