"""The `ppo_policy` asset: train PPO, and keep snapshots from along the way."""

import numpy as np
import polars as pl
from flax.traverse_util import flatten_dict

from ops.envs.loading import load_environment
from ops.job import Job
from ops.policies.card import CURVES, PolicyCard, snapshot_file
from ops.policies.snapshots import keep_snapshot, recover_snapshots, snapshot_points
from ops.ppo.devices import Devices
from ops.ppo.settings import PpoRecipe, PpoSettings
from ops.ppo.trainer import PpoTrainer
from resources.store.manifest import Summary
from resources.store.tables import write_table


def build(job: Job[PpoRecipe]) -> Summary:
    settings = job.recipe.ppo
    env = load_environment(job.recipe.env, job.locations, job.execution.device)
    devices = Devices.choose(settings, job.execution.device, job.execution.ppo_devices)
    trainer = PpoTrainer(env, settings, job.recipe.seed, devices)
    snapshots = snapshot_updates(settings)
    card = PolicyCard(
        player="ppo",
        env=job.recipe.env,
        observation_size=env.spec.observation_size,
        action_count=env.spec.action_count,
        width=settings.width,
        depth=settings.depth,
        snapshot_steps=tuple(update * settings.steps_per_update for update in snapshots),
    )
    files = {update: snapshot_file(card, number) for number, update in enumerate(snapshots)}
    _resume(job, trainer, files)

    resumed_at = trainer.updates_done * settings.steps_per_update
    with job.progress(card.snapshot_steps[-1], "steps", resumed_at) as advance:
        while trainer.updates_done < settings.updates:
            trainer.train_once()
            if trainer.updates_done in files:
                weights = {k: np.asarray(v) for k, v in flatten_dict(trainer.learning.params, sep="/").items()}
                keep_snapshot(job, files[trainer.updates_done], weights)
            if job.checkpoints.due():
                job.checkpoints.save("training", trainer.arrays(), curve=trainer.curve)
            advance(settings.steps_per_update)

    curves = pl.DataFrame(trainer.curve, schema_overrides={"episode_return": pl.Float64})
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


def snapshot_updates(settings: PpoSettings) -> list[int]:
    """The updates after which a snapshot is kept."""
    return snapshot_points(settings.updates, settings.snapshots)


def _resume(job: Job[PpoRecipe], trainer: PpoTrainer, files: dict[int, str]) -> None:
    saved = job.checkpoints.load("training")
    if saved and recover_snapshots(
        job, [file for update, file in files.items() if update <= len(saved.notes["curve"])]
    ):
        trainer.restore(saved.arrays, saved.notes["curve"])
