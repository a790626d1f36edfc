"""The offline learner's network: separate tanh towers, each with its own projection of the hidden state."""

import itertools

import torch
from torch import Tensor, nn

from ops.policies.card import PolicyCard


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
        self.label = nn.Linear(card.label_width, card.width) if card.label_width else None
        widths = [card.width * (2 if card.label_width else 1), *[card.width] * (card.depth - 1)]
        self.hidden = nn.ModuleList(nn.Linear(width, card.width) for width in widths[:-1])
        self.output = nn.Linear(widths[-1], outputs)

    def forward(self, observations: Tensor, labels: Tensor | None) -> Tensor:
        features = self.observation(self.frames(observations)).tanh()
        if self.label is not None:
            features = torch.cat([features, self.label(labels).tanh()], dim=1)
        for layer in self.hidden:
            features = layer(features).tanh()
        return self.output(features)


class OfflineNetwork(nn.Module):
    """Takes raw labels. Their statistics are saved with the weights, so the two can't be mismatched."""

    label_mean: Tensor
    label_std: Tensor

    def __init__(self, card: PolicyCard, seed: int = 0) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.actor, self.critic = Tower(card, card.action_count), Tower(card, 1)
        if card.label_width:
            self.register_buffer("label_mean", torch.zeros(card.label_width))
            self.register_buffer("label_std", torch.ones(card.label_width))

    def logits(self, observations: Tensor, labels: Tensor | None) -> Tensor:
        return self.actor(observations, self._normalised(labels))

    def values(self, observations: Tensor, labels: Tensor | None) -> Tensor:
        return self.critic(observations, self._normalised(labels))[:, 0]

    def _normalised(self, labels: Tensor | None) -> Tensor | None:
        return None if labels is None else (labels - self.label_mean) / self.label_std
