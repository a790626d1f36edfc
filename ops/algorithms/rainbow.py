"""Rainbow's loop: play, remember, and learn from what is replayed."""

import functools
import zlib
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.replay import PrioritisedReplayBuffer, Transition
from ops.algorithms.settings import RainbowSettings, UpdateSettings
from ops.algorithms.train_state import Diverged, TrainState, as_arrays, from_arrays, gradient_step
from ops.algorithms.training import CurvePoint, Trainable
from ops.envs.vector import Stepped
from ops.policies.flax_network import Params
from ops.policies.frame_networks import RainbowNetwork
from ops.randomness import generator_for, key_for

# Rainbow's multi-step transitions. Frames are kept compressed: 100,000 stacks of four would otherwise take 8 GB.


class MultiStep:
    def __init__(self, steps: int, gamma: float, observations: np.ndarray) -> None:
        self._steps, self._gamma, self._shape = steps, gamma, observations.shape[1:]
        self._open: list[deque[tuple[bytes, int, float]]] = [deque() for _ in observations]

    def push(self, observations: np.ndarray, actions: np.ndarray, stepped: Stepped) -> Transition:
        """The transitions that this step completes."""
        complete = []
        for slot, steps in enumerate(self._open):
            steps.append((zlib.compress(observations[slot].tobytes(), 1), actions[slot], float(stepped.rewards[slot])))
            reached = zlib.compress(stepped.observations[slot].tobytes(), 1)
            while steps and (stepped.ended[slot] or len(steps) == self._steps):
                total = sum(self._gamma**later * reward for later, (_, _, reward) in enumerate(steps))
                discount = 0.0 if stepped.terminated[slot] else self._gamma ** len(steps)
                complete.append((*steps.popleft()[:2], total, discount, reached))
        return as_columns(complete)

    def decompressed(self, batch: Transition) -> Transition:
        def frames(column: np.ndarray) -> np.ndarray:
            return np.frombuffer(b"".join(map(zlib.decompress, column)), np.uint8).reshape(-1, *self._shape)

        return batch._replace(
            observations=frames(batch.observations), next_observations=frames(batch.next_observations)
        )


def as_columns(rows: list[tuple[Any, ...]]) -> Transition:
    return Transition(
        *(np.array([row[n] for row in rows], kind) for n, kind in enumerate(("O", "i4", "f4", "f4", "O")))
    )


# Rainbow (Hessel et al., 2018): double, duelling, distributional and noisy. `trainer` adds its replay.


def project(probabilities: jax.Array, returns: jax.Array, discounts: jax.Array, support: jax.Array) -> jax.Array:
    """The distribution of `returns + discounts * Z`, with each point's mass shared by the two atoms around it."""
    moved = (returns[:, None] + discounts[:, None] * support).clip(support[0], support[-1])
    shares = jnp.maximum(1 - jnp.abs(moved[:, :, None] - support) / (support[1] - support[0]), 0)
    return jnp.einsum("nj,nji->ni", probabilities, shares)


@dataclass(frozen=True)
class RainbowUpdate:
    network: RainbowNetwork
    learning_rate: float

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(10), optax.adam(self.learning_rate, eps=1.5e-4))

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, key: jax.Array, observations: jax.Array) -> TrainState:
        params = self.network.init(key, observations)["params"]
        return TrainState(params, self.optimiser.init(params))

    @functools.partial(jax.jit, static_argnums=0)
    def noisily(self, params: Params, observations: jax.Array, key: jax.Array) -> Any:
        return self.network.apply({"params": params}, observations, rngs={"noise": key})

    def losses(self, params: Params, target: Params, batch: Transition, key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, 3)
        rows = jnp.arange(len(batch.actions))
        network = self.network
        # The online network chooses, and the target values its choice.
        best = self.noisily(params, batch.next_observations, keys[0]).logits.argmax(axis=1)
        later = jnp.exp(self.noisily(target, batch.next_observations, keys[1]).extra[rows, best])
        support = jnp.linspace(-network.value_range, network.value_range, network.atoms)
        wanted = project(later, batch.rewards, batch.discounts, support)
        return -(wanted * self.noisily(params, batch.observations, keys[2]).extra[rows, batch.actions]).sum(axis=1)

    def loss(self, params: Params, given: tuple[Params, Transition, jax.Array, Any]) -> tuple[jax.Array, jax.Array]:
        target, batch, weights, key = given
        losses = self.losses(params, target, batch, key)
        return (weights * losses).mean(), losses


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
