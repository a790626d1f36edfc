"""An unpadded convolution whose weight gradient is quick on a CPU, where XLA's own takes most of an update.

A stride is folded into the channels. The rest is matrix products on the patches of a few frames, which stay in cache.
"""

import math

import jax
import jax.numpy as jnp

FRAMES_AT_ONCE = 4


def convolve(frames: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """(N, H, H, C) and (K, K, C, O), where the stride divides K."""
    return (_folded if jax.default_backend() == "cpu" else plain_convolution)(frames, kernel, stride)


def plain_convolution(frames: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    return jax.lax.conv_general_dilated(
        frames, kernel, (stride,) * 2, "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _folded(frames: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    def fold(images: jax.Array) -> jax.Array:
        count, side = len(images), images.shape[1] // stride
        blocks = images[:, : side * stride, : side * stride].reshape(count, side, stride, side, -1)
        return blocks.transpose(0, 1, 3, 2, 4).reshape(count, side, side, -1)

    return _by_patches(fold(frames), fold(kernel.transpose(3, 0, 1, 2)).transpose(1, 2, 3, 0))


def _patches(frames: jax.Array, size: int) -> jax.Array:
    side = frames.shape[1] - size + 1
    shifted = [frames[:, row : row + side, col : col + side] for row in range(size) for col in range(size)]
    return jnp.concatenate(shifted, axis=-1).reshape(-1, size * size * frames.shape[-1])


def _in_groups(rows: jax.Array) -> jax.Array:
    return rows.reshape(-1, math.gcd(len(rows), FRAMES_AT_ONCE), *rows.shape[1:])


@jax.custom_vjp
def _by_patches(frames: jax.Array, kernel: jax.Array) -> jax.Array:
    side = frames.shape[1] - len(kernel) + 1
    matrix = kernel.reshape(-1, kernel.shape[-1])
    products = jax.lax.map(lambda group: _patches(group, len(kernel)) @ matrix, _in_groups(frames))
    return products.reshape(len(frames), side, side, -1)


def _backward(inputs: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    (frames, kernel), outputs = inputs, gradient.shape[-1]

    def add(total: jax.Array, group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        # The barrier keeps the transposition out of the product, which would then take a slower path.
        turned = jax.lax.optimization_barrier(group[1].reshape(-1, outputs).T)
        return total + turned @ _patches(group[0], len(kernel)), None

    total, _ = jax.lax.scan(
        add, jnp.zeros((outputs, kernel.size // outputs)), (_in_groups(frames), _in_groups(gradient))
    )
    [of_frames] = jax.linear_transpose(lambda frames: plain_convolution(frames, kernel), frames)(gradient)
    return of_frames, total.T.reshape(kernel.shape)


_by_patches.defvjp(lambda frames, kernel: (_by_patches(frames, kernel), (frames, kernel)), _backward)
