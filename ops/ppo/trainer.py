"""PPO's outer loop: collect, then update. Its whole state can be saved and restored."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.environment import Environment
from ops.envs.worlds import Worlds
from ops.ppo.collector import Playing, ScanCollector
from ops.ppo.devices import Devices
from ops.ppo.network import ActorCritic
from ops.ppo.settings import PpoSettings
from ops.ppo.update import PpoUpdate
from ops.randomness import key_for
from resources.errors import CraftlineError

CurvePoint = dict[str, float | None]


class PpoTrainer:
    def __init__(self, env: Environment, settings: PpoSettings, seed: int, devices: Devices | None = None) -> None:
        self._devices = devices or Devices()
        self.network = ActorCritic(env.spec.action_count, settings.width, settings.depth)
        ratio = settings.reset_ratio if settings.resets == "optimistic" else None
        self._collector = ScanCollector(env, self.network, settings.rollout_steps, ratio)
        self._update = PpoUpdate(self.network, settings, self._devices)
        self._settings, self._seed = settings, seed

        worlds = Worlds(env, [key_for("ppo world", seed, slot) for slot in range(settings.num_envs)]).batch
        self._playing = Playing(worlds, jnp.zeros(settings.num_envs, jnp.float32))
        self.learning = self._update.start(key_for("ppo weights", seed), worlds.observations)
        self.curve: list[CurvePoint] = []

    @property
    def updates_done(self) -> int:
        return len(self.curve)

    def train_once(self) -> None:
        rollout_key = key_for("ppo rollout", self._seed, self.updates_done)
        update_key = key_for("ppo update", self._seed, self.updates_done)
        self.learning, self._playing = self._devices.copy(self.learning), self._devices.split(self._playing)
        self._playing, rollout, finished = self._collector.collect(self.learning.params, self._playing, rollout_key)
        self.learning, metrics = self._update.update(self.learning, rollout, update_key)

        losses = {name: float(value) for name, value in metrics._asdict().items()}
        if not all(map(math.isfinite, losses.values())):
            raise CraftlineError(
                f"PPO's loss is not finite at update {self.updates_done + 1}. "
                "Lower ppo.learning_rate, and check the environment's rewards and observations.",
                field="ppo.learning_rate",
            )
        episodes = int(finished.episodes)
        self.curve.append(
            {
                "step": (self.updates_done + 1) * self._settings.steps_per_update,
                "episodes": episodes,
                "episode_return": float(finished.total_return) / episodes if episodes else None,
                **losses,
            }
        )

    def arrays(self) -> dict[str, np.ndarray]:
        leaves = jax.tree.leaves((self.learning, self._playing))
        return {str(position): np.asarray(leaf) for position, leaf in enumerate(leaves)}

    def restore(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        structure = jax.tree.structure((self.learning, self._playing))
        leaves = [jnp.asarray(arrays[str(position)]) for position in range(len(arrays))]
        self.learning, self._playing = jax.tree.unflatten(structure, leaves)
        self.curve = curve
