"""PPO's network, `ActorCritic`, has separate tanh towers for the actor and the critic.

Its variants add an `Encoder`, convolutions for frames, a memory, or the fusion of a label. The other Flax networks
share the `Outputs` and the `Network` interface that are defined here. Checkpoints hold the names of layers and
parameters, and Flax seeds each layer by its name, so none of those may change.

A *label* is a second input, such as a language model's hidden state, and its *fusion* is the way that it joins the
first layer's features. A *world* is one of the copies of the game that play side by side.
"""

from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp

from ops.policies.distributions import Categorical, Distribution
from ops.policies.encoders import Encoder
from ops.policies.settings import CLOSED_GATE, LAYER_NORM_EPSILON, Fusion

POOL = 3  # pixels a side, that max-pooling turns into one

Params = Any  # Flax's nested dictionaries of weights


class Outputs(NamedTuple):
    """`Outputs` holds what a network computes for (..., size) observations."""

    logits: jax.Array  # (..., actions), or whatever the network's distribution takes
    values: jax.Array  # (...)
    bonus_values: Any  # like `values`, or None
    memory: Any  # (worlds, units) after the last observation, or None
    latent: Any = None  # where the heads share one
    extra: Any = None  # for an auxiliary loss; each network says what it puts here


class Network(Protocol):
    """A `Network` is anything that PPO can play with. `ActorCritic` is the usual one."""

    @property
    def memory(self) -> int:
        """The network carries this many values from step to step, which is 0 for most."""

    @property
    def distribution(self) -> Distribution:
        """The distribution turns the network's `logits` into actions."""

    def apply(self, variables: Any, observations: jax.Array, memory: Any, ended: Any, /) -> Any:
        """Return the `Outputs` for these observations, with the weights in `variables["params"]`."""


def forward(
    network: Network,
    params: Params,
    observations: jax.Array,
    memory: jax.Array | None = None,
    ended: jax.Array | None = None,
) -> Outputs:
    """Run a network with these weights. Under jit, a tower whose output is unused is not computed."""
    outputs: Any = network.apply({"params": params}, observations, memory, ended)
    return outputs


def dense(width: int, name: str, scale: float = 2**0.5) -> nn.Dense:
    """Return a linear layer whose weights start orthogonal, times `scale`, as is usual for PPO."""
    return nn.Dense(width, kernel_init=nn.initializers.orthogonal(scale), name=name)


class ActorCritic(nn.Module):
    """An `ActorCritic` has one `Tower` for the logits, and another for the values.

    Without memory or shared frames, this is the offline learner's network, so its weights can cross over.
    """

    action_count: int
    width: int
    depth: int
    frame_shape: tuple[int, ...] | None = None  # (H, W, C), if an observation is a flattened frame
    shares_frames: bool = False  # one encoder for both towers, at half the cost
    memory: int = 0  # units of a GRU, which follows a first layer that the towers share
    has_bonus_values: bool = False  # a second output of the critic, for an exploration bonus
    label_width: int = 0  # each observation ends with a raw label this wide
    fusion: Fusion = "dual_concat"
    encoder: Encoder | None = None  # it has no weights, so those trained on its features without it fit too
    distribution = Categorical()

    @nn.compact
    def __call__(
        self, observations: jax.Array, memory: jax.Array | None = None, ended: jax.Array | None = None
    ) -> Outputs:
        """Return the outputs for (..., size) observations.

        With memory, give one step as (worlds, size), or many as (worlds, steps, size) with (worlds, steps) `ended`.
        """
        labels = None
        if self.label_width:
            labels = self._normalised(observations[..., -self.label_width :])
            observations = observations[..., : -self.label_width]

        features = self.encoder.features(observations) if self.encoder else observations
        if self.frame_shape and self.shares_frames:
            features = FrameEncoder(self.frame_shape, name="frames")(features)

        tower_layers = range(self.depth)
        if self.memory:
            features = nn.tanh(dense(self.width, "hidden_0")(features))
            remembered, memory = Gru(self.memory, name="memory")(features, memory, ended)
            features = jnp.concatenate([features, remembered], axis=-1)
            tower_layers = range(1, self.depth)

        tower_frames = None if self.shares_frames else self.frame_shape
        value_count = 2 if self.has_bonus_values else 1
        actor = Tower(self.width, tower_layers, self.action_count, 0.01, tower_frames, self.fusion, name="actor")
        critic = Tower(self.width, tower_layers, value_count, 1.0, tower_frames, self.fusion, name="critic")
        values = critic(features, labels)
        logits = actor(features, labels)
        if self.encoder:
            logits = self.encoder.in_game_order(logits, observations)
        return Outputs(
            logits=logits,
            values=values[..., 0],
            bonus_values=values[..., 1] if self.has_bonus_values else None,
            memory=memory,
        )

    def _normalised(self, labels: jax.Array) -> jax.Array:
        """Standardise raw labels, with statistics that are saved with the weights and never trained."""
        mean = self.param("label_mean", nn.initializers.zeros, (self.label_width,))
        std = self.param("label_std", nn.initializers.ones, (self.label_width,))
        return jax.lax.stop_gradient((labels - mean) / std)


class Tower(nn.Module):
    """A `Tower` is a stack of tanh layers with a linear output. It mirrors the `Tower` of `torch_network.py`."""

    width: int
    layers: range  # by the numbers in their names
    outputs: int
    output_scale: float  # of the last layer's starting weights
    frame_shape: tuple[int, ...] | None  # if it has its own encoder of frames
    fusion: Fusion

    @nn.compact
    def __call__(self, features: jax.Array, labels: jax.Array | None) -> jax.Array:
        """Return (..., outputs). Normalised labels, if there are any, join the features after layer 0."""
        if self.frame_shape:
            features = FrameEncoder(self.frame_shape, name="frames")(features)
        for layer in self.layers:
            features = nn.tanh(dense(self.width, f"hidden_{layer}")(features))
            if layer == 0 and labels is not None:
                features = self._fuse(features, labels)
        return dense(self.outputs, "output", self.output_scale)(features)

    def _fuse(self, features: jax.Array, labels: jax.Array) -> jax.Array:
        if self.fusion == "concat_raw":
            return jnp.concatenate([features, labels], axis=-1)
        projection = dense(features.shape[-1], "label")
        if self.fusion == "dual_concat":
            return jnp.concatenate([features, nn.tanh(projection(labels))], axis=-1)

        gate = nn.sigmoid(self.param("gate", nn.initializers.constant(CLOSED_GATE), (1,)))
        normalised = nn.LayerNorm(LAYER_NORM_EPSILON, name="label_norm")(labels)
        gated = gate * nn.tanh(projection(normalised))
        if self.fusion == "gated_proj":
            return jnp.concatenate([features, gated], axis=-1)
        return features + gated


class FrameEncoder(nn.Module):
    """A `FrameEncoder` is Craftax's usual one: three blocks of convolution, max-pooling and ReLU."""

    shape: tuple[int, ...]  # (H, W, C)

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        """Return (..., features) for (..., H * W * C) frames. The features are in torch's order, by channel."""
        features = frames.reshape(-1, *self.shape)
        for block in range(3):
            features = nn.Conv(32, (5, 5), name=f"block_{block}")(features)
            features = nn.relu(_max_pool(features))
        return features.transpose(0, 3, 1, 2).reshape(*frames.shape[:-1], -1)


def _max_pool(features: jax.Array) -> jax.Array:
    """Pool (N, H, W, C) features as `nn.max_pool` does, whose gradient is slow on a CPU."""
    count, height, width, channels = features.shape
    rows = height // POOL
    columns = width // POOL
    cropped = features[:, : rows * POOL, : columns * POOL]
    return cropped.reshape(count, rows, POOL, columns, POOL, channels).max(axis=(2, 4))


class Gru(nn.Module):
    """A `Gru` is a gated recurrent unit whose state clears when an episode ends.

    Unlike Flax's cell, it projects the inputs of all steps in one product, outside the loop.
    """

    units: int

    @nn.compact
    def __call__(
        self, features: jax.Array, memory: jax.Array | None, ended: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Return the state at each step, and the (worlds, units) memory to start the next step with.

        `features` are one step as (worlds, size), or many as (worlds, steps, size) with (worlds, steps) `ended`.
        Without a `memory`, it starts from zeros.
        """
        projected = dense(3 * self.units, "inputs", 1.0)(features)
        kernel = self.param("kernel", nn.initializers.orthogonal(), (self.units, 3 * self.units))
        bias = self.param("bias", nn.initializers.zeros, (3 * self.units,))

        def step(memory: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            step_projected, has_ended = inputs
            input_reset, input_keep, input_new = jnp.split(step_projected, 3, axis=-1)
            memory_reset, memory_keep, memory_new = jnp.split(memory @ kernel + bias, 3, axis=-1)
            reset = nn.sigmoid(input_reset + memory_reset)
            keep = nn.sigmoid(input_keep + memory_keep)
            state = keep * memory + (1 - keep) * nn.tanh(input_new + reset * memory_new)
            return jnp.where(has_ended[:, None], 0, state), state

        if memory is None:
            memory = jnp.zeros((len(features), self.units))
        if ended is None:
            memory, state = step(memory, (projected, jnp.zeros(len(features), bool)))
            return state, memory
        memory, states = jax.lax.scan(step, memory, (projected.swapaxes(0, 1), ended.T))
        return states.swapaxes(0, 1), memory
