"""Rainbow (Hessel et al., 2018): double, duelling, distributional and noisy. `replay` has its other two parts."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from ops.algorithms.gradients import Learning
from ops.algorithms.replay import Transition
from ops.policies.distributions import Categorical
from ops.policies.flax_network import Outputs, Params
from ops.studies.clip.network import Encoder


class NoisyDense(nn.Module):
    """With factorised noise, if it is given a `noise` key, and otherwise with its means."""

    outputs: int
    noise: float

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        inputs = features.shape[-1]
        spread = nn.initializers.constant(self.noise / math.sqrt(inputs))
        kernel_scale = self.param("kernel_scale", spread, (inputs, self.outputs))
        bias_scale = self.param("bias_scale", spread, self.outputs)
        uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        means = nn.Dense(self.outputs, kernel_init=uniform)(features)
        if not self.has_rng("noise"):
            return means
        draws = jax.random.normal(self.make_rng("noise"), (inputs + self.outputs,))
        into, out = jnp.split(jnp.sign(draws) * jnp.sqrt(jnp.abs(draws)), [inputs])
        return means + ((features * into) @ kernel_scale + bias_scale) * out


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
        keys = jax.random.split(key, 3)
        rows = jnp.arange(len(batch.actions))
        network = self.network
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
