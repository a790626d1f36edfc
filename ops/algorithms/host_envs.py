"""`HostEnvs` steps a `VectorEnv` for training, and starts a new episode wherever one ends.

The *host* is Python, as opposed to a compiled JAX loop. A `VectorEnv` steps N copies of a game there, such as Gymnasium
environments. Each copy is a *world*, and its index is its *slot*. The CLIP and preferences studies train PPO, SAC and
Rainbow on them.

A `VectorEnv`'s state can't be saved. Its actions are kept instead, and a resumed run plays them again.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ops.envs.vector import VectorEnv, VectorStep
from ops.envs.worlds import StepOutput, WorldBatch


class ReplayedStep(NamedTuple):
    """A `ReplayedStep` is one step of all N worlds, played again from its saved actions."""

    observations: np.ndarray  # (N, ...), before the step
    actions: np.ndarray  # (N, ...)
    stepped: VectorStep


class HostEnvs:
    """`HostEnvs` plays N worlds side by side without end, and remembers every action."""

    def __init__(self, envs: VectorEnv, count: int) -> None:
        self.envs = envs
        self.slots = np.arange(count)
        self.observations = envs.reset(self.slots)  # (N, ...), those to act on next
        self.history: list[np.ndarray] = []  # the actions of each step so far
        self.before_step: Callable[[], None] = lambda: None  # a study's hook, which `advance` calls

    @property
    def batch(self) -> WorldBatch:
        """PPO's collector takes the observations in this form. The worlds' states stay inside the `VectorEnv`."""
        return WorldBatch(jax.device_put(self.observations), None)

    def step(self, actions: np.ndarray) -> VectorStep:
        """Step every world, and reset those whose episodes ended.

        For such a world, the result has the episode's last observation, and `observations` has the next one's first.
        """
        self.history.append(actions)
        stepped = self.envs.step(actions, self.slots)
        self.observations = stepped.observations

        ended_slots = np.flatnonzero(stepped.ended)
        if len(ended_slots):
            self.observations = self.observations.copy()
            self.observations[ended_slots] = self.envs.reset(ended_slots)
        return stepped

    def advance(self, worlds: WorldBatch, actions: jax.Array, key: Any) -> StepOutput:
        """Step every world for PPO's collector. A `VectorEnv` has its state and seeds, so it needs only `actions`."""
        self.before_step()
        reached, rewards, terminated, truncated = self.step(np.array(actions))
        no_floors = np.zeros((len(rewards), 0), bool)  # PPO logs the dungeon floors reached; these games have none
        # The compiled function that takes these moves them to the device, more quickly than `device_put` would.
        on_host: Any = (reached, rewards, terminated, truncated, no_floors)
        return StepOutput(self.batch, *on_host)

    def replay(self, history: np.ndarray) -> Iterator[ReplayedStep]:
        """Play saved (steps, N, ...) actions again, and yield each step as it is played."""
        for actions in history:
            observations = self.observations
            stepped = self.step(actions)
            yield ReplayedStep(observations, actions, stepped)
