"""What an actor's outputs mean: a choice among actions, or continuous ones."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp


def log_prob_of(logits: jax.Array, actions: jax.Array) -> jax.Array:
    return jnp.take_along_axis(jax.nn.log_softmax(logits), actions[..., None], axis=-1)[..., 0]


@dataclass(frozen=True)
class Categorical:
    def sample(self, key: jax.Array, logits: jax.Array) -> jax.Array:
        return jax.random.categorical(key, logits)

    def log_prob(self, logits: jax.Array, actions: jax.Array) -> jax.Array:
        return log_prob_of(logits, actions)

    def entropy(self, logits: jax.Array) -> jax.Array:
        return -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(axis=-1)


@dataclass(frozen=True)
class Gaussian:
    """The outputs are each action's mean, then the logarithm of each one's standard deviation."""

    def sample(self, key: jax.Array, outputs: jax.Array) -> jax.Array:
        mean, log_std = jnp.split(outputs, 2, axis=-1)
        return mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape)

    def log_prob(self, outputs: jax.Array, actions: jax.Array) -> jax.Array:
        mean, log_std = jnp.split(outputs, 2, axis=-1)
        return (-0.5 * ((actions - mean) * jnp.exp(-log_std)) ** 2 - log_std - 0.5 * math.log(math.tau)).sum(axis=-1)

    def entropy(self, outputs: jax.Array) -> jax.Array:
        return (jnp.split(outputs, 2, axis=-1)[1] + 0.5 * math.log(math.tau * math.e)).sum(axis=-1)


Distribution = Categorical | Gaussian
