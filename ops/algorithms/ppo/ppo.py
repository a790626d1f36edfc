"""The one PPO update. It knows rollouts, and nothing of where they came from."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ops.algorithms.gradients import Learning, descend
from ops.algorithms.ppo.devices import Devices
from ops.algorithms.ppo.rollout import Rollout, estimate_advantages, estimate_bonus_advantages
from ops.algorithms.ppo.settings import UpdateSettings
from ops.policies.flax_network import Outputs, Params, forward
from ops.policies.sparsity import can_narrow, columns_to_train, narrow, widen


class Minibatch(NamedTuple):
    """Rows are steps. With memory they are worlds, each with all its steps in order."""

    observations: jax.Array
    actions: jax.Array
    log_probs: jax.Array
    values: jax.Array
    advantages: jax.Array
    bonus_values: Any = None
    bonus_advantages: Any = None
    ended: Any = None
    memory: Any = None
    targets: Any = None


class Metrics(NamedTuple):
    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    approx_kl: jax.Array
    clipped_share: jax.Array
    auxiliary_loss: Any = None


class Auxiliary(Protocol):
    """A further term of the loss."""

    @property
    def weight(self) -> float: ...

    def loss(self, outputs: Outputs, targets: Any, /) -> jax.Array: ...


@dataclass(frozen=True)
class PpoUpdate:
    network: Any  # a Flax module that is a `Network`, with a `frame_shape`
    settings: UpdateSettings
    devices: Devices = field(default_factory=Devices)
    auxiliary: Auxiliary | None = None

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
        if self.network.frame_shape:
            return descend(self, learning, *self._minibatches(rollout, key), is_stepwise=True)
        columns = columns_to_train(learning.optimiser, rollout.observations) if can_narrow(self.network) else None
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
        return descend(self, learning, *self._minibatches(rollout, key))

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def _minibatches(self, rollout: Rollout, key: jax.Array) -> tuple[Minibatch, jax.Array]:
        """All rows, and which of them each gradient step takes."""
        s, rows = self.settings, self.rows(rollout)
        shuffle = jax.vmap(lambda key: jax.random.permutation(key, len(rows.actions)))
        return rows, shuffle(jax.random.split(key, s.epochs)).reshape(s.epochs * s.minibatches, -1)

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def rows(self, rollout: Rollout) -> Minibatch:
        s, bonus_advantages = self.settings, None
        if rollout.bonus_values is not None:
            bonus_advantages = estimate_bonus_advantages(rollout, s.gamma, s.gae_lambda)
        elif rollout.bonuses is not None:
            rollout = rollout._replace(rewards=rollout.rewards + rollout.bonuses)
        advantages = estimate_advantages(rollout, s.gamma, s.gae_lambda)
        played = (rollout.observations, rollout.actions, rollout.log_probs, rollout.values)
        rows = self.devices.copy(
            Minibatch(*played, advantages, rollout.bonus_values, bonus_advantages, targets=rollout.targets)
        )
        if self.network.memory:
            rows = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), rows._replace(ended=rollout.ended))
            return rows._replace(memory=rollout.memory)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), rows)

    def gradients(self, params: Params, batch: Minibatch) -> tuple[Params, Metrics]:
        return jax.grad(self.loss, has_aux=True)(params, self.devices.split(batch))

    def loss(self, params: Params, batch: Minibatch) -> tuple[jax.Array, Metrics]:
        s, distribution = self.settings, self.network.distribution
        outputs = forward(self.network, params, batch.observations, batch.memory, batch.ended)
        logits, values, bonus_values = outputs.logits, outputs.values, outputs.bonus_values

        advantages = batch.advantages
        value_loss = self._value_loss(values, batch.values, batch.advantages)
        if bonus_values is not None:
            advantages += batch.bonus_advantages
            value_loss += self._value_loss(bonus_values, batch.bonus_values, batch.bonus_advantages)

        log_ratio = distribution.log_prob(logits, batch.actions) - batch.log_probs
        ratio = jnp.exp(log_ratio)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        policy_loss = -jnp.minimum(ratio * advantages, ratio.clip(1 - s.clip, 1 + s.clip) * advantages).mean()

        entropy = distribution.entropy(logits).mean()
        metrics = Metrics(
            policy_loss=policy_loss,
            value_loss=value_loss,
            entropy=entropy,
            approx_kl=(ratio - 1 - log_ratio).mean(),
            clipped_share=(jnp.abs(ratio - 1) > s.clip).mean(),
        )
        loss = policy_loss + s.value_weight * value_loss - s.entropy_weight * entropy
        if self.auxiliary:
            metrics = metrics._replace(auxiliary_loss=self.auxiliary.loss(outputs, batch.targets))
            loss += self.auxiliary.weight * metrics.auxiliary_loss
        return loss, metrics

    def _value_loss(self, values: jax.Array, old_values: jax.Array, advantages: jax.Array) -> jax.Array:
        targets, clip = old_values + advantages, self.settings.clip
        clipped = old_values + (values - old_values).clip(-clip, clip)
        return 0.5 * jnp.maximum((values - targets) ** 2, (clipped - targets) ** 2).mean()
