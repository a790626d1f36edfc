"""The one training loop resumes, trains, keeps snapshots, saves progress and reports it, for every algorithm.

An algorithm plugs in as a `TrainingRun`. Its caller calls `resume`, and then `train_to_the_end`. Two things are kept
along the way:

- *Progress* is all that it takes to carry on after an interruption. It is saved in `job.checkpoints`.
- A *snapshot* is a file of the artifact, such as the weights half-way through. It is saved in `job.checkpoints` too,
  since a resumed build starts in a new, empty folder.

The *job* is the work of building one *artifact*, which is the folder `job.output`. Both JAX and torch learners use this
module, so it imports neither.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ops.job import Job
from resources.store.checkpoints import TRAIN, SavedProgress
from resources.store.tensors import write_tensors

PROGRESS = "training"  # the name under which progress is saved, unless a run has another
RESUME_FOLDER = "resume/"  # in an artifact, for snapshots of a trainer's whole state

CurvePoint = dict[str, float | None]
"""A point of a learning curve has its `step`, and a value for each metric. One that is undefined is None."""


class TrainingRun(ABC):
    """A `TrainingRun` is one algorithm's training, as the loop sees it.

    Its steps are environment steps if it plays, and gradient steps if it learns from a dataset.
    """

    total_steps: int
    snapshot_files: Mapping[int, Sequence[str]]  # by the step after which they are written
    progress_name = PROGRESS
    curve_group = TRAIN  # MLflow shows its metrics as `group/name`
    saves_when_finished = False  # for a run that is not the last thing that its job does
    has_stopped_early = False  # `train_once` sets it to end the run at once, with no snapshot and no save

    @property
    @abstractmethod
    def steps(self) -> int:
        """The run has trained for this many steps so far."""

    @property
    @abstractmethod
    def curve(self) -> list[CurvePoint]:
        """The learning curve has these points so far."""

    @property
    def is_finished(self) -> bool:
        """A run is finished once it has taken all its steps."""
        return self.steps >= self.total_steps

    @abstractmethod
    def train_once(self) -> None:
        """Train for the shortest stretch after which progress can be saved."""

    @abstractmethod
    def snapshot(self, file: str) -> Mapping[str, np.ndarray]:
        """Return what one of `snapshot_files` should hold, if it is written now."""

    @abstractmethod
    def progress(self) -> SavedProgress:
        """Return the arrays and the JSON notes from which `restore` can carry on exactly."""

    @abstractmethod
    def restore(self, saved: SavedProgress) -> None:
        """Go to the state in which the run was when it gave this progress."""

    @abstractmethod
    def steps_in(self, saved: SavedProgress) -> int:
        """Return how many steps the run had taken when it gave this progress."""


def resume(job: Job[Any], run: TrainingRun) -> bool:
    """Restore the run's saved progress and the snapshots from before it, and say whether that was possible.

    If a snapshot is lost, the run is left as it is, since only training from the start can make that again.
    """
    saved = job.checkpoints.load(run.progress_name)
    if saved is None:
        return False

    saved_steps = run.steps_in(saved)
    for step, files in run.snapshot_files.items():
        if step <= saved_steps and not _recover_snapshots(job, files):
            return False
    run.restore(saved)
    return True


def train_to_the_end(job: Job[Any], run: TrainingRun) -> None:
    """Train until the run is finished, keeping its snapshots and saving its progress whenever that is due."""
    steps_at_start = min(run.steps, run.total_steps)
    with job.progress(run.total_steps, "steps", steps_at_start, lambda: run.curve, run.curve_group) as advance:
        while not run.is_finished:
            steps_before = run.steps
            run.train_once()
            if run.has_stopped_early:
                break

            for file in run.snapshot_files.get(run.steps, ()):
                keep_snapshot(job, file, run.snapshot(file))
            if job.checkpoints.is_due() or (run.saves_when_finished and run.is_finished):
                save_run(job, run)
            advance(run.steps - steps_before)


def save_run(job: Job[Any], run: TrainingRun) -> None:
    """Save the run's progress now. If the job has been asked to stop, this then raises `Stopped`."""
    progress = run.progress()
    job.checkpoints.save(run.progress_name, progress.arrays, **progress.notes)


def snapshot_points(total: int, count: int) -> list[int]:
    """Return the updates after which to keep a snapshot: at most `count`, evenly spaced, ending with `total`."""
    count = min(count, total)
    return [total * number // count for number in range(1, count + 1)]


def keep_snapshot(job: Job[Any], file: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a snapshot into the artifact, and save a copy for a resumed build."""
    job.checkpoints.save(_saved_name(file), arrays)
    write_tensors(job.output / file, arrays)


def _recover_snapshots(job: Job[Any], files: Sequence[str]) -> bool:
    """Write the saved copies of these snapshots into the artifact, and say whether all were there."""
    for file in files:
        saved = job.checkpoints.load(_saved_name(file))
        if saved is None:
            return False
        write_tensors(job.output / file, saved.arrays)
    return True


def _saved_name(file: str) -> str:
    """Return the name under which a snapshot's copy is saved, such as `snapshot-128`."""
    kind = "resume" if file.startswith(RESUME_FOLDER) else "snapshot"
    return f"{kind}-{Path(file).stem}"
