"""The offline learner's network, `OfflineNetwork`, has separate tanh towers for the actor and the critic.

A *label* is a second input beside the observation, such as a language model's hidden state. The *card* describes the
network: its sizes, and its `fusion`, the way that the label joins the features.

Where a policy has an encoder, this network's observations are the encoder's features, and its actions are in the
encoder's order. The dataset is encoded as it is read, and `torch_actor.py` does the same in play.

Each tower fuses the label, if there is one, into its own first layer's features. Checkpoints hold the names of the
layers, and their starting weights depend on the order in which they are made, so neither may change.
"""

import torch
from torch import Tensor, nn

from ops.policies.card import PolicyCard
from ops.policies.settings import CLOSED_GATE, LAYER_NORM_EPSILON


class OfflineNetwork(nn.Module):
    """An `OfflineNetwork` has one `Tower` for the logits, and another for the values.

    It takes raw labels. Their statistics are saved with the weights, so the two can't be mismatched.
    """

    # These are (label_width,), and exist only in a network that has a second input.
    label_mean: Tensor
    label_std: Tensor

    def __init__(self, card: PolicyCard, seed: int = 0) -> None:
        super().__init__()
        self._card = card
        self.observation_size = card.observation_size
        self.action_count = card.action_count
        self._generator = torch.Generator().manual_seed(seed)

        self.actor = self.new_tower(card.action_count)
        self.critic = self.new_tower(1)
        if card.label_width:
            self.register_buffer("label_mean", torch.zeros(card.label_width))
            self.register_buffer("label_std", torch.ones(card.label_width))

    def new_tower(self, outputs: int) -> "Tower":
        """Make one more tower like the actor, for a learner's own use. Give it observations and `normalised` labels."""
        # torch's layers draw from its global generator, so the network's own takes that one's place for a moment.
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._generator.get_state())
            tower = Tower(self._card, outputs)
            self._generator.set_state(torch.get_rng_state())
        return tower

    def logits(self, observations: Tensor, labels: Tensor | None) -> Tensor:
        """Return the (N, actions) logits of (N, size) observations, with their raw (N, label_width) labels."""
        return self.actor(observations, self.normalised(labels))

    def values(self, observations: Tensor, labels: Tensor | None) -> Tensor:
        """Return the (N,) values of (N, size) observations, with their raw (N, label_width) labels."""
        return self.critic(observations, self.normalised(labels))[:, 0]

    def normalised(self, labels: Tensor | None) -> Tensor | None:
        """Standardise raw labels, as a tower takes them. None stays None."""
        if labels is None:
            return None
        return (labels - self.label_mean) / self.label_std


class Tower(nn.Module):
    """A `Tower` has `card.depth` tanh layers and a linear output. It mirrors the `Tower` of `flax_network.py`."""

    def __init__(self, card: PolicyCard, outputs: int) -> None:
        super().__init__()
        self._fusion = card.fusion
        self.frames = _frame_encoder(card.frame_shape) if card.frame_shape else nn.Identity()
        feature_count = self.frames(torch.zeros(1, card.observation_size)).shape[1]
        self.observation = nn.Linear(feature_count, card.width)

        if card.label_width and card.fusion != "concat_raw":
            self.label = nn.Linear(card.label_width, card.width)
        if card.label_width and card.fusion in ("gated_proj", "residual_gated"):
            self.label_norm = nn.LayerNorm(card.label_width, LAYER_NORM_EPSILON)
            self.gate = nn.Parameter(torch.tensor([CLOSED_GATE]))

        input_width = _fused_width(card)
        self.hidden = nn.ModuleList()
        for _ in range(card.depth - 1):
            self.hidden.append(nn.Linear(input_width, card.width))
            input_width = card.width
        self.output = nn.Linear(input_width, outputs)

    def forward(self, observations: Tensor, labels: Tensor | None) -> Tensor:
        """Return (N, outputs) for (N, size) observations. Normalised labels join them after the first layer."""
        features = self.observation(self.frames(observations)).tanh()
        if labels is not None:
            features = self._fuse(features, labels)
        for layer in self.hidden:
            features = layer(features).tanh()
        return self.output(features)

    def _fuse(self, features: Tensor, labels: Tensor) -> Tensor:
        if self._fusion == "concat_raw":
            return torch.cat([features, labels], dim=1)
        if self._fusion == "dual_concat":
            return torch.cat([features, self.label(labels).tanh()], dim=1)

        gated = self.gate.sigmoid() * self.label(self.label_norm(labels)).tanh()
        if self._fusion == "gated_proj":
            return torch.cat([features, gated], dim=1)
        return features + gated


def _fused_width(card: PolicyCard) -> int:
    """Return how many features there are once the label, if any, has joined those of the first layer."""
    if not card.label_width or card.fusion == "residual_gated":
        return card.width
    if card.fusion == "concat_raw":
        return card.width + card.label_width
    return 2 * card.width


def _frame_encoder(shape: tuple[int, ...]) -> nn.Module:
    """Return Craftax's usual encoder, for frames that have been flattened from this (H, W, C) shape."""
    layers: list[nn.Module] = [nn.Unflatten(1, shape), _ChannelsFirst()]
    for input_channels in (shape[2], 32, 32):
        layers += [nn.Conv2d(input_channels, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3)]
    layers.append(nn.Flatten())
    return nn.Sequential(*layers)


class _ChannelsFirst(nn.Module):
    """`_ChannelsFirst` turns (N, H, W, C) frames into the (N, C, H, W) that torch's convolutions take."""

    def forward(self, frames: Tensor) -> Tensor:
        return frames.permute(0, 3, 1, 2)
