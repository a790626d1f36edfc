"""PPO's network: separate tanh towers for the actor and the critic."""

from typing import Any

import flax.linen as nn
import jax

Params = Any


class Tower(nn.Module):
    width: int
    depth: int
    outputs: int
    output_scale: float

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        for layer in range(self.depth):
            dense = nn.Dense(self.width, kernel_init=nn.initializers.orthogonal(2**0.5), name=f"hidden_{layer}")
            features = nn.tanh(dense(features))
        output = nn.Dense(self.outputs, kernel_init=nn.initializers.orthogonal(self.output_scale), name="output")
        return output(features)


class ActorCritic(nn.Module):
    action_count: int
    width: int
    depth: int

    def setup(self) -> None:
        self.actor = Tower(self.width, self.depth, self.action_count, output_scale=0.01)
        self.critic = Tower(self.width, self.depth, 1, output_scale=1.0)

    def __call__(self, observations: jax.Array) -> tuple[jax.Array, jax.Array]:
        """(..., observation_size) -> logits (..., actions) and values (...)."""
        return self.actor(observations), self.critic(observations)[..., 0]


def forward(network: ActorCritic, params: Params, observations: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`network.apply`, typed. Under jit, a tower whose output is unused is not computed."""
    outputs: Any = network.apply({"params": params}, observations)
    return outputs


def log_prob_of(logits: jax.Array, actions: jax.Array) -> jax.Array:
    return jax.numpy.take_along_axis(jax.nn.log_softmax(logits), actions[..., None], axis=-1)[..., 0]
