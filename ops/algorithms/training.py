"""An algorithm that plays as it learns (PPO, SAC or Rainbow) is a `Trainable`, which `train` turns into a checkpoint.

`OnlineRun` plugs a `Trainable` into the loop of `loop.py`. Its twin for datasets is in `offline/training.py`.

A *checkpoint* is the folder that holds a trained policy, and a *snapshot* is a copy of the weights from along its
training. Its *card* describes the network, and lists the steps of the snapshots. The *job* holds the output folder, and
the saved progress from which an interrupted run resumes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from flax.traverse_util import flatten_dict

from ops.algorithms.loop import (
    RESUME_FOLDER,
    CurvePoint,
    TrainingRun,
    resume,
    save_run,
    snapshot_points,
    train_to_the_end,
)
from ops.algorithms.settings import UpdateSettings
from ops.job import Job
from ops.policies.card import CURVES, PolicyCard, snapshot_file
from ops.policies.flax_network import Params
from resources.store.checkpoints import SavedProgress
from resources.store.manifest import Summary
from resources.store.tables import write_table


class Trainable(ABC):
    """A `Trainable` plays and learns in updates, each of `settings.steps_per_update` environment steps."""

    settings: UpdateSettings
    curve: list[CurvePoint]  # one point for each update
    train_state: Any  # it has the network's weights as `params`

    @property
    def updates_done(self) -> int:
        """The trainer has made this many updates so far."""
        return len(self.curve)

    @abstractmethod
    def train_once(self) -> None:
        """Play one rollout, learn from it, and add a point to `curve`."""

    @abstractmethod
    def state_dict(self) -> dict[str, np.ndarray]:
        """Return all that `load_state_dict` needs beside the curve."""

    @abstractmethod
    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        """Bring a new trainer to the state of the one that gave these arrays and this curve."""


class OnlineRun(TrainingRun):
    """An `OnlineRun` trains a `Trainable` for `total_steps` environment steps."""

    def __init__(
        self, trainer: Trainable, total_steps: int, snapshot_files: Mapping[int, Sequence[str]] | None = None
    ) -> None:
        self.trainer = trainer
        self.total_steps = total_steps
        self.snapshot_files = snapshot_files or {}

    @property
    def steps(self) -> int:
        """The trainer has played this many environment steps so far."""
        return self.trainer.updates_done * self.trainer.settings.steps_per_update

    @property
    def curve(self) -> list[CurvePoint]:
        """The learning curve has a point for each update so far."""
        return self.trainer.curve

    def train_once(self) -> None:
        """Make one update."""
        self.trainer.train_once()

    def snapshot(self, file: str) -> Mapping[str, np.ndarray]:
        """Return the trainer's whole state for a file under `resume/`, and its weights for any other."""
        if file.startswith(RESUME_FOLDER):
            return self.trainer.state_dict()
        return weights_of(self.trainer.train_state.params)

    def progress(self) -> SavedProgress:
        """Return the trainer's state, with its curve as a note."""
        return SavedProgress(self.trainer.state_dict(), {"curve": self.trainer.curve})

    def restore(self, saved: SavedProgress) -> None:
        """Give the trainer its saved state and curve."""
        self.trainer.load_state_dict(saved.arrays, saved.notes["curve"])

    def steps_in(self, saved: SavedProgress) -> int:
        """Count the saved environment steps from the saved curve, which has a point for each update."""
        return len(saved.notes["curve"]) * self.trainer.settings.steps_per_update


def train(
    job: Job[Any],
    trainer: Trainable,
    card: PolicyCard,
    *,
    start: tuple[Mapping[str, np.ndarray], list[CurvePoint]] | None = None,
    keeps_optimiser: bool = False,
) -> Summary:
    """Train to the card's last snapshot, write the checkpoint into `job.output`, and return its summary.

    `start` is an earlier training's state and curve. It is used unless this job has saved progress to resume.
    With `keeps_optimiser`, each snapshot comes with all that it takes to `start` from it.
    """
    snapshot_files = {}
    for number, step in enumerate(card.snapshot_steps):
        snapshot_files[step] = [snapshot_file(card, number)]
        if keeps_optimiser:
            snapshot_files[step].append(f"{RESUME_FOLDER}{step}.safetensors")

    run = OnlineRun(trainer, card.snapshot_steps[-1], snapshot_files)
    has_resumed = resume(job, run)
    if start and not has_resumed:
        trainer.load_state_dict(*start)
    resumed_at = run.steps
    train_to_the_end(job, run)

    curves = _curves_table(trainer.curve)
    write_table(job.output / CURVES, curves)
    card.write(job.output)
    return {
        "steps": run.total_steps,
        "episodes": int(curves["episodes"].sum()),
        "late_training_return": _late_return(curves),
        "resumed_at_step": resumed_at,
    }


def save_progress(job: Job[Any], trainer: Trainable) -> None:
    """Save a trainer's progress now, where `train` will look for it, without waiting until a save is due."""
    save_run(job, OnlineRun(trainer, trainer.settings.total_steps))


def snapshot_steps(settings: UpdateSettings, after: int = 0) -> tuple[int, ...]:
    """Return the environment steps at which a snapshot is kept, leaving out those up to `after`."""
    updates = snapshot_points(settings.updates, settings.snapshots)
    steps = [update * settings.steps_per_update for update in updates]
    return tuple(step for step in steps if step > after)


def weights_of(params: Params) -> dict[str, np.ndarray]:
    """Flatten Flax's nested parameters into NumPy arrays, with names such as `actor/output/kernel`."""
    return {name: np.asarray(array) for name, array in flatten_dict(params, sep="/").items()}


def _curves_table(curve: list[CurvePoint]) -> pl.DataFrame:
    """Return the curve as a table, with a column for each metric that any point has."""
    names = dict.fromkeys(name for point in curve for name in point)
    schema = {name: pl.Int64 if name in ("step", "episodes") else pl.Float64 for name in names}
    return pl.DataFrame(curve, schema=schema)


def _late_return(curves: pl.DataFrame) -> float | None:
    """Return the mean return of the episodes that ended in the last tenth of training, or None if none did."""
    late = curves.tail(max(len(curves) // 10, 1)).drop_nulls("episode_return")
    if late.is_empty():
        return None
    return float(np.average(late["episode_return"], weights=late["episodes"]))
