"""Behaviour cloning against d3rlpy's `DiscreteBC`, with the same layers, batches, learning rate and episodes."""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from assets.planner.plan import AssetPartition
from benchmarks.speed.awr import STEPS, untrained
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.algorithms.offline.awr import AwrLearner, MonitoredAwr
from ops.algorithms.offline.stream import EpisodeStream, hold_out
from ops.policies.torch_network import OfflineNetwork
from resources.runtime.devices import torch_device
from resources.store.trajectories import Episode, Trajectories

PEERS = Path(sys.prefix) / "peers"  # where `make setup` puts d3rlpy, whose pins conflict with Craftline's
ROUNDS_BEFORE_LOSS = 8

Logits = Callable[[torch.Tensor], torch.Tensor]


def baseline(workload: Workload) -> Rounds:
    return _d3rlpy(workload)[0]


def craftline(workload: Workload) -> Rounds:
    return _craftline(workload)[0]


def held_out_losses(workload: Workload) -> list[float]:
    """d3rlpy's and Craftline's negative log-likelihood, after the same number of steps."""
    losses, episodes = [], _episodes(workload, is_held_out=True)
    observations = torch.tensor(np.concatenate([episode.observations[:-1] for episode in episodes]))
    actions = torch.tensor(np.concatenate([episode.actions for episode in episodes])).long()
    for side in (_d3rlpy, _craftline):
        rounds, trained = side(workload)
        list(itertools.islice(rounds, 1 if workload.is_quick else ROUNDS_BEFORE_LOSS))
        with torch.no_grad():
            losses.append(torch.nn.functional.cross_entropy(trained()(observations), actions).item())
    return losses


def _split(workload: Workload) -> tuple[list[Trajectories], list[np.ndarray]]:
    shards = list(map(Trajectories, workload.all("trajectories")))
    return shards, hold_out(list(map(len, shards)), workload.experiment().awr.validation_share)


def _episodes(workload: Workload, *, is_held_out: bool) -> list[Episode]:
    pairs = zip(*_split(workload), strict=True)
    return [own for shard, mask in pairs for own in itertools.compress(shard.episodes(), mask == is_held_out)]


def _d3rlpy(workload: Workload) -> tuple[Rounds, Callable[[], Logits]]:
    """From memory, and without its penalty on logits, which would raise its loss."""
    sys.path.append(str(PEERS))
    import d3rlpy
    import structlog

    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    d3rlpy.seed(0)
    settings, actions = workload.experiment().awr, _split(workload)[0][0].action_count
    episodes = [
        d3rlpy.dataset.Episode(own.observations[:-1], own.actions[:, None], own.rewards[:, None], terminated=True)
        for own in _episodes(workload, is_held_out=False)
    ]
    space = {"action_space": d3rlpy.ActionSpace.DISCRETE, "action_size": actions}
    dataset = d3rlpy.dataset.ReplayBuffer(d3rlpy.dataset.InfiniteBuffer(), episodes=episodes, **space)
    layers = d3rlpy.models.VectorEncoderFactory([settings.width] * settings.depth)
    config = d3rlpy.algos.DiscreteBCConfig(
        settings.batch_size, learning_rate=settings.learning_rate, encoder_factory=layers, beta=0
    )
    learner = config.create(str(torch_device("auto")))
    learner.build_with_dataset(dataset)

    def rounds() -> Rounds:
        while True:
            yield len([learner.update(dataset.sample_transition_batch(settings.batch_size)) for _ in range(STEPS)])

    return rounds(), lambda: lambda seen: learner.impl.modules.imitator.cpu()(seen).logits


def _craftline(workload: Workload) -> tuple[Rounds, Callable[[], Logits]]:
    """As the `bc` arm trains, from disk."""
    recipe = workload.plan("awr.arms=[bc]").steps[AssetPartition("awr_policy", "bc/0")].recipe
    (shards, held_out), settings = _split(workload), recipe.awr
    stream = EpisodeStream(shards, workload.all("returns"), None, [~mask for mask in held_out], settings.buffer_steps)
    learner = AwrLearner(untrained(workload), settings, False, torch_device("auto"), sparse=True)
    monitored = MonitoredAwr(learner, recipe, None)

    def rounds() -> Rounds:
        batches = enumerate(stream.batches(settings.batch_size, seed=0), start=1)
        while True:
            samples = 0
            for step, batch in itertools.islice(batches, STEPS):
                monitored.learn(batch, step, is_checked=False)
                samples += len(batch.actions)
            yield samples / settings.batch_size  # a buffer's last batch is short

    def trained() -> Logits:
        network: OfflineNetwork = untrained(workload)
        network.load_state_dict({name: torch.tensor(array) for name, array in learner.weights().items()})
        return lambda seen: network.logits(seen, None)

    return rounds(), trained
