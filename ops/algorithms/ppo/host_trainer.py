"""These trainers run PPO on a `VectorEnv`, which Python steps and whose state can't be saved.

A `VectorEnv` holds several copies of a game, its *worlds*, and `HostEnvs` wraps one to record the actions taken. *Host*
means in Python, outside compiled JAX code. The CLIP and preferences studies train with these classes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.loop import CurvePoint
from ops.algorithms.ppo.ppo import Auxiliary, HostCollector, PpoUpdate, Rollout, Trainer
from ops.algorithms.settings import UpdateSettings
from ops.policies.frame_networks import FramePolicy, PhasicPolicy


class HostTrainer(Trainer):
    """A `HostTrainer` saves every action in place of its worlds, and plays the actions again to resume."""

    worlds: HostEnvs  # a subclass sets it, before training

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return PPO's state, and the (steps, worlds, ...) actions so far."""
        return super().state_dict() | {"actions": np.array(self.worlds.history)}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        """Restore PPO's state, and bring the worlds to where they were by playing the saved actions."""
        super().load_state_dict(arrays, curve)
        for number, step in enumerate(self.worlds.replay(arrays["actions"])):
            self.on_replayed_step(number, step.observations)
        self._rollout_state = self._rollout_state._replace(worlds=self.worlds.batch)

    def on_replayed_step(self, number: int, observations: np.ndarray) -> None:
        """Do nothing. A subclass that keeps observations gets them back here, so that it needn't save them."""


class FrameTrainer(HostTrainer):
    """A `FrameTrainer` runs PPO on a `VectorEnv`'s frames, with or without an auxiliary loss."""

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
        """With `clips_rewards`, learn from each reward's sign.

        `take_targets(update)` gives the auxiliary loss's targets for that rollout, as (steps * worlds, ...) arrays.
        """
        collector = HostCollector(worlds, network, settings.rollout_steps)
        update = PpoUpdate(network, settings, auxiliary=auxiliary)
        super().__init__(collector, update, worlds.batch, settings, seed)
        self.worlds = worlds
        self._clips_rewards = clips_rewards
        self._take_targets = take_targets

    def prepare(self, rollout: Rollout) -> Rollout:
        """Return the rollout with the auxiliary loss's targets, and with its rewards clipped if that is set."""
        steps, worlds = rollout.rewards.shape
        flat_targets = self._take_targets(self.updates_done)
        targets = jax.tree.map(lambda rows: rows.reshape(steps, worlds, *rows.shape[1:]), flat_targets)
        rewards = jnp.sign(rollout.rewards) if self._clips_rewards else rollout.rewards
        return rollout._replace(targets=targets, rewards=rewards)
