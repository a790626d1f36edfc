"""The offline learner's network: separate tanh towers, each with its own fusion of the hidden state."""

import itertools

import torch
from torch import Tensor, nn

from ops.policies.card import PolicyCard
from ops.policies.settings import CLOSED_GATE, LAYER_NORM_EPSILON


class ChannelsFirst(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return frames.permute(0, 3, 1, 2)


def frame_encoder(shape: tuple[int, ...]) -> nn.Module:
    """Craftax's usual one, for flattened frames."""
    blocks = [(nn.Conv2d(channels, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3)) for channels in (shape[2], 32, 32)]
    return nn.Sequential(nn.Unflatten(1, shape), ChannelsFirst(), *itertools.chain(*blocks), nn.Flatten())


class Tower(nn.Module):
    def __init__(self, card: PolicyCard, outputs: int) -> None:
        super().__init__()
        self.frames = frame_encoder(card.frame_shape) if card.frame_shape else nn.Identity()
        self.observation = nn.Linear(self.frames(torch.zeros(1, card.observation_size)).shape[1], card.width)
        self._fusion, fused = card.fusion, card.width
        if card.label_width:
            fused += {"concat_raw": card.label_width, "residual_gated": 0}.get(card.fusion, card.width)
            if card.fusion != "concat_raw":
                self.label = nn.Linear(card.label_width, card.width)
            if "gated" in card.fusion:
                self.label_norm = nn.LayerNorm(card.label_width, LAYER_NORM_EPSILON)
                self.gate = nn.Parameter(torch.tensor([CLOSED_GATE]))
        widths = [fused, *[card.width] * (card.depth - 1)]
        self.hidden = nn.ModuleList(nn.Linear(width, card.width) for width in widths[:-1])
        self.output = nn.Linear(widths[-1], outputs)

    def forward(self, observations: Tensor, labels: Tensor | None) -> Tensor:
        features = self.observation(self.frames(observations)).tanh()
        if labels is not None:
            features = self._fused(features, labels)
        for layer in self.hidden:
            features = layer(features).tanh()
        return self.output(features)

    def _fused(self, features: Tensor, labels: Tensor) -> Tensor:
        if self._fusion == "concat_raw":
            return torch.cat([features, labels], dim=1)
        if self._fusion == "dual_concat":
            return torch.cat([features, self.label(labels).tanh()], dim=1)
        gated = self.gate.sigmoid() * self.label(self.label_norm(labels)).tanh()
        return torch.cat([features, gated], dim=1) if self._fusion == "gated_proj" else features + gated


class OfflineNetwork(nn.Module):
    """Takes raw labels. Their statistics are saved with the weights, so the two can't be mismatched."""

    label_mean: Tensor
    label_std: Tensor

    def __init__(self, card: PolicyCard, seed: int = 0) -> None:
        super().__init__()
        self._card, self.observation_size, self.action_count = card, card.observation_size, card.action_count
        self._generator = torch.Generator().manual_seed(seed)
        self.actor = self.new_tower(card.action_count)
        self.critic = self.new_tower(1)
        if card.label_width:
            self.register_buffer("label_mean", torch.zeros(card.label_width))
            self.register_buffer("label_std", torch.ones(card.label_width))

    def new_tower(self, outputs: int) -> Tower:
        """One more like the actor, for a learner's own use. It takes observations and `normalised` labels."""
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._generator.get_state())
            tower = Tower(self._card, outputs)
            self._generator.set_state(torch.get_rng_state())
        return tower

    def logits(self, observations: Tensor, labels: Tensor | None) -> Tensor:
        return self.actor(observations, self.normalised(labels))

    def values(self, observations: Tensor, labels: Tensor | None) -> Tensor:
        return self.critic(observations, self.normalised(labels))[:, 0]

    def normalised(self, labels: Tensor | None) -> Tensor | None:
        return None if labels is None else (labels - self.label_mean) / self.label_std
