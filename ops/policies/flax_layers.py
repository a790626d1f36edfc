"""The parts that PPO's variants add to its network: frames, memory, and the fusion of a hidden state."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ops.policies.settings import CLOSED_GATE, LAYER_NORM_EPSILON, Fusion

POOL = 3


def dense(width: int, name: str, scale: float = 2**0.5) -> nn.Dense:
    return nn.Dense(width, kernel_init=nn.initializers.orthogonal(scale), name=name)


class FrameEncoder(nn.Module):
    """Craftax's usual one, for flattened frames. Its features are in torch's order, by channel."""

    shape: tuple[int, ...]

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        features = frames.reshape(-1, *self.shape)
        for block in range(3):
            features = nn.relu(_max_pool(nn.Conv(32, (5, 5), name=f"block_{block}")(features)))
        return features.transpose(0, 3, 1, 2).reshape(*frames.shape[:-1], -1)


def _max_pool(features: jax.Array) -> jax.Array:
    """As `nn.max_pool`, whose gradient is slow on a CPU."""
    count, rows, cols, channels = features.shape
    rows, cols = rows // POOL, cols // POOL
    return features[:, : rows * POOL, : cols * POOL].reshape(count, rows, POOL, cols, POOL, channels).max(axis=(2, 4))


class Gru(nn.Module):
    """Unlike Flax's cell, it projects the inputs of all steps in one product, outside the loop."""

    units: int

    @nn.compact
    def __call__(
        self, features: jax.Array, memory: jax.Array | None, ended: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The state at each step, and after the last. It clears after a step that `ended` an episode."""
        inputs = dense(3 * self.units, "inputs", 1.0)(features)
        kernel = self.param("kernel", nn.initializers.orthogonal(), (self.units, 3 * self.units))
        bias = self.param("bias", nn.initializers.zeros, (3 * self.units,))

        def step(memory: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            seen = jnp.split(now[0], 3, axis=-1)
            held = jnp.split(memory @ kernel + bias, 3, axis=-1)
            reset = nn.sigmoid(seen[0] + held[0])
            keep = nn.sigmoid(seen[1] + held[1])
            state = keep * memory + (1 - keep) * nn.tanh(seen[2] + reset * held[2])
            return jnp.where(now[1][:, None], 0, state), state

        memory = jnp.zeros((len(features), self.units)) if memory is None else memory
        if ended is None:
            return step(memory, (inputs, jnp.zeros(len(features), bool)))
        memory, states = jax.lax.scan(step, memory, (inputs.swapaxes(0, 1), ended.T))
        return states.swapaxes(0, 1), memory


def fuse(tower: nn.Module, fusion: Fusion, features: jax.Array, labels: jax.Array) -> jax.Array:
    """Its weights belong to `tower`. It mirrors `ops.policies.torch_network.Tower`."""
    if fusion == "concat_raw":
        return jnp.concatenate([features, labels], axis=-1)
    projection = dense(features.shape[-1], "label")
    if fusion == "dual_concat":
        return jnp.concatenate([features, nn.tanh(projection(labels))], axis=-1)
    gate = nn.sigmoid(tower.param("gate", nn.initializers.constant(CLOSED_GATE), (1,)))
    gated = gate * nn.tanh(projection(nn.LayerNorm(LAYER_NORM_EPSILON, name="label_norm")(labels)))
    return jnp.concatenate([features, gated], axis=-1) if fusion == "gated_proj" else features + gated
