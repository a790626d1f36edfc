"""SAC's outer loop: play a rollout's steps, then take their gradient steps in one compiled loop."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.replay import ReplayBuffer, Transition
from ops.algorithms.rewards import GameReward
from ops.algorithms.settings import SacSettings, UpdateSettings
from ops.algorithms.train_state import Diverged, as_arrays, from_arrays
from ops.algorithms.training import CurvePoint, Trainable
from ops.envs.vector import Stepped
from ops.policies.flax_network import Params
from ops.policies.loading import Reward
from ops.policies.vector_networks import SacNetwork
from ops.randomness import generator_for, key_for

# Soft actor-critic's gradient step, with a learned temperature (Haarnoja et al., 2018).


CRITICS = ("first_critic", "second_critic")


class SacState(NamedTuple):
    params: Params
    targets: Params  # of the critics
    log_temperature: jax.Array
    critic_optimiser: optax.OptState
    actor_optimiser: optax.OptState  # which has the temperature too


class SacMetrics(NamedTuple):
    value_loss: jax.Array
    entropy: jax.Array
    temperature: jax.Array


@dataclass(frozen=True)
class SacUpdate:
    network: SacNetwork
    settings: SacSettings

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return optax.adam(self.settings.learning_rate)

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, key: jax.Array, observations: jax.Array) -> SacState:
        params = self.network.init(key, observations)["params"]
        log_temperature = jnp.float32(math.log(self.settings.temperature))
        critics = {name: params[name] for name in CRITICS}
        optimisers = self.optimiser.init(critics), self.optimiser.init((params["actor"], log_temperature))
        return SacState(params, critics, log_temperature, *optimisers)

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def sample(self, params: Params, observations: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Actions from -1 to 1, and their log-densities."""
        outputs: Any = self.network.apply({"params": params}, observations, method="act")
        raw = self.network.distribution.sample(key, outputs)
        squashing = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))  # log(1 - tanh²), without overflow
        return jnp.tanh(raw), self.network.distribution.log_prob(outputs, raw) - squashing.sum(axis=-1)

    def wanted_values(self, state: SacState, batch: Transition, key: jax.Array) -> jax.Array:
        actions, log_probs = self.sample(state.params, batch.next_observations, key)
        later = jnp.minimum(*self._judge(state.params | state.targets, batch.next_observations, actions))
        soft = later - jnp.exp(state.log_temperature) * log_probs
        return batch.rewards + batch.discounts * soft

    @functools.partial(jax.jit, static_argnums=0)
    def steps(self, state: SacState, batches: Transition, key: jax.Array) -> tuple[SacState, SacMetrics]:
        """One for each of (steps, batch, ...)."""
        state, metrics = jax.lax.scan(self._step, state, (batches, jax.random.split(key, (len(batches.rewards), 2))))
        return state, jax.tree.map(jnp.mean, metrics)

    def _step(self, state: SacState, given: tuple[Transition, jax.Array]) -> tuple[SacState, SacMetrics]:
        batch, (target_key, actor_key) = given
        wanted = self.wanted_values(state, batch, target_key)

        def critic_loss(critics: Params) -> jax.Array:
            first, second = self._judge(state.params | critics, batch.observations, batch.actions)
            return 0.5 * ((first - wanted) ** 2 + (second - wanted) ** 2).mean()

        critics = {name: state.params[name] for name in CRITICS}
        value_loss, gradients = jax.value_and_grad(critic_loss)(critics)
        changes, critic_optimiser = self.optimiser.update(gradients, state.critic_optimiser)
        critics = optax.apply_updates(critics, changes)
        params = state.params | critics

        def actor_loss(own: tuple[Params, jax.Array]) -> tuple[jax.Array, jax.Array]:
            actions, log_probs = self.sample(params | {"actor": own[0]}, batch.observations, actor_key)
            values = jnp.minimum(*self._judge(params, batch.observations, actions))
            entropy = -log_probs.mean()
            # The temperature rises while the entropy is below minus the number of actions.
            pressure = own[1] * jax.lax.stop_gradient(entropy + self.network.action_count)
            return pressure - jnp.exp(state.log_temperature) * entropy - values.mean(), entropy

        own: Any = (params["actor"], state.log_temperature)
        gradients, entropy = jax.grad(actor_loss, has_aux=True)(own)
        changes, actor_optimiser = self.optimiser.update(gradients, state.actor_optimiser)
        actor, log_temperature = optax.apply_updates(own, changes)
        targets = optax.incremental_update(critics, state.targets, self.settings.tau)
        state = SacState(params | {"actor": actor}, targets, log_temperature, critic_optimiser, actor_optimiser)
        return state, SacMetrics(value_loss, entropy, jnp.exp(log_temperature))

    def _judge(self, params: Params, observations: jax.Array, actions: jax.Array) -> Any:
        return self.network.apply({"params": params}, observations, actions, method="judge")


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
