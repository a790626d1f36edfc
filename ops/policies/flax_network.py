"""PPO's network: separate tanh towers for the actor and the critic, with the parts that its variants add."""

from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp

from ops.policies.distributions import Categorical, Distribution
from ops.policies.settings import CLOSED_GATE, LAYER_NORM_EPSILON, Fusion

# The parts that PPO's variants add to its network: frames, memory, and the fusion of a hidden state.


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


Params = Any


class Outputs(NamedTuple):
    logits: jax.Array  # (..., actions)
    values: jax.Array
    bonus_values: Any  # like `values`, or None
    memory: Any  # (worlds, units) after the last observation, or None
    latent: Any = None  # where the heads share one
    extra: Any = None  # for an auxiliary loss


class Network(Protocol):
    """What a collector asks of one. `ActorCritic` is the usual one."""

    @property
    def memory(self) -> int: ...

    @property
    def distribution(self) -> Distribution: ...

    def apply(self, variables: Any, observations: jax.Array, memory: Any, ended: Any, /) -> Any: ...


class Tower(nn.Module):
    width: int
    layers: range  # by the numbers in their names
    outputs: int
    output_scale: float
    frame_shape: tuple[int, ...] | None
    fusion: Fusion

    @nn.compact
    def __call__(self, features: jax.Array, labels: jax.Array | None) -> jax.Array:
        if self.frame_shape:
            features = FrameEncoder(self.frame_shape, name="frames")(features)
        for layer in self.layers:
            features = nn.tanh(dense(self.width, f"hidden_{layer}")(features))
            if layer == 0 and labels is not None:
                features = fuse(self, self.fusion, features, labels)
        return dense(self.outputs, "output", self.output_scale)(features)


class ActorCritic(nn.Module):
    """Without memory or shared frames, this is the offline learner's network, so its weights can cross over."""

    action_count: int
    width: int
    depth: int
    frame_shape: tuple[int, ...] | None = None
    shares_frames: bool = False  # one encoder for both towers, at half the cost
    memory: int = 0  # units of a GRU, which follows a first layer that the towers share
    has_bonus_values: bool = False
    label_width: int = 0  # each observation ends with a raw label this wide
    fusion: Fusion = "dual_concat"
    distribution = Categorical()

    @nn.compact
    def __call__(self, features: jax.Array, memory: jax.Array | None = None, ended: jax.Array | None = None) -> Outputs:
        """(..., size). With memory: one step as (worlds, size), or (worlds, steps, size) with `ended`."""
        labels = None
        if self.label_width:
            features, labels = features[..., : -self.label_width], self._normalised(features[..., -self.label_width :])
        if self.frame_shape and self.shares_frames:
            features = FrameEncoder(self.frame_shape, name="frames")(features)
        if self.memory:
            features = nn.tanh(dense(self.width, "hidden_0")(features))
            remembered, memory = Gru(self.memory, name="memory")(features, memory, ended)
            features = jnp.concatenate([features, remembered], axis=-1)

        layers = range(bool(self.memory), self.depth)
        own_frames = None if self.shares_frames else self.frame_shape
        actor = Tower(self.width, layers, self.action_count, 0.01, own_frames, self.fusion, name="actor")
        critic = Tower(self.width, layers, 1 + self.has_bonus_values, 1.0, own_frames, self.fusion, name="critic")
        values = critic(features, labels)
        return Outputs(
            actor(features, labels), values[..., 0], values[..., 1] if self.has_bonus_values else None, memory
        )

    def _normalised(self, labels: jax.Array) -> jax.Array:
        """The statistics are saved with the weights, and never trained."""
        mean = self.param("label_mean", nn.initializers.zeros, (self.label_width,))
        std = self.param("label_std", nn.initializers.ones, (self.label_width,))
        return jax.lax.stop_gradient((labels - mean) / std)


def forward(
    network: Network,
    params: Params,
    observations: jax.Array,
    memory: jax.Array | None = None,
    ended: jax.Array | None = None,
) -> Outputs:
    """`network.apply`, typed. Under jit, a tower whose output is unused is not computed."""
    outputs: Any = network.apply({"params": params}, observations, memory, ended)
    return outputs
