"""Soft actor-critic's gradient step, with a learned temperature (Haarnoja et al., 2018)."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ops.algorithms.replay import Transition
from ops.algorithms.sac.settings import SacSettings
from ops.policies.flax_network import Params
from ops.policies.vector_networks import SacNetwork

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
