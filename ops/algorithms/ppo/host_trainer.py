"""PPO on a `VectorEnv`, and on its frames with or without an auxiliary loss."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.ppo.ppo import Auxiliary, HostCollector, PpoUpdate, Rollout, Trainer
from ops.algorithms.settings import UpdateSettings
from ops.algorithms.training import CurvePoint
from ops.policies.frame_networks import FramePolicy, PhasicPolicy


class HostTrainer(Trainer):
    """Set `worlds` before it trains."""

    worlds: HostEnvs

    def state_dict(self) -> dict[str, np.ndarray]:
        return super().state_dict() | {"actions": np.array(self.worlds.history)}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        super().load_state_dict(arrays, curve)
        for step, (observations, _, _) in enumerate(self.worlds.replay(arrays["actions"])):
            self.replayed(step, observations)
        self._rollout_state = self._rollout_state._replace(worlds=self.worlds.batch)

    def replayed(self, step: int, observations: np.ndarray) -> None:
        """For a learner that keeps observations, which are then not saved."""


class FrameTrainer(HostTrainer):
    def __init__(
        self,
        worlds: HostEnvs,
        network: FramePolicy | PhasicPolicy,
        settings: UpdateSettings,
        seed: int,
        *,
        clips_rewards: bool = False,
        auxiliary: Auxiliary | None = None,
        take_targets: Callable[[int], Any] = lambda update: None,
    ) -> None:
        """`take_targets(update)` gives the auxiliary loss a row for each step of each world in that rollout."""
        collector = HostCollector(worlds, network, settings.rollout_steps)
        update = PpoUpdate(network, settings, auxiliary=auxiliary)
        super().__init__(collector, update, worlds.batch, settings, seed)
        self.worlds = worlds
        self._clips_rewards = clips_rewards
        self._take_targets = take_targets

    def prepare(self, rollout: Rollout) -> Rollout:
        taken = self._take_targets(self.updates_done)
        targets = jax.tree.map(lambda rows: rows.reshape(*rollout.rewards.shape, *rows.shape[1:]), taken)
        return rollout._replace(
            targets=targets, rewards=jnp.sign(rollout.rewards) if self._clips_rewards else rollout.rewards
        )
