"""A distribution says what an actor's outputs mean: a choice among actions, or continuous ones."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp


def log_prob_of(logits: jax.Array, actions: jax.Array) -> jax.Array:
    """Return the (...) log-probabilities of (...) actions, under (..., actions) logits."""
    return jnp.take_along_axis(jax.nn.log_softmax(logits), actions[..., None], axis=-1)[..., 0]


@dataclass(frozen=True)
class Categorical:
    """A `Categorical` chooses one action, by (..., actions) logits."""

    def sample(self, key: jax.Array, logits: jax.Array) -> jax.Array:
        """Draw (...) actions."""
        return jax.random.categorical(key, logits)

    def log_prob(self, logits: jax.Array, actions: jax.Array) -> jax.Array:
        """Return the (...) log-probabilities of these actions."""
        return log_prob_of(logits, actions)

    def entropy(self, logits: jax.Array) -> jax.Array:
        """Return the (...) entropies, in nats."""
        return -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(axis=-1)


@dataclass(frozen=True)
class Gaussian:
    """A `Gaussian` draws independent continuous actions.

    Its outputs are (..., 2 * actions): each action's mean, and then the logarithm of each one's standard deviation.
    """

    def sample(self, key: jax.Array, outputs: jax.Array) -> jax.Array:
        """Draw (..., actions) values."""
        mean, log_std = jnp.split(outputs, 2, axis=-1)
        return mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape)

    def log_prob(self, outputs: jax.Array, actions: jax.Array) -> jax.Array:
        """Return the (...) log-densities of these (..., actions) values."""
        mean, log_std = jnp.split(outputs, 2, axis=-1)
        standardised = (actions - mean) * jnp.exp(-log_std)
        return (-0.5 * standardised**2 - log_std - 0.5 * math.log(2 * math.pi)).sum(axis=-1)

    def entropy(self, outputs: jax.Array) -> jax.Array:
        """Return the (...) entropies, in nats."""
        _, log_std = jnp.split(outputs, 2, axis=-1)
        return (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(axis=-1)


Distribution = Categorical | Gaussian
