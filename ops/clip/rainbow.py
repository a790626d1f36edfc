"""Rainbow (Hessel et al., 2018): double, duelling, distributional and noisy. `replay` has its other two parts."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ops.clip.network import Encoder
from ops.clip.replay import PrioritisedReplay, Transition
from ops.clip.settings import RainbowSettings
from ops.pools.pool import Stepped
from ops.pools.worlds import PoolWorlds
from ops.ppo.descent import Learning
from ops.ppo.distributions import Categorical
from ops.ppo.network import Outputs, Params
from ops.ppo.settings import UpdateSettings
from ops.ppo.trainer import CurvePoint, Diverged, as_arrays, from_arrays
from ops.randomness import generator_for, key_for


class NoisyDense(nn.Module):
    """With factorised noise, if it is given a `noise` key, and otherwise with its means."""

    outputs: int
    noise: float

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        inputs = features.shape[-1]
        spread = nn.initializers.constant(self.noise / math.sqrt(inputs))
        scales = (
            self.param("kernel_scale", spread, (inputs, self.outputs)),
            self.param("bias_scale", spread, self.outputs),
        )
        means = nn.Dense(self.outputs, kernel_init=nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"))(
            features
        )
        if not self.has_rng("noise"):
            return means
        draws = jax.random.normal(self.make_rng("noise"), (inputs + self.outputs,))
        into, out = jnp.split(jnp.sign(draws) * jnp.sqrt(jnp.abs(draws)), [inputs])
        return means + ((features * into) @ scales[0] + scales[1]) * out


class RainbowNetwork(nn.Module):
    """Its `logits` are the actions' values, and its `extra` their log-probabilities as (N, actions, atoms)."""

    action_count: int
    frame_shape: tuple[int, ...]
    atoms: int
    value_range: float
    noise: float
    memory = 0
    distribution = Categorical()

    @nn.compact
    def __call__(self, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        latent = Encoder(self.frame_shape, name="encoder")(observations)

        def stream(name: str, heads: int) -> jax.Array:
            hidden = nn.relu(NoisyDense(256, self.noise, name=f"{name}_hidden")(latent))
            return NoisyDense(heads * self.atoms, self.noise, name=name)(hidden).reshape(-1, heads, self.atoms)

        advantages = stream("advantage", self.action_count)
        log_probs = nn.log_softmax(stream("value", 1) + advantages - advantages.mean(axis=1, keepdims=True))
        values = jnp.exp(log_probs) @ jnp.linspace(-self.value_range, self.value_range, self.atoms)
        return Outputs(values, values.max(axis=1), None, None, latent, log_probs)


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
    def start(self, key: jax.Array, observations: jax.Array) -> Learning:
        params = self.network.init(key, observations)["params"]
        return Learning(params, self.optimiser.init(params))

    @functools.partial(jax.jit, static_argnums=0)
    def noisily(self, params: Params, observations: jax.Array, key: jax.Array) -> Any:
        return self.network.apply({"params": params}, observations, rngs={"noise": key})

    def losses(self, params: Params, target: Params, batch: Transition, key: jax.Array) -> jax.Array:
        keys, rows, network = jax.random.split(key, 3), jnp.arange(len(batch.actions)), self.network
        best = self.noisily(params, batch.following, keys[0]).logits.argmax(axis=1)  # which the target then values
        later = jnp.exp(self.noisily(target, batch.following, keys[1]).extra[rows, best])
        support = jnp.linspace(-network.value_range, network.value_range, network.atoms)
        wanted = project(later, batch.returns, batch.discounts, support)
        return -(wanted * self.noisily(params, batch.observations, keys[2]).extra[rows, batch.actions]).sum(axis=1)

    @functools.partial(jax.jit, static_argnums=0)
    def step(
        self, learning: Learning, target: Params, batch: Transition, weights: jax.Array, key: jax.Array
    ) -> tuple[Learning, jax.Array]:
        def loss(params: Params) -> tuple[jax.Array, jax.Array]:
            losses = self.losses(params, target, batch, key)
            return (weights * losses).mean(), losses

        gradients, losses = jax.grad(loss, has_aux=True)(learning.params)
        changes, optimiser = self.optimiser.update(gradients, learning.optimiser)
        return Learning(optax.apply_updates(learning.params, changes), optimiser), losses


class RainbowTrainer:
    """Like PPO's trainer, it plays `settings.steps_per_update` steps at each call, and logs a point."""

    def __init__(
        self,
        worlds: PoolWorlds,
        network: RainbowNetwork,
        settings: UpdateSettings,
        rainbow: RainbowSettings,
        seed: int,
        *,
        clips_rewards: bool = False,
    ) -> None:
        self.network, self.settings, self.curve = network, settings, list[CurvePoint]()
        self.worlds, self._rainbow, self._seed, self._clips_rewards = worlds, rainbow, seed, clips_rewards
        self._update = RainbowUpdate(network, rainbow.learning_rate)
        self.learning = self._update.start(key_for("rainbow weights", seed), worlds.observations)
        self._target, self._returns = self.learning.params, np.zeros(settings.num_envs)
        self._replay = PrioritisedReplay(rainbow, settings.gamma, worlds.observations)

    @property
    def updates_done(self) -> int:
        return len(self.curve)

    def train_once(self) -> None:
        finished, losses, worlds = list[float](), list[float](), self.worlds
        for _ in range(self.settings.rollout_steps):
            seen, before = worlds.observations, len(worlds.history) * len(worlds.slots)
            values = self._update.noisily(
                self.learning.params, seen, key_for("rainbow acting", self._seed, before)
            ).logits
            actions = np.asarray(values).argmax(axis=1).astype(np.int32)
            finished += self._remember(seen, actions, worlds.step(actions))
            if len(self._replay) >= self._rainbow.batch_size:
                losses += map(self._learn, range(self._lessons_by(before), self._lessons_by(before + len(seen))))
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

    def _lessons_by(self, steps: int) -> int:
        return max(steps - self._rainbow.warm_up, 0) // self._rainbow.replay_period

    def _remember(self, seen: np.ndarray, actions: np.ndarray, stepped: Stepped) -> list[float]:
        """Returns the returns of the episodes that ended."""
        self._replay.add(
            seen, actions, stepped._replace(rewards=np.sign(stepped.rewards)) if self._clips_rewards else stepped
        )
        totals = self._returns + stepped.rewards
        self._returns = np.where(stepped.ended, 0, totals)
        return totals[stepped.ended].tolist()

    def _learn(self, number: int) -> float:
        if number % self._rainbow.target_period == 0:
            self._target = self.learning.params
        importance = np.interp(
            number, [0, self._lessons_by(self.settings.total_steps)], [self._rainbow.importance_exponent, 1]
        )
        rows, batch, weights = self._replay.sample(
            generator_for("rainbow replay", self._seed, number), float(importance)
        )
        key = key_for("rainbow noise", self._seed, number)
        self.learning, losses = self._update.step(self.learning, self._target, batch, weights, key)
        self._replay.prioritise(rows, np.nan_to_num(np.asarray(losses)))
        return float(np.mean(losses))

    def arrays(self) -> dict[str, np.ndarray]:
        replay = {"priorities": self._replay.priorities, "highest": np.array(self._replay.highest)}
        return as_arrays((self.learning, self._target)) | replay | {"actions": np.array(self.worlds.history)}

    def restore(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        (self.learning, self._target), self.curve = from_arrays((self.learning, self._target), arrays), curve
        for step in self.worlds.replay(arrays["actions"]):
            self._remember(*step)
        self._replay.priorities, self._replay.highest = np.array(arrays["priorities"]), arrays["highest"].item()
