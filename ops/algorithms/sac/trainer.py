"""SAC's outer loop: play a rollout's steps, then take their gradient steps in one compiled loop."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.replay import ReplayBuffer, Transition
from ops.algorithms.rewards import GameReward
from ops.algorithms.sac.sac import CRITICS, SacMetrics, SacUpdate
from ops.algorithms.sac.settings import SacSettings
from ops.algorithms.settings import UpdateSettings
from ops.algorithms.train_state import Diverged, as_arrays, from_arrays
from ops.algorithms.training import CurvePoint, Trainable
from ops.envs.vector import Stepped
from ops.policies.loading import Reward
from ops.policies.vector_networks import SacNetwork
from ops.randomness import generator_for, key_for


@dataclass
class SacTrainer(Trainable):
    worlds: HostEnvs
    network: SacNetwork
    settings: UpdateSettings
    _sac: SacSettings
    _rewarder: GameReward
    _seed: int

    def __post_init__(self) -> None:
        worlds, network, sac = self.worlds, self.network, self._sac
        self.curve = []
        self._update = SacUpdate(network, sac)
        self.train_state = self._update.start(key_for("sac weights", self._seed), worlds.observations)
        seen, number = worlds.observations, np.zeros(0, np.float32)
        example = Transition(seen, np.zeros((0, network.action_count), np.float32), number, number, seen)
        self.replay = ReplayBuffer(min(sac.capacity, self.settings.total_steps), example)

    def train_once(self) -> None:
        before = self.replay.added
        generator = generator_for("sac", self._seed, self.replay.added)
        for _ in range(self.settings.rollout_steps):
            seen = self.worlds.observations
            key = key_for("sac acting", self._seed, self.replay.added)
            if self.replay.added < self._sac.warm_up:
                actions = self.worlds.envs.actions.random(generator, len(seen))
            else:
                actions = np.asarray(self._update.sample(self.train_state.params, seen, key)[0])
            self._keep(seen, actions, self.worlds.step(actions))
        new = np.arange(max(before, self.replay.added - self.replay.capacity), self.replay.added) % self.replay.capacity
        rewards = self._rewarder.score(*self.replay[new][:3])
        metrics = None
        if rewards is not None:
            self.replay.columns.rewards[new] = rewards
            metrics = self._learn(before, generator) if self.replay.added >= self._sac.warm_up else None
        logged = {name: float(getattr(metrics, name)) if metrics else None for name in SacMetrics._fields}
        self.curve.append({"step": self.replay.added, **logged})

    def relabel(self, reward: Reward, *, is_first: bool) -> None:
        """As PEBBLE does (Lee et al., 2021). What the critics knew of the pre-training reward is dropped."""
        kept = self.replay[: len(self.replay)]
        kept.rewards[:] = reward(kept.observations, kept.actions)
        if is_first:
            fresh = self._update.start(key_for("sac critics", self._seed), self.worlds.observations)
            self.train_state = fresh._replace(
                params=self.train_state.params | {name: fresh.params[name] for name in CRITICS}
            )

    def _keep(self, seen: np.ndarray, actions: np.ndarray, stepped: Stepped) -> None:
        discounts = self._sac.gamma * ~stepped.terminated
        self.replay.add(Transition(seen, actions, stepped.rewards, discounts, stepped.observations))

    def _learn(self, before: int, generator: np.random.Generator) -> SacMetrics | None:
        if not (steps := self.replay.added // self._sac.replay_period - before // self._sac.replay_period):
            return None
        rows = generator.integers(len(self.replay), size=(steps, self._sac.batch_size))
        batches = self.replay[rows]
        batches = batches._replace(rewards=self._rewarder.shape(batches.rewards, batches.observations, batches.actions))
        self.train_state, metrics = self._update.steps(
            self.train_state, batches, key_for("sac steps", self._seed, before)
        )
        if not np.isfinite(metrics).all():
            raise Diverged("SAC's loss is not finite. Lower its rate.", field="preferences.sac.learning_rate")
        return metrics

    def state_dict(self) -> dict[str, np.ndarray]:
        """Of the replay buffer only the rewards, since playing the actions again gives the rest."""
        return as_arrays(self.train_state) | {
            "actions": np.array(self.worlds.history),
            "rewards": self.replay.columns.rewards,
        }

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        self.train_state = from_arrays(self.train_state, arrays)
        self.curve = curve
        for step in self.worlds.replay(arrays["actions"]):
            self._keep(*step)
        self.replay.columns.rewards[:] = arrays["rewards"]
