"""A `VectorEnv` in training: it resets as episodes end.

Its state can't be saved. Its actions are kept instead, and a resumed run plays them again.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ops.envs.vector import Stepped, VectorEnv
from ops.envs.worlds import Batch, StepOutput


class HostEnvs:
    def __init__(self, envs: VectorEnv, count: int) -> None:
        self.envs, self.slots = envs, np.arange(count)
        self.observations = envs.reset(self.slots)
        self.history: list[np.ndarray] = []
        self.before_step: Callable[[], None] = lambda: None

    @property
    def batch(self) -> Batch:
        return Batch(jax.device_put(self.observations), None)

    def step(self, actions: np.ndarray) -> Stepped:
        self.history.append(actions)
        stepped = self.envs.step(actions, self.slots)
        self.observations = stepped.observations
        if len(ended := np.flatnonzero(stepped.ended)):
            self.observations = self.observations.copy()
            self.observations[ended] = self.envs.reset(ended)
        return stepped

    def advance(self, worlds: Batch, actions: jax.Array, key: Any) -> StepOutput:
        self.before_step()
        reached, rewards, terminated, truncated = self.step(np.array(actions))
        no_floors = np.zeros((len(rewards), 0), bool)
        return StepOutput(self.batch, *jax.device_put((reached, rewards, terminated, truncated, no_floors)))

    def replay(self, history: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, Stepped]]:
        """Each step's observations, actions and outcome."""
        for actions in history:
            yield self.observations, actions, self.step(actions)
