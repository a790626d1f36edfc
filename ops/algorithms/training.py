"""Running a trainer to its end, with snapshots and saved progress, and writing its checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from flax.traverse_util import flatten_dict

from ops.algorithms.loop import keep_snapshot, recover_snapshots, snapshot_points
from ops.algorithms.settings import UpdateSettings
from ops.job import Job
from ops.policies.card import CURVES, PolicyCard, snapshot_file
from ops.policies.flax_network import Params
from resources.store.manifest import Summary
from resources.store.tables import write_table

CurvePoint = dict[str, float | None]


class Trainable(ABC):
    """A learner that plays, in updates of `settings.steps_per_update` steps. Each adds a point to `curve`."""

    settings: UpdateSettings
    curve: list[CurvePoint]
    train_state: Any  # with its `params`

    @property
    def updates_done(self) -> int:
        return len(self.curve)

    @abstractmethod
    def train_once(self) -> None: ...

    @abstractmethod
    def state_dict(self) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None: ...


def snapshot_steps(settings: UpdateSettings, after: int = 0) -> tuple[int, ...]:
    """The steps after which a snapshot is kept."""
    steps = (update * settings.steps_per_update for update in snapshot_points(settings.updates, settings.snapshots))
    return tuple(step for step in steps if step > after)


def weights_of(params: Params) -> dict[str, np.ndarray]:
    return {name: np.asarray(array) for name, array in flatten_dict(params, sep="/").items()}


def train(
    job: Job[Any],
    trainer: Trainable,
    card: PolicyCard,
    *,
    start: tuple[Mapping[str, np.ndarray], list[CurvePoint]] | None = None,
    keeps_optimiser: bool = False,
) -> Summary:
    """With `keeps_optimiser`, each snapshot comes with all that it takes to `start` from it."""
    per_update = trainer.settings.steps_per_update
    files = {step // per_update: [snapshot_file(card, number)] for number, step in enumerate(card.snapshot_steps)}
    for update, own in files.items():
        own += [f"resume/{update * per_update}.safetensors"] * keeps_optimiser
    if state := _saved_state(job, files) or start:
        trainer.load_state_dict(*state)

    resumed_at = trainer.updates_done * per_update
    with job.progress(card.snapshot_steps[-1], "steps", resumed_at, lambda: trainer.curve) as advance:
        while trainer.updates_done < trainer.settings.updates:
            trainer.train_once()
            if trainer.updates_done in files:
                weights, *whole = files[trainer.updates_done]
                keep_snapshot(job, weights, weights_of(trainer.train_state.params))
                for file in whole:
                    keep_snapshot(job, file, trainer.state_dict())
            if job.checkpoints.due():
                save_progress(job, trainer)
            advance(per_update)

    names = dict.fromkeys(name for point in trainer.curve for name in point)
    schema = {name: pl.Int64 if name in ("step", "episodes") else pl.Float64 for name in names}
    curves = pl.DataFrame(trainer.curve, schema=schema)
    write_table(job.output / CURVES, curves)
    card.write(job.output)
    return {
        "steps": card.snapshot_steps[-1],
        "episodes": int(curves["episodes"].sum()),
        "late_training_return": _late_return(curves),
        "resumed_at_step": resumed_at,
    }


def save_progress(job: Job[Any], trainer: Trainable) -> None:
    job.checkpoints.save("training", trainer.state_dict(), curve=trainer.curve)


def _late_return(curves: pl.DataFrame) -> float | None:
    """The mean return of the episodes that ended in the last tenth of training."""
    late = curves.tail(max(len(curves) // 10, 1)).drop_nulls("episode_return")
    return float(np.average(late["episode_return"], weights=late["episodes"])) if len(late) else None


def _saved_state(job: Job[Any], files: dict[int, list[str]]) -> tuple[dict[str, np.ndarray], list[CurvePoint]] | None:
    if (saved := job.checkpoints.load("training")) is None:
        return None
    kept = [file for update, own in files.items() if update <= len(saved.notes["curve"]) for file in own]
    return (saved.arrays, saved.notes["curve"]) if recover_snapshots(job, kept) else None
