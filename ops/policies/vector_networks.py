"""Networks that read vectors. Each keeps its observation statistics among its weights, so they are saved together."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ops.policies.distributions import Categorical, Distribution, Gaussian
from ops.policies.flax_network import ActorCritic, Outputs

NORMALISER = "normaliser"
LOG_STD_RANGE = (-5, 2)


class Normaliser(nn.Module):
    @nn.compact
    def __call__(self, observations: jax.Array) -> jax.Array:
        size = observations.shape[-1:]
        mean = self.param("mean", nn.initializers.zeros, size)
        std = self.param("std", nn.initializers.ones, size)
        return jax.lax.stop_gradient((observations - mean) / std).clip(-10, 10)


class Perceptron(nn.Module):
    width: int
    depth: int
    outputs: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        start = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        for _ in range(self.depth):
            features = nn.relu(nn.Dense(self.width, kernel_init=start)(features))
        return nn.Dense(self.outputs, kernel_init=start)(features)


class VectorPolicy(nn.Module):
    """PPO's usual towers. Continuous actions are Gaussian, with a spread that doesn't depend on the state."""

    action_count: int
    width: int
    depth: int
    is_continuous: bool
    memory = 0
    frame_shape = None

    @property
    def distribution(self) -> Distribution:
        return Gaussian() if self.is_continuous else Categorical()

    @nn.compact
    def __call__(self, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        towers = ActorCritic(self.action_count, self.width, self.depth, name="towers")
        outputs = towers(Normaliser(name=NORMALISER)(observations))
        if not self.is_continuous:
            return outputs
        log_std = self.param("log_std", nn.initializers.constant(-0.5), (self.action_count,))
        return outputs._replace(logits=jnp.concatenate(jnp.broadcast_arrays(outputs.logits, log_std), axis=-1))


class SacNetwork(nn.Module):
    """An action is the tanh of a Gaussian. Its `values` are the critics' lower estimate for the greedy action."""

    action_count: int
    width: int
    depth: int
    memory = 0
    distribution = Gaussian()

    def setup(self) -> None:
        self.normaliser = Normaliser()
        self.actor = Perceptron(self.width, self.depth, 2 * self.action_count)
        self.first_critic, self.second_critic = (Perceptron(self.width, self.depth, 1) for _ in range(2))

    def __call__(self, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        outputs = self.act(observations)
        greedy = jnp.tanh(outputs[..., : self.action_count])
        return Outputs(outputs, jnp.minimum(*self.judge(observations, greedy)), None, None)

    def act(self, observations: jax.Array) -> jax.Array:
        mean, log_std = jnp.split(self.actor(self.normaliser(observations)), 2, axis=-1)
        return jnp.concatenate([mean, log_std.clip(*LOG_STD_RANGE)], axis=-1)

    def judge(self, observations: jax.Array, actions: jax.Array) -> tuple[jax.Array, jax.Array]:
        inputs = jnp.concatenate([self.normaliser(observations), actions], axis=-1)
        return self.first_critic(inputs)[..., 0], self.second_critic(inputs)[..., 0]


class StepScorer(nn.Module):
    """A number for each observation and action."""

    choices: int  # 0 for continuous actions
    width: int
    depth: int

    @nn.compact
    def __call__(self, observations: jax.Array, actions: jax.Array) -> jax.Array:
        taken = jax.nn.one_hot(actions, self.choices) if self.choices else actions.clip(-1, 1)
        inputs = jnp.concatenate([Normaliser(name=NORMALISER)(observations), taken], axis=-1)
        return Perceptron(self.width, self.depth, 1)(inputs)[..., 0]
