"""Weights from along training. They are saved with the progress too, since a resumed build starts in a new folder."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ops.job import Job
from resources.store.tensors import write_tensors


def snapshot_points(total: int, count: int) -> list[int]:
    """After which of `total` updates to keep one: at most `count`, evenly spaced, ending with the last."""
    count = min(count, total)
    return [total * number // count for number in range(1, count + 1)]


def keep_snapshot(job: Job[Any], file: str, weights: Mapping[str, np.ndarray]) -> None:
    job.checkpoints.save(_name(file), weights)
    write_tensors(job.output / file, weights)


def recover_snapshots(job: Job[Any], files: Iterable[str]) -> bool:
    """False if one is lost, which only training from the start can make again."""
    for file in files:
        if (snapshot := job.checkpoints.load(_name(file))) is None:
            return False
        write_tensors(job.output / file, snapshot.arrays)
    return True


def _name(file: str) -> str:
    return f"{'resume' if file.startswith('resume/') else 'snapshot'}-{Path(file).stem}"
