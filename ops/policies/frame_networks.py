"""Networks that read frames: three convolutions, a latent, and linear heads."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ops.policies.distributions import Categorical
from ops.policies.flax_network import Outputs, dense

# Unpadded convolutions, arranged so that their gradients are quick on a CPU.


VALUES_IN_A_PART = 1_500_000
MOST_PARTS = 4  # each is compiled on its own, since gradients in a compiled loop are many times slower


def in_parts(frames: jax.Array) -> list[jax.Array]:
    """On a CPU, a large batch is split so that more of its gradient's work stays in the cache."""
    count = min(math.ceil(frames.size / VALUES_IN_A_PART), MOST_PARTS, len(frames))
    return jnp.array_split(frames, count) if count > 1 and jax.default_backend() == "cpu" else [frames]


def convolve(frames: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """(N, H, H, C) and (K, K, C, O), where the stride divides K. On a CPU, it is folded into the channels."""
    if jax.default_backend() != "cpu":
        return plain_convolution(frames, kernel, stride)
    return plain_convolution(_fold(frames, stride), _fold(kernel.transpose(3, 0, 1, 2), stride).transpose(1, 2, 3, 0))


def plain_convolution(frames: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    return jax.lax.conv_general_dilated(
        frames, kernel, (stride,) * 2, "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _fold(images: jax.Array, stride: int) -> jax.Array:
    """Each square of `stride` pixels a side becomes one pixel."""
    count, side = len(images), images.shape[1] // stride
    blocks = images[:, : side * stride, : side * stride].reshape(count, side, stride, side, -1)
    return blocks.transpose(0, 1, 3, 2, 4).reshape(count, side, side, -1)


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
