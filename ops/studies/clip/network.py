"""The study's networks: three convolutions, a latent, and linear heads."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ops.policies.convolution import convolve, in_parts
from ops.policies.distributions import Categorical
from ops.policies.flax_layers import dense
from ops.policies.flax_network import Outputs

LATENT = 512
CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, size, stride


class Encoder(nn.Module):
    """Mnih et al.'s (2015). It takes frames as bytes, or from 0 to 1."""

    frame_shape: tuple[int, ...]

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        brightest = 255 if frames.dtype == jnp.uint8 else 1
        parts = [part / brightest for part in in_parts(frames.reshape(-1, *self.frame_shape))]
        for layer, (channels, size, stride) in enumerate(CONVOLUTIONS):
            shape = (size, size, parts[0].shape[-1], channels)
            kernel = self.param(f"kernel_{layer}", nn.initializers.orthogonal(2**0.5), shape)
            bias = self.param(f"bias_{layer}", nn.zeros, channels)
            parts = [nn.relu(convolve(part, kernel, stride) + bias) for part in parts]
        features = jnp.concatenate(parts)
        return nn.relu(dense(LATENT, "latent")(features.reshape(len(features), -1)))


class FramePolicy(nn.Module):
    action_count: int
    frame_shape: tuple[int, ...] | None  # None takes a frozen encoder's features as the latent
    is_frozen: bool = False
    target_width: int = 0  # of the embeddings that the latent is projected to
    memory = 0
    distribution = Categorical()

    @nn.compact
    def __call__(self, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        latent = Encoder(self.frame_shape, name="encoder")(observations) if self.frame_shape else observations
        latent = jax.lax.stop_gradient(latent) if self.is_frozen else latent
        extra = None
        if self.target_width:
            log_scale = self.param("log_scale", nn.initializers.constant(math.log(1 / 0.07)), ())
            extra = (dense(self.target_width, "projection", 1.0)(latent), log_scale)
        logits = dense(self.action_count, "actor", 0.01)(latent)
        values = dense(1, "critic", 1.0)(latent)[:, 0]
        return Outputs(logits, values, None, None, latent, extra)


class PhasicPolicy(nn.Module):
    """The policy and the value have an encoder each. The policy's own value head is its `extra`."""

    action_count: int
    frame_shape: tuple[int, ...]
    memory = 0
    distribution = Categorical()

    @nn.compact
    def __call__(self, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        policy = FramePolicy(self.action_count, self.frame_shape, name="policy")(observations)
        values = dense(1, "critic", 1.0)(Encoder(self.frame_shape, name="value_encoder")(observations))[:, 0]
        return policy._replace(values=values, extra=policy.values)
