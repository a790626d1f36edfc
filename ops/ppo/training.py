"""Running a trainer to its end, with snapshots and saved progress, and writing its checkpoint."""

from typing import Any

import numpy as np
import polars as pl
from flax.traverse_util import flatten_dict

from ops.job import Job
from ops.policies.card import CURVES, PolicyCard, snapshot_file
from ops.policies.snapshots import keep_snapshot, recover_snapshots, snapshot_points
from ops.ppo.settings import UpdateSettings
from ops.ppo.trainer import Trainer
from resources.store.manifest import Summary
from resources.store.tables import write_table


def snapshot_steps(settings: UpdateSettings) -> tuple[int, ...]:
    """The steps after which a snapshot is kept."""
    return tuple(update * settings.steps_per_update for update in snapshot_points(settings.updates, settings.snapshots))


def train(job: Job[Any], trainer: Trainer, card: PolicyCard) -> Summary:
    per_update = trainer.settings.steps_per_update
    files = {step // per_update: snapshot_file(card, number) for number, step in enumerate(card.snapshot_steps)}
    _resume(job, trainer, files)

    resumed_at = trainer.updates_done * per_update
    with job.progress(card.snapshot_steps[-1], "steps", resumed_at) as advance:
        while trainer.updates_done < trainer.settings.updates:
            trainer.train_once()
            if trainer.updates_done in files:
                weights = {k: np.asarray(v) for k, v in flatten_dict(trainer.learning.params, sep="/").items()}
                keep_snapshot(job, files[trainer.updates_done], weights)
            if job.checkpoints.due():
                job.checkpoints.save("training", trainer.arrays(), curve=trainer.curve)
            advance(per_update)

    schema = {name: pl.Int64 if name in ("step", "episodes") else pl.Float64 for name in trainer.curve[0]}
    curves = pl.DataFrame(trainer.curve, schema=schema)
    write_table(job.output / CURVES, curves)
    card.write(job.output)
    return {
        "steps": card.snapshot_steps[-1],
        "episodes": int(curves["episodes"].sum()),
        "late_training_return": _late_return(curves),
        "resumed_at_step": resumed_at,
    }


def _late_return(curves: pl.DataFrame) -> float | None:
    """The mean return of the episodes that ended in the last tenth of training."""
    late = curves.tail(max(len(curves) // 10, 1)).drop_nulls()
    return float(np.average(late["episode_return"], weights=late["episodes"])) if len(late) else None


def _resume(job: Job[Any], trainer: Trainer, files: dict[int, str]) -> None:
    saved = job.checkpoints.load("training")
    if saved and recover_snapshots(
        job, [file for update, file in files.items() if update <= len(saved.notes["curve"])]
    ):
        trainer.restore(saved.arrays, saved.notes["curve"])
