"""The old checkpoints' networks: telling the layout from the keys and shapes, and its path to the logits."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ops.policies.settings import Layout

Weights = Mapping[str, Tensor]

ENCODER_LAYOUTS: tuple[Layout, ...] = ("concat_raw", "gated_proj", "residual_gated")
FRAMES_BY_FEATURES = {512: (130, 110, 3), 128: (63, 63, 3)}

_HEAD = ("actor_fc1", "actor_fc2", "actor_out")
_ENCODER = ("encoder_fc1", "encoder_fc2", "encoder_fc3", "hidden_ln", "hidden_proj", "hidden_gate_logit", *_HEAD)
_PIXELS = ("conv1", "conv2", "conv3", "actor_fc1", "actor_fc2", "actor_fc3")
_ACTOR_LAYERS: dict[Layout, tuple[str, ...]] = {
    "symbolic": ("actor_fc3", *_HEAD),
    "dual_concat": ("actor_obs_fc1", "actor_hidden_fc1", *_HEAD),
    "concat_raw": _ENCODER,
    "gated_proj": _ENCODER,
    "residual_gated": _ENCODER,
    "pixels": _PIXELS,
    "pixels_hidden": _PIXELS,
    "recurrent": ("embedding", "gru_ir", "gru_iz", "gru_in", "gru_hr", "gru_hz", "gru_hn", *_HEAD),
}


def possible_layouts(weights: Weights, label_width: int | None) -> list[Layout]:
    """`label_width` comes from the statistics, if there are any."""
    if "gru_hn.weight" in weights:
        return ["recurrent"]
    if "actor_obs_fc1.weight" in weights:
        return ["dual_concat"] if "actor_out.weight" in weights else []
    if "actor_fc1.weight" not in weights:
        return []
    joined = weights["actor_fc1.weight"].shape[-1]
    if "conv1.weight" in weights:
        return ["pixels"] if label_width is None and joined in FRAMES_BY_FEATURES else ["pixels_hidden"]
    if "encoder_fc3.weight" not in weights:
        return ["symbolic"] if "actor_out.weight" in weights else []
    if "actor_fc2.weight" not in weights or "actor_fc3.weight" in weights:
        return []
    added = joined - len(weights["encoder_fc3.weight"])
    if (projection := weights.get("hidden_proj.weight")) is None:
        return ["concat_raw"]
    widths = (projection.shape[-1], len(projection), 0)
    return [layout for layout, width in zip(ENCODER_LAYOUTS, widths, strict=True) if width == added]


def foreign_layers(weights: Weights, layout: Layout) -> list[str]:
    """List the layers that are neither the layout's actor's nor a critic's. The logits may depend on them."""
    known = (*_ACTOR_LAYERS[layout], "label_mean", "label_std")
    layers = dict.fromkeys(name.removesuffix(".weight").removesuffix(".bias") for name in weights)
    return [layer for layer in layers if layer not in known and not layer.startswith("critic")]


def observation_shape(weights: Weights, layout: Layout, label_width: int | None) -> tuple[int, ...]:
    if layout.startswith("pixels"):
        return FRAMES_BY_FEATURES[weights["actor_fc1.weight"].shape[-1] - (label_width or 0)]
    first = {"symbolic": "actor_fc1", "dual_concat": "actor_obs_fc1", "recurrent": "embedding"}.get(
        layout, "encoder_fc1"
    )
    return (weights[f"{first}.weight"].shape[-1],)


@dataclass(frozen=True)
class ImportedActor:
    layout: Layout
    weights: Weights  # with `label_mean` and `label_std`, if it reads hidden states

    def logits(self, observations: Tensor, labels: Tensor | None) -> Tensor:
        """(N, size), or (N, H, W, 3) from 0 to 1; labels are raw."""
        if self.layout == "symbolic":
            return self._linear("actor_out", self._tanh(observations, "actor_fc1", "actor_fc2", "actor_fc3"))
        if self.layout == "recurrent":
            return self.step(observations, None)[0]
        if self.layout == "pixels":
            return self._pixel_head(self._frame_features(observations))
        assert labels is not None
        hidden = (labels - self.weights["label_mean"]) / self.weights["label_std"]
        if self.layout == "pixels_hidden":
            return self._pixel_head(torch.cat([self._frame_features(observations), hidden], dim=1))
        *layers, last = (name for name in ("actor_fc1", "actor_fc2", "actor_out") if f"{name}.weight" in self.weights)
        return self._linear(last, self._tanh(self._fused(observations, hidden), *layers))

    def step(self, observations: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """The `recurrent` layout's logits and next memory. Its GRU is Flax's."""
        seen = self._linear("embedding", observations).relu()
        memory = torch.zeros_like(seen) if memory is None else memory
        reset, update = (
            (self._linear(f"gru_i{gate}", seen) + self._linear(f"gru_h{gate}", memory)).sigmoid() for gate in "rz"
        )
        memory = (self._linear("gru_in", seen) + reset * self._linear("gru_hn", memory)).tanh().lerp(memory, update)
        return self._linear(
            "actor_out", self._linear("actor_fc2", self._linear("actor_fc1", memory).relu()).relu()
        ), memory

    def _fused(self, observations: Tensor, hidden: Tensor) -> Tensor:
        if self.layout == "dual_concat":
            return torch.cat([self._tanh(observations, "actor_obs_fc1"), self._tanh(hidden, "actor_hidden_fc1")], dim=1)
        features = self._tanh(observations, "encoder_fc1", "encoder_fc2", "encoder_fc3")
        if self.layout == "concat_raw":
            return torch.cat([features, hidden], dim=1)
        scale, shift = self.weights["hidden_ln.weight"], self.weights["hidden_ln.bias"]
        projected = self._tanh(functional.layer_norm(hidden, scale.shape, scale, shift), "hidden_proj")
        gated = self.weights["hidden_gate_logit"].sigmoid() * projected
        return torch.cat([features, gated], dim=1) if self.layout == "gated_proj" else features + gated

    def _frame_features(self, frames: Tensor) -> Tensor:
        features = frames.permute(0, 3, 1, 2)
        for name in ("conv1", "conv2", "conv3"):
            kernel, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
            features = functional.max_pool2d(functional.conv2d(features, kernel, bias, padding=2).relu(), 3)
        return features.flatten(1)

    def _pixel_head(self, features: Tensor) -> Tensor:
        return self._linear("actor_fc3", self._linear("actor_fc2", self._linear("actor_fc1", features).relu()).relu())

    def _tanh(self, features: Tensor, *layers: str) -> Tensor:
        for name in layers:
            features = self._linear(name, features).tanh()
        return features

    def _linear(self, name: str, features: Tensor) -> Tensor:
        bias = None if name in ("gru_hr", "gru_hz") else self.weights[f"{name}.bias"]
        return functional.linear(features, self.weights[f"{name}.weight"], bias)
