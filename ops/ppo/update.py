"""The one PPO update. It knows rollouts, and nothing of where they came from."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ops.ppo.devices import Devices
from ops.ppo.network import ActorCritic, Params, forward, log_prob_of
from ops.ppo.rollout import Rollout, estimate_advantages
from ops.ppo.settings import PpoSettings
from ops.ppo.sparsity import columns_to_train, narrow, widen


class Learning(NamedTuple):
    params: Params
    optimiser: optax.OptState


class Minibatch(NamedTuple):
    observations: jax.Array
    actions: jax.Array
    log_probs: jax.Array
    values: jax.Array
    advantages: jax.Array


class Metrics(NamedTuple):
    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    approx_kl: jax.Array
    clipped_share: jax.Array


@dataclass(frozen=True)
class PpoUpdate:
    network: ActorCritic
    settings: PpoSettings
    devices: Devices = field(default_factory=Devices)

    @property
    def optimiser(self) -> optax.GradientTransformation:
        s = self.settings
        gradient_steps = float(s.updates * s.epochs * s.minibatches)
        rate = optax.linear_schedule(s.learning_rate, 0, gradient_steps) if s.anneal else s.learning_rate
        return optax.chain(optax.clip_by_global_norm(s.max_grad_norm), optax.adam(rate, eps=1e-5))

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, key: jax.Array, observations: jax.Array) -> Learning:
        params = self.network.init(key, observations)["params"]
        return Learning(params, self.optimiser.init(params))

    def update(self, learning: Learning, rollout: Rollout, key: ArrayLike) -> tuple[Learning, Metrics]:
        columns = columns_to_train(learning.optimiser, rollout.observations)
        if columns is None:
            return self.update_densely(learning, rollout, key)
        return self._update_columns(learning, rollout, key, columns)

    @functools.partial(jax.jit, static_argnums=0)
    def _update_columns(
        self, learning: Learning, rollout: Rollout, key: jax.Array, columns: jax.Array
    ) -> tuple[Learning, Metrics]:
        rollout = rollout._replace(observations=rollout.observations[..., columns])
        narrowed, metrics = self.update_densely(narrow(learning, columns), rollout, key)
        return widen(narrowed, learning, columns), metrics

    @functools.partial(jax.jit, static_argnums=0)
    def update_densely(self, learning: Learning, rollout: Rollout, key: jax.Array) -> tuple[Learning, Metrics]:
        s = self.settings
        advantages = estimate_advantages(rollout, s.gamma, s.gae_lambda)
        steps = Minibatch(rollout.observations, rollout.actions, rollout.log_probs, rollout.values, advantages)
        steps = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), self.devices.copy(steps))

        def descend(learning: Learning, rows: jax.Array) -> tuple[Learning, Metrics]:
            batch = self.devices.split(jax.tree.map(lambda leaf: leaf[rows], steps))
            gradients, metrics = jax.grad(self.loss, has_aux=True)(learning.params, batch)
            changes, optimiser = self.optimiser.update(gradients, learning.optimiser)
            return Learning(optax.apply_updates(learning.params, changes), optimiser), metrics

        shuffle = jax.vmap(lambda key: jax.random.permutation(key, len(steps.actions)))
        order = shuffle(jax.random.split(key, s.epochs)).reshape(s.epochs * s.minibatches, -1)
        learning, metrics = jax.lax.scan(descend, learning, order)
        return learning, jax.tree.map(jnp.mean, metrics)

    def loss(self, params: Params, batch: Minibatch) -> tuple[jax.Array, Metrics]:
        s = self.settings
        logits, values = forward(self.network, params, batch.observations)

        log_ratio = log_prob_of(logits, batch.actions) - batch.log_probs
        ratio = jnp.exp(log_ratio)
        advantages = (batch.advantages - batch.advantages.mean()) / (batch.advantages.std() + 1e-8)
        policy_loss = -jnp.minimum(ratio * advantages, ratio.clip(1 - s.clip, 1 + s.clip) * advantages).mean()

        targets = batch.values + batch.advantages
        clipped_values = batch.values + (values - batch.values).clip(-s.clip, s.clip)
        value_loss = 0.5 * jnp.maximum((values - targets) ** 2, (clipped_values - targets) ** 2).mean()

        entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(axis=-1).mean()
        metrics = Metrics(
            policy_loss=policy_loss,
            value_loss=value_loss,
            entropy=entropy,
            approx_kl=(ratio - 1 - log_ratio).mean(),
            clipped_share=(jnp.abs(ratio - 1) > s.clip).mean(),
        )
        return policy_loss + s.value_weight * value_loss - s.entropy_weight * entropy, metrics
