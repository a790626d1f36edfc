"""Bytes a step, and steps a second written and read, against compressed NPZ files with `obs` and `next_obs`."""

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
    return Trajectories(workload.artifact("trajectories", "0"))


def npz_columns(episodes: list[Episode]) -> dict[str, np.ndarray]:
    return {
        "obs": np.concatenate([episode.observations[:-1] for episode in episodes]),
        "next_obs": np.concatenate([episode.observations[1:] for episode in episodes]),
        "action": np.concatenate([episode.actions for episode in episodes]),
        "reward": np.concatenate([episode.rewards for episode in episodes]),
        "log_prob": np.concatenate([episode.log_probs for episode in episodes]),
        "done": np.concatenate([np.arange(len(episode)) == len(episode) - 1 for episode in episodes]),
    }


def saved_npz(workload: Workload) -> Path:
    if not (path := workload.folder / "shard.npz").exists():
        np.savez_compressed(path, **npz_columns(list(first_shard(workload).episodes())))
    return path


def bytes_a_step(workload: Workload) -> tuple[float, float]:
    """Of the NPZ file, and of the whole artifact with its manifest."""
    shard = workload.artifact("trajectories", "0")
    sizes = saved_npz(workload).stat().st_size, sum(f.stat().st_size for f in shard.path.rglob("*") if f.is_file())
    return sizes[0] / Trajectories(shard).steps, sizes[1] / Trajectories(shard).steps


def write_npz(workload: Workload) -> Rounds:
    columns = npz_columns(list(first_shard(workload).episodes()))
    while True:
        np.savez_compressed(workload.folder / "shard.npz", **columns)
        yield len(columns["action"])


def write_store(workload: Workload) -> Rounds:
    shard = first_shard(workload)
    folder = workload.folder / "written"
    episodes = list(shard.episodes())
    while True:
        writer = TrajectoryWriter(folder, shard.environment, shard.codec, shard.action_count)
        for episode in episodes:
            writer.add(episode)
        writer.close()
        list_files(folder)  # the checksums
        shutil.rmtree(folder)
        yield shard.steps


def read_npz(workload: Workload) -> Rounds:
    """It leaves `next_obs` in the file, since AWR has no use for it."""
    path = saved_npz(workload)
    size = workload.experiment().awr.batch_size
    generator = np.random.default_rng(0)
    while True:
        with np.load(path) as file:
            columns = [file[name] for name in ("obs", "action", "reward")]
        order = generator.permutation(len(columns[0]))
        batches = ([column[rows] for column in columns] for rows in np.split(order, len(order) // size))
        yield sum(len(batch[0]) for batch in batches)


def read_store(workload: Workload) -> Rounds:
    """One epoch of the batches that AWR learns from."""
    settings = workload.experiment().awr
    source = workload.artifact("trajectories", "0")
    returns = workload.artifact("returns", "0")
    for seed in itertools.count():
        shard = Trajectories(source)
        stream = EpisodeStream([shard], [returns], None, [np.ones(len(shard), bool)], settings.buffer_steps)
        batches = itertools.islice(stream.batches(settings.batch_size, seed), shard.steps // settings.batch_size)
        yield sum(len(batch.actions) for batch in batches)
