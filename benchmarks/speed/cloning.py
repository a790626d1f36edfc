"""The benchmarks `cloning` and `cloning-loss` compare the arm `bc` with d3rlpy's `DiscreteBC`.

Both sides have the same layers, batch size, learning rate and episodes.
"""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from assets.planner.plan import AssetPartition
from benchmarks.speed.awr import STEPS_PER_ROUND, untrained_network
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.algorithms.offline.awr import AwrLearner, MonitoredAwr
from ops.algorithms.offline.stream import EpisodeStream, hold_out
from resources.runtime.devices import torch_device
from resources.store.trajectories import Episode, Trajectories

PEERS = Path(sys.prefix) / "peers"  # where `make setup` puts d3rlpy, whose pins conflict with Craftline's
_ROUNDS_BEFORE_LOSS = 8


class _Cloner(NamedTuple):
    rounds: Rounds  # each trains it further
    logits: Callable[[torch.Tensor], torch.Tensor]  # on the CPU, from observations (N, size), with its weights so far


def baseline(workload: Workload) -> Rounds:
    """Train with d3rlpy, on data in memory."""
    return _d3rlpy_cloner(workload).rounds


def craftline(workload: Workload) -> Rounds:
    """Train as the arm `bc` does, from disk."""
    return _craftline_cloner(workload).rounds


def held_out_losses(workload: Workload) -> list[float]:
    """Return d3rlpy's and then Craftline's negative log-likelihood on held-out episodes, after as many steps each."""
    episodes = _episodes(workload, is_held_out=True)
    observations = torch.tensor(np.concatenate([episode.observations[:-1] for episode in episodes]))
    actions = torch.tensor(np.concatenate([episode.actions for episode in episodes])).long()
    round_count = 1 if workload.is_quick else _ROUNDS_BEFORE_LOSS

    losses = []
    for make_cloner in (_d3rlpy_cloner, _craftline_cloner):
        cloner = make_cloner(workload)
        for _ in range(round_count):
            next(cloner.rounds)
        with torch.no_grad():
            losses.append(torch.nn.functional.cross_entropy(cloner.logits(observations), actions).item())
    return losses


def _shards_and_held_out(workload: Workload) -> tuple[list[Trajectories], list[np.ndarray]]:
    """Return the shards, and for each a mask of the episodes that are held out."""
    shards = [Trajectories(shard) for shard in workload.shards("trajectories")]
    held_out = hold_out([np.ones(len(shard), bool) for shard in shards], workload.experiment().awr.validation_share)
    return shards, held_out


def _episodes(workload: Workload, *, is_held_out: bool) -> list[Episode]:
    shards, held_out = _shards_and_held_out(workload)
    episodes: list[Episode] = []
    for shard, mask in zip(shards, held_out, strict=True):
        episodes += itertools.compress(shard.episodes(), mask == is_held_out)
    return episodes


def _d3rlpy_cloner(workload: Workload) -> _Cloner:
    sys.path.append(str(PEERS))
    import d3rlpy
    import structlog

    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())  # which silences d3rlpy
    d3rlpy.seed(0)
    settings = workload.experiment().awr
    shards, _ = _shards_and_held_out(workload)

    episodes = [
        d3rlpy.dataset.Episode(
            episode.observations[:-1], episode.actions[:, None], episode.rewards[:, None], terminated=True
        )
        for episode in _episodes(workload, is_held_out=False)
    ]
    dataset = d3rlpy.dataset.ReplayBuffer(
        d3rlpy.dataset.InfiniteBuffer(),
        episodes=episodes,
        action_space=d3rlpy.ActionSpace.DISCRETE,
        action_size=shards[0].action_count,
    )

    config = d3rlpy.algos.DiscreteBCConfig(
        settings.batch_size,
        learning_rate=settings.learning_rate,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([settings.width] * settings.depth),
        beta=0,  # its penalty on logits would raise its loss
    )
    learner = config.create(str(torch_device("auto")))
    learner.build_with_dataset(dataset)

    def rounds() -> Rounds:
        while True:
            for _ in range(STEPS_PER_ROUND):
                learner.update(dataset.sample_transition_batch(settings.batch_size))
            yield STEPS_PER_ROUND

    def logits(observations: torch.Tensor) -> torch.Tensor:
        return learner.impl.modules.imitator.cpu()(observations).logits

    return _Cloner(rounds(), logits)


def _craftline_cloner(workload: Workload) -> _Cloner:
    recipe = workload.plan("awr.arms=[bc]").steps[AssetPartition("awr_policy", "bc/0")].recipe
    settings = recipe.awr
    shards, held_out = _shards_and_held_out(workload)
    for_training = [~mask for mask in held_out]
    stream = EpisodeStream(shards, workload.shards("returns"), None, for_training, settings.buffer_steps)

    learner = AwrLearner(untrained_network(workload), settings, False, torch_device("auto"), sparse=True)
    monitored = MonitoredAwr(learner, recipe, None)

    def rounds() -> Rounds:
        batches = enumerate(stream.batches(settings.batch_size, seed=0), start=1)
        while True:
            samples = 0
            for step, batch in itertools.islice(batches, STEPS_PER_ROUND):
                monitored.learn(batch, step, is_checked=False)
                samples += len(batch.actions)
            yield samples / settings.batch_size  # a buffer's last batch is short

    def logits(observations: torch.Tensor) -> torch.Tensor:
        network = untrained_network(workload)
        network.load_state_dict({name: torch.tensor(array) for name, array in learner.weights().items()})
        return network.logits(observations, None)

    return _Cloner(rounds(), logits)
