"""These Flax networks read frames, through three convolutions, a latent vector, and linear heads.

`FramePolicy` is PPO's, `PhasicPolicy` is PPG's, and `RainbowNetwork` is Rainbow's. None has a memory: they accept
`memory` and `ended` only because every `Network` does. The functions at the end make convolutions quick on a CPU.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ops.policies.distributions import Categorical
from ops.policies.flax_network import Outputs, dense
from resources.jax_runtime import jax_device

LATENT = 512  # values in the latent vector
CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, size, stride
START_TEMPERATURE = 0.07  # CLIP's, for the scores of a contrastive loss

VALUES_IN_A_PART = 1_500_000
MOST_PARTS = 4  # each is compiled on its own, since gradients in a compiled loop are many times slower


class Encoder(nn.Module):
    """An `Encoder` is the convolutional network of Mnih et al. (2015)."""

    frame_shape: tuple[int, ...]  # (H, H, C)

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        """Return the (N, LATENT) latents of N frames, which may be flattened, and are bytes or run from 0 to 1."""
        brightest = 255 if frames.dtype == jnp.uint8 else 1
        parts = [part / brightest for part in split_for_cache(frames.reshape(-1, *self.frame_shape))]
        for layer, (channels, size, stride) in enumerate(CONVOLUTIONS):
            kernel_shape = (size, size, parts[0].shape[-1], channels)
            kernel = self.param(f"kernel_{layer}", nn.initializers.orthogonal(2**0.5), kernel_shape)
            bias = self.param(f"bias_{layer}", nn.zeros, channels)
            parts = [nn.relu(convolve(part, kernel, stride) + bias) for part in parts]

        features = jnp.concatenate(parts)
        return nn.relu(dense(LATENT, "latent")(features.reshape(len(features), -1)))


class FramePolicy(nn.Module):
    """A `FramePolicy` has an actor and a critic that are linear heads on one latent."""

    action_count: int
    frame_shape: tuple[int, ...] | None  # None takes a frozen encoder's features as the latent
    is_frozen: bool = False  # its own encoder gets no gradients
    target_width: int = 0  # of the embeddings that the latent is projected to, for an alignment loss
    memory = 0
    distribution = Categorical()

    @nn.compact
    def __call__(self, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        """Return the outputs for N observations.

        With a `target_width`, their `extra` is the (N, target_width) projections and the log-scale of their scores.
        """
        latent = observations
        if self.frame_shape:
            latent = Encoder(self.frame_shape, name="encoder")(observations)
        if self.is_frozen:
            latent = jax.lax.stop_gradient(latent)

        extra = None
        if self.target_width:
            log_scale = self.param("log_scale", nn.initializers.constant(math.log(1 / START_TEMPERATURE)), ())
            projections = dense(self.target_width, "projection", 1.0)(latent)
            extra = (projections, log_scale)

        logits = dense(self.action_count, "actor", 0.01)(latent)
        values = dense(1, "critic", 1.0)(latent)[:, 0]
        return Outputs(logits, values, bonus_values=None, memory=None, latent=latent, extra=extra)


class PhasicPolicy(nn.Module):
    """A `PhasicPolicy` has one encoder for the policy, and another for the value."""

    action_count: int
    frame_shape: tuple[int, ...]
    memory = 0
    distribution = Categorical()

    @nn.compact
    def __call__(self, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        """Return the outputs for N frames. Their `extra` is the (N,) values of a head on the policy's encoder."""
        policy = FramePolicy(self.action_count, self.frame_shape, name="policy")(observations)
        value_latent = Encoder(self.frame_shape, name="value_encoder")(observations)
        values = dense(1, "critic", 1.0)(value_latent)[:, 0]
        return policy._replace(values=values, extra=policy.values)


class NoisyDense(nn.Module):
    """A `NoisyDense` is a linear layer with factorised noise of a learned scale (Fortunato et al., 2018)."""

    outputs: int
    noise: float  # the starting scale

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        """Return (..., outputs): with noise if the network was given a `noise` key, and otherwise the means."""
        inputs = features.shape[-1]
        starting_scale = nn.initializers.constant(self.noise / math.sqrt(inputs))
        kernel_scale = self.param("kernel_scale", starting_scale, (inputs, self.outputs))
        bias_scale = self.param("bias_scale", starting_scale, self.outputs)
        uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        means = nn.Dense(self.outputs, kernel_init=uniform)(features)
        if not self.has_rng("noise"):
            return means

        # A weight's noise is the product of one draw for its input and one for its output.
        draws = jax.random.normal(self.make_rng("noise"), (inputs + self.outputs,))
        input_noise, output_noise = jnp.split(jnp.sign(draws) * jnp.sqrt(jnp.abs(draws)), [inputs])
        return means + ((features * input_noise) @ kernel_scale + bias_scale) * output_noise


class RainbowNetwork(nn.Module):
    """A `RainbowNetwork` gives each action a distribution of returns, from noisy, duelling heads."""

    action_count: int
    frame_shape: tuple[int, ...]
    atoms: int  # returns that a distribution can take
    value_range: float  # they run from minus this to plus this
    noise: float
    memory = 0
    distribution = Categorical()

    def support(self) -> jax.Array:
        """Return the (atoms,) returns that a distribution can take."""
        return jnp.linspace(-self.value_range, self.value_range, self.atoms)

    @nn.compact
    def __call__(self, observations: jax.Array, memory: Any = None, ended: Any = None) -> Outputs:
        """Return the outputs for N frames.

        Their `logits` are the (N, actions) Q-values, and their `extra` is the (N, actions, atoms) log-probabilities.
        """
        latent = Encoder(self.frame_shape, name="encoder")(observations)

        def stream(name: str, heads: int) -> jax.Array:
            hidden = nn.relu(NoisyDense(256, self.noise, name=f"{name}_hidden")(latent))
            return NoisyDense(heads * self.atoms, self.noise, name=name)(hidden).reshape(-1, heads, self.atoms)

        advantages = stream("advantage", self.action_count)
        state_values = stream("value", 1)
        log_probs = nn.log_softmax(state_values + advantages - advantages.mean(axis=1, keepdims=True))
        q_values = jnp.exp(log_probs) @ self.support()
        return Outputs(q_values, q_values.max(axis=1), bonus_values=None, memory=None, latent=latent, extra=log_probs)


def split_for_cache(frames: jax.Array) -> list[jax.Array]:
    """Split a large batch of frames on a CPU, so that more of its gradient's work stays in the cache."""
    count = min(math.ceil(frames.size / VALUES_IN_A_PART), MOST_PARTS, len(frames))
    if count > 1 and jax_device().platform == "cpu":
        return jnp.array_split(frames, count)
    return [frames]


def convolve(frames: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Return the `plain_convolution` of (N, H, H, C) frames with a (K, K, C, O) kernel, whose stride divides K.

    On a CPU, the stride is first folded into the channels of both, which makes the gradient quick.
    """
    if jax_device().platform != "cpu":
        return plain_convolution(frames, kernel, stride)
    folded_frames = _fold(frames, stride)
    filters = kernel.transpose(3, 0, 1, 2)  # (O, K, K, C), like a batch of images
    folded_kernel = _fold(filters, stride).transpose(1, 2, 3, 0)
    return plain_convolution(folded_frames, folded_kernel)


def plain_convolution(frames: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """Convolve (N, H, W, C) frames with a (K, K, C, O) kernel, without padding."""
    return jax.lax.conv_general_dilated(
        frames, kernel, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _fold(images: jax.Array, stride: int) -> jax.Array:
    """Turn each square of `stride` pixels a side into one pixel, with the channels of all of them."""
    count = len(images)
    side = images.shape[1] // stride
    cropped = images[:, : side * stride, : side * stride]
    squares = cropped.reshape(count, side, stride, side, -1)
    return squares.transpose(0, 1, 3, 2, 4).reshape(count, side, side, -1)
