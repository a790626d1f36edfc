"""PPO's network: separate tanh towers for the actor and the critic, with the parts that its variants add."""

from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp

from ops.policies.distributions import Categorical, Distribution
from ops.policies.flax_layers import FrameEncoder, Gru, dense, fuse
from ops.policies.settings import Fusion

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
