"""Rainbow (Hessel et al., 2018): double, duelling, distributional and noisy. `trainer` adds its replay."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ops.algorithms.replay import Transition
from ops.algorithms.train_state import TrainState
from ops.policies.flax_network import Params
from ops.policies.frame_networks import RainbowNetwork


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
    def start(self, key: jax.Array, observations: jax.Array) -> TrainState:
        params = self.network.init(key, observations)["params"]
        return TrainState(params, self.optimiser.init(params))

    @functools.partial(jax.jit, static_argnums=0)
    def noisily(self, params: Params, observations: jax.Array, key: jax.Array) -> Any:
        return self.network.apply({"params": params}, observations, rngs={"noise": key})

    def losses(self, params: Params, target: Params, batch: Transition, key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, 3)
        rows = jnp.arange(len(batch.actions))
        network = self.network
        # The online network chooses, and the target values its choice.
        best = self.noisily(params, batch.next_observations, keys[0]).logits.argmax(axis=1)
        later = jnp.exp(self.noisily(target, batch.next_observations, keys[1]).extra[rows, best])
        support = jnp.linspace(-network.value_range, network.value_range, network.atoms)
        wanted = project(later, batch.rewards, batch.discounts, support)
        return -(wanted * self.noisily(params, batch.observations, keys[2]).extra[rows, batch.actions]).sum(axis=1)

    def loss(self, params: Params, given: tuple[Params, Transition, jax.Array, Any]) -> tuple[jax.Array, jax.Array]:
        target, batch, weights, key = given
        losses = self.losses(params, target, batch, key)
        return (weights * losses).mean(), losses
