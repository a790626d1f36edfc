"""The benchmarks `size`, `writing` and `reading` compare the store with the usual files of trajectories.

Those are compressed NPZ files, which have each step's `obs` and `next_obs`.
"""

import itertools
import shutil
from pathlib import Path

import numpy as np

from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.algorithms.offline.stream import EpisodeStream
from resources.store.manifest import list_files
from resources.store.trajectories import Episode, Trajectories, TrajectoryWriter


def first_shard(workload: Workload) -> Trajectories:
    """Open the first shard of the workload's dataset."""
    return Trajectories(workload.artifact("trajectories", "0"))


def _npz_columns(episodes: list[Episode]) -> dict[str, np.ndarray]:
    return {
        "obs": np.concatenate([episode.observations[:-1] for episode in episodes]),
        "next_obs": np.concatenate([episode.observations[1:] for episode in episodes]),
        "action": np.concatenate([episode.actions for episode in episodes]),
        "reward": np.concatenate([episode.rewards for episode in episodes]),
        "log_prob": np.concatenate([episode.log_probs for episode in episodes]),
        "done": np.concatenate([np.arange(len(episode)) == len(episode) - 1 for episode in episodes]),
    }


def _first_shard_as_npz(workload: Workload) -> Path:
    path = workload.folder / "shard.npz"
    if not path.exists():
        np.savez_compressed(path, **_npz_columns(list(first_shard(workload).episodes())))
    return path


def bytes_a_step(workload: Workload) -> tuple[float, float]:
    """Return the bytes a step of one shard as an NPZ file, and as a whole artifact with its manifest."""
    shard = workload.artifact("trajectories", "0")
    npz_bytes = _first_shard_as_npz(workload).stat().st_size
    artifact_bytes = sum(path.stat().st_size for path in shard.path.rglob("*") if path.is_file())
    steps = Trajectories(shard).steps
    return npz_bytes / steps, artifact_bytes / steps


def write_npz(workload: Workload) -> Rounds:
    """Write one shard's steps as an NPZ file in each round."""
    columns = _npz_columns(list(first_shard(workload).episodes()))
    while True:
        np.savez_compressed(workload.folder / "shard.npz", **columns)
        yield len(columns["action"])


def write_store(workload: Workload) -> Rounds:
    """Write one shard's steps in the store's format in each round, and compute their checksums."""
    shard = first_shard(workload)
    folder = workload.folder / "written"
    episodes = list(shard.episodes())
    while True:
        writer = TrajectoryWriter(folder, shard.environment, shard.codec, shard.action_count)
        for episode in episodes:
            writer.add(episode)
        writer.close()
        list_files(folder)  # which computes the checksums
        shutil.rmtree(folder)
        yield shard.steps


def read_npz(workload: Workload) -> Rounds:
    """Read one epoch of shuffled batches from an NPZ file. `next_obs` is not loaded, since AWR has no use for it."""
    path = _first_shard_as_npz(workload)
    batch_size = workload.experiment().awr.batch_size
    generator = np.random.default_rng(0)
    while True:
        with np.load(path) as file:
            columns = [file[name] for name in ("obs", "action", "reward")]
        order = generator.permutation(len(columns[0]))

        steps = 0
        for rows in np.split(order, len(order) // batch_size):
            batch = [column[rows] for column in columns]
            steps += len(batch[0])
        yield steps


def read_store(workload: Workload) -> Rounds:
    """Read one epoch of the batches that AWR learns from, out of the store."""
    settings = workload.experiment().awr
    trajectories = workload.artifact("trajectories", "0")
    returns = workload.artifact("returns", "0")
    for seed in itertools.count():
        shard = Trajectories(trajectories)
        all_episodes = np.ones(len(shard), bool)
        stream = EpisodeStream([shard], [returns], None, [all_episodes], settings.buffer_steps)
        batches = itertools.islice(stream.batches(settings.batch_size, seed), shard.steps // settings.batch_size)
        yield sum(len(batch.actions) for batch in batches)
