"""The shared PPO, on whichever reward a method has."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.ppo.host_trainer import HostTrainer
from ops.algorithms.ppo.ppo import HostCollector, PpoUpdate
from ops.algorithms.ppo.rollout import Rollout
from ops.algorithms.rewards import GameReward
from ops.algorithms.settings import UpdateSettings
from ops.algorithms.training import CurvePoint
from ops.policies.loading import Reward
from ops.policies.vector_networks import VectorPolicy


class PreferencePpoTrainer(HostTrainer):
    def __init__(
        self, worlds: HostEnvs, network: VectorPolicy, settings: UpdateSettings, rewarder: GameReward, seed: int
    ) -> None:
        collector = HostCollector(worlds, network, settings.rollout_steps)
        super().__init__(collector, PpoUpdate(network, settings), worlds.batch, settings, seed)
        self.worlds, self._rewarder = worlds, rewarder
        self._squares = np.zeros(2)  # how many rewards, and the sum of their squares

    def prepare(self, rollout: Rollout) -> Rollout | None:
        parts = (rollout.observations, rollout.actions, rollout.rewards)
        observations, actions, given = (np.reshape(np.asarray(part), (-1, *part.shape[2:])) for part in parts)
        if (rewards := self._rewarder.score(observations, actions, given)) is None:
            return None
        rewards = self._rewarder.shape(rewards, observations, actions)
        self._squares = self._squares + np.array([rewards.size, np.square(rewards, dtype=float).sum()])
        # Values then stay near 1, the scale that PPO's clipping of them assumes.
        scale = max(1 - self.settings.gamma, 1e-3) / (np.sqrt(self._squares[1] / self._squares[0]) or 1)
        return rollout._replace(rewards=jnp.asarray(scale * rewards, jnp.float32).reshape(rollout.rewards.shape))

    def relabel(self, reward: Reward, *, is_first: bool) -> None:
        self._squares = np.zeros(2) if is_first else self._squares

    def state_dict(self) -> dict[str, np.ndarray]:
        return super().state_dict() | {"reward_squares": self._squares}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        super().load_state_dict(arrays, curve)
        self._squares = arrays["reward_squares"]
