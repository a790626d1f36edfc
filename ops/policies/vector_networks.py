"""These Flax networks read vectors: `VectorPolicy` for PPO, `SacNetwork` for SAC, and `StepScorer` for rewards.

Each keeps its observations' statistics among its weights, so that they are saved together. The two policies accept
`memory` and `ended` only because every `Network` does.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ops.policies.distributions import Categorical, Distribution, Gaussian
from ops.policies.flax_network import ActorCritic, Outputs

NORMALISER = "normaliser"  # the key of the statistics, among a network's parameters
LOG_STD_RANGE = (-5, 2)  # of SAC's actions


class Normaliser(nn.Module):
    """A `Normaliser` standardises observations. Its `mean` and `std` are set from outside, and never trained."""

    @nn.compact
    def __call__(self, observations: jax.Array) -> jax.Array:
        """Return (..., size) observations in standard deviations from their mean, up to 10."""
        shape = observations.shape[-1:]
        mean = self.param("mean", nn.initializers.zeros, shape)
        std = self.param("std", nn.initializers.ones, shape)
        return jax.lax.stop_gradient((observations - mean) / std).clip(-10, 10)


class Perceptron(nn.Module):
    """A `Perceptron` has `depth` ReLU layers and a linear output."""

    width: int
    depth: int
    outputs: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        """Return (..., outputs) for (..., size) features."""
        like_torch = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        for _ in range(self.depth):
            features = nn.relu(nn.Dense(self.width, kernel_init=like_torch)(features))
        return nn.Dense(self.outputs, kernel_init=like_torch)(features)


class VectorPolicy(nn.Module):
    """A `VectorPolicy` is PPO's usual towers on normalised observations, for discrete or continuous actions."""

    action_count: int
    width: int
    depth: int
    is_continuous: bool
    memory = 0
    frame_shape = None

    @property
    def distribution(self) -> Distribution:
        """Continuous actions are Gaussian, with a spread that doesn't depend on the state."""
        return Gaussian() if self.is_continuous else Categorical()

    @nn.compact
    def __call__(self, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        """Return the outputs for (..., size) observations. Continuous `logits` are the means, then the log-spreads."""
        towers = ActorCritic(self.action_count, self.width, self.depth, name="towers")
        outputs = towers(Normaliser(name=NORMALISER)(observations))
        if not self.is_continuous:
            return outputs

        log_std = self.param("log_std", nn.initializers.constant(-0.5), (self.action_count,))
        means_and_log_stds = jnp.broadcast_arrays(outputs.logits, log_std)
        return outputs._replace(logits=jnp.concatenate(means_and_log_stds, axis=-1))


class SacNetwork(nn.Module):
    """A `SacNetwork` has an actor, whose action is the tanh of a Gaussian, and two critics of an action."""

    action_count: int
    width: int
    depth: int
    memory = 0
    distribution = Gaussian()

    def setup(self) -> None:
        """Make the actor, the two critics, and the normaliser that they share."""
        self.normaliser = Normaliser()
        self.actor = Perceptron(self.width, self.depth, 2 * self.action_count)
        self.first_critic = Perceptron(self.width, self.depth, 1)
        self.second_critic = Perceptron(self.width, self.depth, 1)

    def __call__(self, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        """Return the actor's Gaussian as `logits`, and the lower critic's value of the greedy action as `values`."""
        gaussian = self.act(observations)
        greedy_actions = jnp.tanh(gaussian[..., : self.action_count])
        values = jnp.minimum(*self.q_values(observations, greedy_actions))
        return Outputs(gaussian, values, bonus_values=None, memory=None)

    def act(self, observations: jax.Array) -> jax.Array:
        """Return the Gaussian before the tanh, as (..., 2 * action_count): its means, and then its log-spreads."""
        mean, log_std = jnp.split(self.actor(self.normaliser(observations)), 2, axis=-1)
        return jnp.concatenate([mean, log_std.clip(*LOG_STD_RANGE)], axis=-1)

    def q_values(self, observations: jax.Array, actions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return each critic's (...) Q-values of (..., action_count) actions."""
        inputs = jnp.concatenate([self.normaliser(observations), actions], axis=-1)
        return self.first_critic(inputs)[..., 0], self.second_critic(inputs)[..., 0]


class StepScorer(nn.Module):
    """A `StepScorer` gives one number for an observation and an action, as a reward model or a discriminator does."""

    choices: int  # of a discrete action; 0 for continuous actions
    width: int
    depth: int

    @nn.compact
    def __call__(self, observations: jax.Array, actions: jax.Array) -> jax.Array:
        """Return the (...) scores of (..., size) observations with their actions."""
        action_features = jax.nn.one_hot(actions, self.choices) if self.choices else actions.clip(-1, 1)
        inputs = jnp.concatenate([Normaliser(name=NORMALISER)(observations), action_features], axis=-1)
        return Perceptron(self.width, self.depth, 1)(inputs)[..., 0]
