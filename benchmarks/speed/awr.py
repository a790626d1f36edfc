"""The benchmark `awr` measures gradient steps a second, for the arm `baseline`."""

import itertools

import numpy as np

from benchmarks.speed.dense_awr import dense_awr
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.algorithms.offline.awr import AwrLearner, RunningMetrics
from ops.algorithms.offline.stream import EpisodeStream
from ops.policies.card import PolicyCard
from ops.policies.torch_network import OfflineNetwork
from resources.runtime.devices import torch_device
from resources.store.trajectories import Trajectories

STEPS_PER_ROUND = 64


def untrained_network(workload: Workload, seed: int = 0) -> OfflineNetwork:
    """Return a network of the shape that the arm `baseline` has, with new weights."""
    return OfflineNetwork(PolicyCard.read(workload.artifact("awr_policy", "baseline/0")), seed)


def baseline(workload: Workload) -> Rounds:
    """Train with the usual dense loop, on data in memory."""
    shards = workload.shards("trajectories")
    returns = workload.shards("returns")
    losses = dense_awr(untrained_network(workload), workload.experiment().awr, shards, returns, seed=0)
    while True:
        round_losses = list(itertools.islice(losses, STEPS_PER_ROUND))
        for loss in round_losses:
            float(loss)  # which waits for the device, once all the steps have been sent to it
        yield len(round_losses)


def craftline(workload: Workload) -> Rounds:
    """Train with Craftline's learner. Its buffer holds one round, so every sample has just been read from disk."""
    settings = workload.experiment().awr
    device = torch_device("auto")
    shards = [Trajectories(shard) for shard in workload.shards("trajectories")]
    all_episodes = [np.ones(len(shard), bool) for shard in shards]
    buffer_steps = STEPS_PER_ROUND * settings.batch_size
    stream = EpisodeStream(shards, workload.shards("returns"), None, all_episodes, buffer_steps)

    learner = AwrLearner(untrained_network(workload), settings, True, device, sparse=True)
    metrics = RunningMetrics(device)
    batches = stream.batches(settings.batch_size, seed=0)
    while True:
        samples = 0
        for batch in itertools.islice(batches, STEPS_PER_ROUND):
            metrics.add(learner.learn(batch))
            samples += len(batch.actions)
        metrics.take()  # which waits for the device
        yield samples / settings.batch_size  # a buffer's last batch is short
