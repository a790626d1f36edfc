"""A pool's worlds as PPO's host collector wants them.

A pool's state can't be saved. Its actions are kept instead, and a resumed run plays them again.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ops.algorithms.ppo.trainer import CurvePoint, Trainer
from ops.envs.resets import Advanced, Batch
from ops.envs.vector import Stepped, VectorEnv, step_and_reset


class HostEnvs:
    def __init__(self, pool: VectorEnv, count: int) -> None:
        self.pool, self.slots = pool, np.arange(count)
        self.observations = pool.reset(self.slots)
        self.history: list[np.ndarray] = []
        self.before_step: Callable[[], None] = lambda: None

    @property
    def batch(self) -> Batch:
        return Batch(jax.device_put(self.observations), None)

    def step(self, actions: np.ndarray) -> Stepped:
        self.history.append(actions)
        stepped, self.observations = step_and_reset(self.pool, actions)
        return stepped

    def advance(self, worlds: Batch, actions: jax.Array, key: Any) -> Advanced:
        self.before_step()
        reached, rewards, terminated, truncated = self.step(np.array(actions))
        no_floors = np.zeros((len(rewards), 0), bool)
        return Advanced(self.batch, *jax.device_put((reached, rewards, terminated, truncated, no_floors)))

    def replay(self, history: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, Stepped]]:
        """Each step's observations, actions and outcome."""
        for actions in history:
            yield self.observations, actions, self.step(actions)


class HostTrainer(Trainer):
    """Set `worlds` before it trains."""

    worlds: HostEnvs

    def arrays(self) -> dict[str, np.ndarray]:
        return super().arrays() | {"actions": np.array(self.worlds.history)}

    def restore(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        super().restore(arrays, curve)
        for step, (observations, _, _) in enumerate(self.worlds.replay(arrays["actions"])):
            self.replayed(step, observations)
        self._playing = self._playing._replace(worlds=self.worlds.batch)

    def replayed(self, step: int, observations: np.ndarray) -> None:
        """For a learner that keeps observations, which are then not saved."""
