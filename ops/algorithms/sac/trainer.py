"""SAC's outer loop: play a rollout's steps, then take their gradient steps in one compiled loop."""

from collections.abc import Mapping

import numpy as np

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.ppo.settings import UpdateSettings
from ops.algorithms.ppo.trainer import CurvePoint, Diverged, as_arrays, from_arrays
from ops.algorithms.rewards import Rewarder
from ops.algorithms.sac.sac import CRITICS, SacMetrics, SacUpdate, Transitions
from ops.algorithms.sac.settings import SacSettings
from ops.envs.vector import Stepped
from ops.policies.loading import Reward
from ops.policies.vector_networks import SacNetwork
from ops.randomness import generator_for, key_for


class SacLearner:
    def __init__(
        self,
        worlds: HostEnvs,
        network: SacNetwork,
        settings: UpdateSettings,
        sac: SacSettings,
        rewarder: Rewarder,
        seed: int,
    ) -> None:
        self.worlds = worlds
        self.network = network
        self.settings = settings
        self.curve: list[CurvePoint] = []
        self._sac = sac
        self._rewarder = rewarder
        self._seed = seed
        self._update = SacUpdate(network, sac)
        self.learning = self._update.start(key_for("sac weights", seed), worlds.observations)
        self._capacity = min(sac.capacity, settings.total_steps)
        self._added = 0
        seen = worlds.observations.shape[1:]
        shapes = (seen, (network.action_count,), (), seen, ())
        self.replay = Transitions(*(np.zeros((self._capacity, *shape), np.float32) for shape in shapes))

    @property
    def updates_done(self) -> int:
        return len(self.curve)

    def train_once(self) -> None:
        before = self._added
        generator = generator_for("sac", self._seed, self._added)
        for _ in range(self.settings.rollout_steps):
            seen = self.worlds.observations
            key = key_for("sac acting", self._seed, self._added)
            if self._added < self._sac.warm_up:
                actions = self.worlds.pool.actions.random(generator, len(seen))
            else:
                actions = np.asarray(self._update.sample(self.learning.params, seen, key)[0])
            self._keep(seen, actions, self.worlds.step(actions))
        new = np.arange(max(before, self._added - self._capacity), self._added) % self._capacity
        rewards = self._rewarder.score(*(part[new] for part in self.replay[:3]))
        metrics = None
        if rewards is not None:
            self.replay.rewards[new] = rewards
            metrics = self._learn(before, generator) if self._added >= self._sac.warm_up else None
        logged = {name: float(getattr(metrics, name)) if metrics else None for name in SacMetrics._fields}
        self.curve.append({"step": self._added, **logged})

    def relabel(self, reward: Reward, *, is_first: bool) -> None:
        """As PEBBLE does (Lee et al., 2021). What the critics knew of the pre-training reward is dropped."""
        kept = slice(min(self._added, self._capacity))
        self.replay.rewards[kept] = reward(self.replay.observations[kept], self.replay.actions[kept])
        if is_first:
            fresh = self._update.start(key_for("sac critics", self._seed), self.worlds.observations)
            self.learning = fresh._replace(params=self.learning.params | {name: fresh.params[name] for name in CRITICS})

    def _keep(self, seen: np.ndarray, actions: np.ndarray, stepped: Stepped) -> None:
        rows = (self._added + np.arange(len(seen))) % self._capacity
        self._added += len(seen)
        step = Transitions(seen, actions, stepped.rewards, stepped.observations, stepped.terminated)
        for kept, part in zip(self.replay, step, strict=True):
            kept[rows] = part

    def _learn(self, before: int, generator: np.random.Generator) -> SacMetrics | None:
        if not (steps := self._added // self._sac.replay_period - before // self._sac.replay_period):
            return None
        rows = generator.integers(min(self._added, self._capacity), size=(steps, self._sac.batch_size))
        batches = Transitions(*(part[rows] for part in self.replay))
        batches = batches._replace(rewards=self._rewarder.shape(batches.rewards, batches.observations, batches.actions))
        self.learning, metrics = self._update.steps(self.learning, batches, key_for("sac steps", self._seed, before))
        if not np.isfinite(metrics).all():
            raise Diverged("SAC's loss is not finite. Lower its rate.", field="preferences.sac.learning_rate")
        return metrics

    def arrays(self) -> dict[str, np.ndarray]:
        """Of the replay buffer only the rewards, since playing the actions again gives the rest."""
        return as_arrays(self.learning) | {"actions": np.array(self.worlds.history), "rewards": self.replay.rewards}

    def restore(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        self.learning = from_arrays(self.learning, arrays)
        self.curve = curve
        for step in self.worlds.replay(arrays["actions"]):
            self._keep(*step)
        self.replay.rewards[:] = arrays["rewards"]
