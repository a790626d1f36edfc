"""AWR's gradient steps a second, for the `baseline` arm."""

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

STEPS = 64  # in a round


def untrained(workload: Workload, seed: int = 0) -> OfflineNetwork:
    return OfflineNetwork(PolicyCard.read(workload.artifact("awr_policy", "baseline/0")), seed)


def baseline(workload: Workload) -> Rounds:
    data = workload.all("trajectories"), workload.all("returns")
    losses = dense_awr(untrained(workload), workload.experiment().awr, *data, seed=0)
    while True:
        yield len([float(loss) for loss in list(itertools.islice(losses, STEPS))])


def craftline(workload: Workload) -> Rounds:
    """The buffer holds one round's steps, so every step that is learned from has just been read from disk."""
    settings = workload.experiment().awr
    device = torch_device("auto")
    shards = [Trajectories(shard) for shard in workload.all("trajectories")]
    everything = [np.ones(len(shard), bool) for shard in shards]
    stream = EpisodeStream(shards, workload.all("returns"), None, everything, STEPS * settings.batch_size)
    learner = AwrLearner(untrained(workload), settings, True, device, sparse=True)
    tally = RunningMetrics(device)
    batches = stream.batches(settings.batch_size, seed=0)
    while True:
        samples = 0
        for batch in itertools.islice(batches, STEPS):
            tally.add(learner.learn(batch))
            samples += len(batch.actions)
        tally.take()
        yield samples / settings.batch_size  # a buffer's last batch is short
