"""Unpadded convolutions, arranged so that their gradients are quick on a CPU."""

import math

import jax
import jax.numpy as jnp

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
