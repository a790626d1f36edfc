"""Rainbow's loop: play, remember, and learn from what is replayed."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.rainbow.multi_step import MultiStep, as_columns
from ops.algorithms.rainbow.rainbow import RainbowUpdate
from ops.algorithms.rainbow.settings import RainbowSettings
from ops.algorithms.replay import PrioritisedReplayBuffer
from ops.algorithms.settings import UpdateSettings
from ops.algorithms.train_state import Diverged, as_arrays, from_arrays, gradient_step
from ops.algorithms.training import CurvePoint, Trainable
from ops.envs.vector import Stepped
from ops.policies.frame_networks import RainbowNetwork
from ops.randomness import generator_for, key_for


@dataclass
class RainbowTrainer(Trainable):
    worlds: HostEnvs
    network: RainbowNetwork
    settings: UpdateSettings
    _rainbow: RainbowSettings
    _seed: int
    clips_rewards: bool = False

    def __post_init__(self) -> None:
        worlds, settings, rainbow = self.worlds, self.settings, self._rainbow
        self.curve = []
        self._update = RainbowUpdate(self.network, rainbow.learning_rate)
        self.train_state = self._update.start(key_for("rainbow weights", self._seed), worlds.observations)
        self._target = self.train_state.params
        self._returns = np.zeros(settings.num_envs)
        self._multi_step = MultiStep(rainbow.multi_step, settings.gamma, worlds.observations)
        self._replay = PrioritisedReplayBuffer(rainbow.capacity, as_columns([]), rainbow.priority_exponent)

    def train_once(self) -> None:
        finished: list[float] = []
        losses: list[float] = []
        worlds = self.worlds
        for _ in range(self.settings.rollout_steps):
            seen = worlds.observations
            before = len(worlds.history) * len(worlds.slots)
            key = key_for("rainbow acting", self._seed, before)
            values = self._update.noisily(self.train_state.params, seen, key).logits
            actions = np.asarray(values).argmax(axis=1).astype(np.int32)
            finished += self._remember(seen, actions, worlds.step(actions))
            if len(self._replay) >= self._rainbow.batch_size:
                losses += map(
                    self._learn, range(self._gradient_steps_by(before), self._gradient_steps_by(before + len(seen)))
                )
        if not np.isfinite(losses).all():
            raise Diverged("Rainbow's loss is not finite. Lower its rate.", field="clip.rainbow.learning_rate")
        self.curve.append(
            {
                "step": (self.updates_done + 1) * self.settings.steps_per_update,
                "episodes": len(finished),
                "episode_return": float(np.mean(finished)) if finished else None,
                "value_loss": float(np.mean(losses)) if losses else None,
            }
        )

    def _gradient_steps_by(self, steps: int) -> int:
        return max(steps - self._rainbow.warm_up, 0) // self._rainbow.replay_period

    def _remember(self, seen: np.ndarray, actions: np.ndarray, stepped: Stepped) -> list[float]:
        """Returns the returns of the episodes that ended."""
        learned_from = stepped._replace(rewards=np.sign(stepped.rewards)) if self.clips_rewards else stepped
        self._replay.add(self._multi_step.push(seen, actions, learned_from))
        totals = self._returns + stepped.rewards
        self._returns = np.where(stepped.ended, 0, totals)
        return totals[stepped.ended].tolist()

    def _learn(self, number: int) -> float:
        if number % self._rainbow.target_period == 0:
            self._target = self.train_state.params
        last = self._gradient_steps_by(self.settings.total_steps)
        importance = float(np.interp(number, [0, last], [self._rainbow.importance_exponent, 1]))
        generator = generator_for("rainbow replay", self._seed, number)
        rows, weights = self._replay.sample(self._rainbow.batch_size, generator, importance)
        batch = self._multi_step.decompressed(self._replay[rows])
        key = key_for("rainbow noise", self._seed, number)
        self.train_state, losses = gradient_step(self._update, self.train_state, (self._target, batch, weights, key))
        self._replay.prioritise(rows, np.nan_to_num(np.asarray(losses)))
        return float(np.mean(losses))

    def state_dict(self) -> dict[str, np.ndarray]:
        replay = {"priorities": self._replay.priorities, "highest": np.array(self._replay.highest)}
        return as_arrays((self.train_state, self._target)) | replay | {"actions": np.array(self.worlds.history)}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        self.train_state, self._target = from_arrays((self.train_state, self._target), arrays)
        self.curve = curve
        for step in self.worlds.replay(arrays["actions"]):
            self._remember(*step)
        self._replay.priorities = np.array(arrays["priorities"])
        self._replay.highest = arrays["highest"].item()
