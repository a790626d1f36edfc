"""The usual AWR: a dense torch loop on data in memory."""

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
    """Yields each step's loss. It doesn't bootstrap unfinished episodes, which spares it a forward pass."""
    device = torch_device("auto")
    episodes = [episode for shard in shards for episode in Trajectories(shard).episodes()]
    observations, actions, targets = (
        torch.as_tensor(np.concatenate(parts), device=device)
        for parts in (
            [episode.observations[:-1] for episode in episodes],
            [episode.actions.astype(np.int64) for episode in episodes],
            [read_table(table, RETURNS)["return_to_go"].to_numpy().astype(np.float32) for table in returns],
        )
    )
    del episodes
    optimiser = torch.optim.Adam(network.to(device).parameters(), settings.learning_rate)
    generator = torch.Generator().manual_seed(seed)
    while True:
        rows = torch.randint(len(actions), (settings.batch_size,), generator=generator)
        batch = observations[rows]
        advantages = targets[rows] - network.values(batch, None)
        fixed = advantages.detach()
        exponents = (fixed - fixed.mean()) / fixed.std() if settings.beta == "auto" else fixed / settings.beta
        weights = exponents.exp().clamp(max=settings.max_weight)
        surprise = torch.nn.functional.cross_entropy(network.logits(batch, None), actions[rows], reduction="none")
        loss = (weights * surprise).mean() + advantages.square().mean() / 2
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.detach()
