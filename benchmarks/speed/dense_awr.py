"""The baseline for AWR is the usual script: a dense torch loop on data in memory."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ops.algorithms.offline.settings import TrainingSettings
from ops.data.settings import RETURNS
from ops.policies.torch_network import OfflineNetwork
from resources.runtime.devices import torch_device
from resources.store.artifact import Artifact
from resources.store.tables import read_table
from resources.store.trajectories import Trajectories


def dense_awr(
    network: OfflineNetwork,
    settings: TrainingSettings,
    shards: Sequence[Artifact],
    returns: Sequence[Artifact],
    seed: int,
) -> Iterator[torch.Tensor]:
    """Train `network` without end, and yield each gradient step's loss.

    It doesn't bootstrap unfinished episodes, which spares it a forward pass.
    """
    device = torch_device("auto")
    observations, actions, returns_to_go = _load_steps(shards, returns, device)
    optimiser = torch.optim.Adam(network.to(device).parameters(), settings.learning_rate)
    generator = torch.Generator().manual_seed(seed)

    while True:
        rows = torch.randint(len(actions), (settings.batch_size,), generator=generator)
        batch = observations[rows]
        advantages = returns_to_go[rows] - network.values(batch, None)
        weights = _weights(advantages.detach(), settings)
        log_losses = torch.nn.functional.cross_entropy(network.logits(batch, None), actions[rows], reduction="none")
        loss = (weights * log_losses).mean() + advantages.square().mean() / 2

        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.detach()


def _load_steps(
    shards: Sequence[Artifact], returns: Sequence[Artifact], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return all the steps' observations (steps, size), actions (steps,) and discounted returns (steps,)."""

    def on_device(parts: list[np.ndarray]) -> torch.Tensor:
        return torch.as_tensor(np.concatenate(parts), device=device)

    episodes = [episode for shard in shards for episode in Trajectories(shard).episodes()]
    observations = on_device([episode.observations[:-1] for episode in episodes])
    actions = on_device([episode.actions.astype(np.int64) for episode in episodes])

    tables = [read_table(artifact, RETURNS) for artifact in returns]
    returns_to_go = on_device([table["return_to_go"].to_numpy().astype(np.float32) for table in tables])
    return observations, actions, returns_to_go


def _weights(advantages: torch.Tensor, settings: TrainingSettings) -> torch.Tensor:
    """Return AWR's weight (B,) for each advantage (B,)."""
    if settings.beta == "auto":
        exponents = (advantages - advantages.mean()) / advantages.std()
    else:
        exponents = advantages / settings.beta
    return exponents.exp().clamp(max=settings.max_weight)
