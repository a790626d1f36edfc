"""An imported checkpoint is only a dictionary of weights. Its *layout* is told from their names and shapes.

`ImportedActor` then computes the logits straight from that dictionary. The layouts are:

- `symbolic`: tanh layers on the observation alone.
- `dual_concat`: one tanh layer each for the observation and the label, and then a head on both.
- `concat_raw`, `gated_proj` and `residual_gated`: an encoder of three layers, the label's fusion, and a head.
- `pixels`: three convolutions and a ReLU head. `pixels_hidden` appends the label before the head.
- `recurrent`: an embedding, a GRU and a ReLU head.

In the names of weights and layouts, `hidden` means the label, which is a model's hidden state.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ops.policies.settings import ImportedLayout

Weights = Mapping[str, Tensor]

# A frame's shape isn't saved, but it decides how many features the convolutions give.
FRAMES_BY_FEATURES = {512: (130, 110, 3), 128: (63, 63, 3)}

_HEAD = ("actor_fc1", "actor_fc2", "actor_out")
_ENCODER = ("encoder_fc1", "encoder_fc2", "encoder_fc3", "hidden_ln", "hidden_proj", "hidden_gate_logit", *_HEAD)
_PIXELS = ("conv1", "conv2", "conv3", "actor_fc1", "actor_fc2", "actor_fc3")
_ACTOR_LAYERS: dict[ImportedLayout, tuple[str, ...]] = {
    "symbolic": ("actor_fc3", *_HEAD),
    "dual_concat": ("actor_obs_fc1", "actor_hidden_fc1", *_HEAD),
    "concat_raw": _ENCODER,
    "gated_proj": _ENCODER,
    "residual_gated": _ENCODER,
    "pixels": _PIXELS,
    "pixels_hidden": _PIXELS,
    "recurrent": ("embedding", "gru_ir", "gru_iz", "gru_in", "gru_hr", "gru_hz", "gru_hn", *_HEAD),
}
_FIRST_LAYERS: dict[ImportedLayout, str] = {  # of the layouts that read vectors
    "symbolic": "actor_fc1",
    "dual_concat": "actor_obs_fc1",
    "concat_raw": "encoder_fc1",
    "gated_proj": "encoder_fc1",
    "residual_gated": "encoder_fc1",
    "recurrent": "embedding",
}


def possible_layouts(weights: Weights, label_width: int | None) -> list[ImportedLayout]:
    """Return the layouts that these weights may have: none, one, or two that their shapes can't tell apart.

    `label_width` comes from the labels' statistics, if there are any.
    """
    has_output_layer = "actor_out.weight" in weights
    if "gru_hn.weight" in weights:
        return ["recurrent"]
    if "actor_obs_fc1.weight" in weights:
        return ["dual_concat"] if has_output_layer else []
    if "actor_fc1.weight" not in weights:
        return []
    if "conv1.weight" in weights:
        reads_frames_alone = label_width is None and _head_input_width(weights) in FRAMES_BY_FEATURES
        return ["pixels"] if reads_frames_alone else ["pixels_hidden"]
    if "encoder_fc3.weight" in weights:
        return _possible_encoder_layouts(weights)
    return ["symbolic"] if has_output_layer else []


def _possible_encoder_layouts(weights: Weights) -> list[ImportedLayout]:
    """Tell the fusion by how many values it adds to the encoder's features."""
    if "actor_fc2.weight" not in weights or "actor_fc3.weight" in weights:
        return []
    projection = weights.get("hidden_proj.weight")
    if projection is None:
        return ["concat_raw"]

    added_width = _head_input_width(weights) - len(weights["encoder_fc3.weight"])
    added_by_layout: dict[ImportedLayout, int] = {
        "concat_raw": projection.shape[-1],  # the label itself
        "gated_proj": len(projection),  # its projection
        "residual_gated": 0,
    }
    return [layout for layout, width in added_by_layout.items() if width == added_width]


def _head_input_width(weights: Weights) -> int:
    return weights["actor_fc1.weight"].shape[-1]


def foreign_layers(weights: Weights, layout: ImportedLayout) -> list[str]:
    """List the layers that are neither the layout's actor's nor a critic's. The logits may depend on them."""
    known = (*_ACTOR_LAYERS[layout], "label_mean", "label_std")
    layers = dict.fromkeys(name.removesuffix(".weight").removesuffix(".bias") for name in weights)
    return [layer for layer in layers if layer not in known and not layer.startswith("critic")]


def observation_shape(weights: Weights, layout: ImportedLayout, label_width: int | None) -> tuple[int, ...]:
    """Return the shape of the observation that these weights read: (size,), or a frame's (H, W, 3)."""
    if layout in ("pixels", "pixels_hidden"):
        frame_features = _head_input_width(weights) - (label_width or 0)
        return FRAMES_BY_FEATURES[frame_features]
    first_layer = weights[f"{_FIRST_LAYERS[layout]}.weight"]
    return (first_layer.shape[-1],)


@dataclass(frozen=True)
class ImportedActor:
    """An `ImportedActor` computes an imported checkpoint's logits. Its critic is not kept."""

    layout: ImportedLayout
    weights: Weights  # with `label_mean` and `label_std`, if it reads labels

    def logits(self, observations: Tensor, labels: Tensor | None) -> Tensor:
        """Return (N, actions) logits for (N, size) observations, or for (N, H, W, 3) frames from 0 to 1.

        Labels are raw. The `recurrent` layout reads each row as an episode's first step; `step` carries its memory.
        """
        if self.layout == "symbolic":
            return self._linear("actor_out", self._tanh_layers(observations, "actor_fc1", "actor_fc2", "actor_fc3"))
        if self.layout == "recurrent":
            logits, _ = self.step(observations, None)
            return logits
        if self.layout == "pixels":
            return self._relu_head(self._frame_features(observations), "actor_fc3")

        assert labels is not None
        normalised = (labels - self.weights["label_mean"]) / self.weights["label_std"]
        if self.layout == "pixels_hidden":
            features = torch.cat([self._frame_features(observations), normalised], dim=1)
            return self._relu_head(features, "actor_fc3")

        # This head has two layers or three.
        *hidden_layers, output_layer = [name for name in _HEAD if f"{name}.weight" in self.weights]
        features = self._tanh_layers(self._fuse(observations, normalised), *hidden_layers)
        return self._linear(output_layer, features)

    def step(self, observations: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the `recurrent` layout's (N, actions) logits and its next (N, units) memory. Its GRU is Flax's."""
        embedded = self._linear("embedding", observations).relu()
        if memory is None:
            memory = torch.zeros_like(embedded)

        reset = (self._linear("gru_ir", embedded) + self._linear("gru_hr", memory)).sigmoid()
        keep = (self._linear("gru_iz", embedded) + self._linear("gru_hz", memory)).sigmoid()
        candidate = (self._linear("gru_in", embedded) + reset * self._linear("gru_hn", memory)).tanh()
        memory = candidate.lerp(memory, keep)
        return self._relu_head(memory, "actor_out"), memory

    def _fuse(self, observations: Tensor, labels: Tensor) -> Tensor:
        """Return the head's inputs: the observations' features, joined with the normalised labels."""
        if self.layout == "dual_concat":
            features = self._tanh_layers(observations, "actor_obs_fc1")
            return torch.cat([features, self._tanh_layers(labels, "actor_hidden_fc1")], dim=1)

        features = self._tanh_layers(observations, "encoder_fc1", "encoder_fc2", "encoder_fc3")
        if self.layout == "concat_raw":
            return torch.cat([features, labels], dim=1)

        scale = self.weights["hidden_ln.weight"]
        shift = self.weights["hidden_ln.bias"]
        projected = self._tanh_layers(functional.layer_norm(labels, scale.shape, scale, shift), "hidden_proj")
        gated = self.weights["hidden_gate_logit"].sigmoid() * projected
        if self.layout == "gated_proj":
            return torch.cat([features, gated], dim=1)
        return features + gated

    def _frame_features(self, frames: Tensor) -> Tensor:
        features = frames.permute(0, 3, 1, 2)
        for name in ("conv1", "conv2", "conv3"):
            kernel = self.weights[f"{name}.weight"]
            bias = self.weights[f"{name}.bias"]
            features = functional.conv2d(features, kernel, bias, padding=2).relu()
            features = functional.max_pool2d(features, 3)
        return features.flatten(1)

    def _relu_head(self, features: Tensor, output_layer: str) -> Tensor:
        for name in ("actor_fc1", "actor_fc2"):
            features = self._linear(name, features).relu()
        return self._linear(output_layer, features)

    def _tanh_layers(self, features: Tensor, *layers: str) -> Tensor:
        for name in layers:
            features = self._linear(name, features).tanh()
        return features

    def _linear(self, name: str, features: Tensor) -> Tensor:
        has_bias = name not in ("gru_hr", "gru_hz")  # as in Flax's GRU
        bias = self.weights[f"{name}.bias"] if has_bias else None
        return functional.linear(features, self.weights[f"{name}.weight"], bias)
