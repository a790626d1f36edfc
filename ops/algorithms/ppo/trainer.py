"""PPO's outer loop: collect, then update. Its whole state can be saved and restored."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ops.algorithms.gradients import Learning
from ops.algorithms.ppo.bonuses import Bonus
from ops.algorithms.ppo.collector import Collector, Playing, ScanCollector
from ops.algorithms.ppo.devices import Devices
from ops.algorithms.ppo.ppo import PpoUpdate
from ops.algorithms.ppo.rollout import Rollout
from ops.algorithms.ppo.settings import PpoSettings, UpdateSettings
from ops.envs.environment import Environment
from ops.envs.resets import Batch
from ops.envs.worlds import JaxVectorEnv
from ops.policies.flax_network import ActorCritic
from ops.randomness import key_for
from resources.errors import CraftlineError

CurvePoint = dict[str, float | None]


def as_arrays(tree: Any, prefix: str = "") -> dict[str, np.ndarray]:
    return {f"{prefix}{position}": np.asarray(leaf) for position, leaf in enumerate(jax.tree.leaves(tree))}


def from_arrays(like: Any, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Any:
    old, structure = jax.tree.flatten(like)
    leaves = [jnp.asarray(arrays[f"{prefix}{position}"]) for position in range(len(old))]
    return jax.tree.unflatten(structure, leaves)


class Diverged(CraftlineError):
    """The loss is not finite."""


class Update(Protocol):
    """`PpoUpdate`, or something that hands it rows."""

    def start(self, key: Any, observations: jax.Array, /) -> Learning: ...

    def update(self, learning: Learning, rollout: Rollout, key: Any, /) -> tuple[Learning, Any]:
        """With a named tuple of what to log."""


class Trainer:
    def __init__(
        self,
        collector: Collector,
        update: Update,
        worlds: Batch,
        settings: UpdateSettings,
        seed: int,
        *,
        floors: Sequence[str] = (),
        bonus: Bonus | None = None,
        devices: Devices | None = None,
    ) -> None:
        self.network = collector.network
        self.settings = settings
        self._devices = devices or Devices()
        self._collector, self._update = collector, update
        self._seed, self._floors, self._bonus = seed, floors, bonus

        count = settings.num_envs
        memory = jnp.zeros((count, self.network.memory)) if self.network.memory else None
        self._playing = Playing(worlds, jnp.zeros(count, jnp.float32), memory)
        self.learning = self._update.start(self._key("weights"), worlds.observations)
        self._exploring = bonus.start(self._key("bonus weights"), worlds.observations) if bonus else None
        self.curve: list[CurvePoint] = []

    @property
    def updates_done(self) -> int:
        return len(self.curve)

    def train_once(self) -> None:
        done = self.updates_done
        logged: dict[str, jax.Array] = {}
        self.learning, self._playing = self._devices.copy(self.learning), self._devices.split(self._playing)
        collected = self._collector.collect(self.learning.params, self._playing, self._key("rollout", done))
        self._playing, rollout, finished = collected
        if (prepared := self.prepare(rollout)) is None:
            self.curve.append({"step": (done + 1) * self.settings.steps_per_update})
            return
        rollout = prepared
        if self._bonus and self._exploring:
            exploring = self._devices.copy(self._exploring)
            self._exploring, rollout, logged = self._bonus.reward(exploring, rollout, self._key("bonus", done))
        self.learning, metrics = self._update.update(self.learning, rollout, self._key("update", done))

        losses = {name: float(value) for name, value in (metrics._asdict() | logged).items() if value is not None}
        if not all(map(math.isfinite, losses.values())):
            field = f"{self.settings.section}.learning_rate"
            raise Diverged(
                f"PPO's loss is not finite at update {done + 1}. "
                f"Lower {field}, and check the environment's rewards and observations.",
                field=field,
            )
        episodes = int(finished.episodes)
        totals = {"episode_return": float(finished.total_return)}
        totals |= {f"reached_{floor}": int(count) for floor, count in zip(self._floors, finished.floors, strict=True)}
        means = {name: total / episodes if episodes else None for name, total in totals.items()}
        self.curve.append(
            {"step": (done + 1) * self.settings.steps_per_update, "episodes": episodes, **means, **losses}
        )

    def prepare(self, rollout: Rollout) -> Rollout | None:
        """Where a study swaps the rewards, or adds the targets of an auxiliary loss. None leaves out the update."""
        return rollout

    def arrays(self) -> dict[str, np.ndarray]:
        return as_arrays((self.learning, self._playing, self._exploring))

    def restore(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        state = (self.learning, self._playing, self._exploring)
        self.learning, self._playing, self._exploring = from_arrays(state, arrays)
        self.curve = curve

    def _key(self, purpose: str, *numbers: int) -> np.ndarray:
        return key_for(f"{self.settings.section} {purpose}", self._seed, *numbers)


class PpoTrainer(Trainer):
    """The agent that the `ppo` settings describe."""

    def __init__(self, env: Environment, settings: PpoSettings, seed: int, devices: Devices | None = None) -> None:
        network = ActorCritic(
            env.spec.action_count,
            settings.width,
            settings.depth,
            frame_shape=env.spec.frame_shape,
            shares_frames=True,
            memory=settings.memory,
            has_bonus_values=settings.bonus == "rnd",
        )
        collector = ScanCollector(env, network, settings.rollout_steps, settings.optimistic_ratio)
        worlds = JaxVectorEnv(env, [key_for("ppo world", seed, slot) for slot in range(settings.num_envs)]).batch
        update = PpoUpdate(network, settings, devices or Devices())
        bonus = Bonus.of(env.spec, settings)
        super().__init__(
            collector, update, worlds, settings, seed, floors=env.spec.floors, bonus=bonus, devices=devices
        )
