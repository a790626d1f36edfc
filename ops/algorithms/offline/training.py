"""AWR's training loop: gradient steps, held-out checks, snapshots, and progress that survives a stop."""

import math
from typing import NamedTuple

import numpy as np
import polars as pl
import torch

from ops.algorithms.offline.awr import AwrLearner
from ops.algorithms.offline.batches import EpisodeBuffer
from ops.algorithms.offline.diagnostics import Assessment, RunningMetrics
from ops.algorithms.offline.early_stopping import MIN_HELD_OUT_STEPS, EarlyStopping, Weights, check_steps
from ops.algorithms.offline.settings import AwrRecipe
from ops.algorithms.offline.stream import EpisodeStream
from ops.algorithms.snapshots import keep_snapshot, recover_snapshots
from ops.job import Job
from ops.policies.card import PolicyCard, snapshot_file
from ops.settings import AUTO
from resources.errors import CraftlineError

CURVE_POINTS = 20
VALIDATION_BATCH = 1024


class Trained(NamedTuple):
    weights: Weights
    kept_step: int  # the one that `weights` are from
    curves: pl.DataFrame
    resumed_at: int


def train(
    job: Job[AwrRecipe], card: PolicyCard, learner: AwrLearner, training: EpisodeStream, validation: EpisodeBuffer
) -> Trained:
    settings = job.recipe.awr
    tally, held_out_tally = (
        RunningMetrics(learner.device, with_beta=settings.beta == AUTO),
        RunningMetrics(learner.device),
    )
    stopping = EarlyStopping(validation.episodes)
    may_stop = settings.early_stopping and len(validation) >= MIN_HELD_OUT_STEPS
    log_every = -(-settings.steps // CURVE_POINTS)
    checks = {*range(log_every, settings.steps, log_every), settings.steps, *check_steps(settings.steps * may_stop)}
    snapshots = {step: snapshot_file(card, number) for number, step in enumerate(card.snapshot_steps[:-1])}

    def weights_to_keep() -> Weights:
        return stopping.best_weights if stopping.is_overfit else learner.weights()

    done, curve = 0, []
    saved = job.checkpoints.load("training")
    if saved and recover_snapshots(job, [file for step, file in snapshots.items() if step <= saved.notes["step"]]):
        learner.load_state_dict(saved.arrays)
        tally.sums += torch.tensor(saved.arrays["tally"], device=learner.device)
        if may_stop:
            stopping.load_state_dict(saved.arrays)
        done, curve = saved.notes["step"], saved.notes["curve"]

    batches = training.batches(settings.batch_size, job.recipe.training_seed, skip=done)
    with job.progress(settings.steps, "steps", done, lambda: curve) as advance:
        for step, batch in zip(range(done + 1, settings.steps + 1), batches, strict=False):
            tally.add(learner.learn(batch))
            if step in checks:
                held_out_tally.add(held_out := _assess(learner, validation))
                validated = {f"validation_{name}": value for name, value in held_out_tally.take().items()}
                curve.append({"step": step, **tally.take(), **validated})
                _require_finite(curve[-1])
                if may_stop:
                    log_probs, importance = held_out.log_probs.cpu().numpy(), held_out.weights.cpu().numpy()
                    stopping.check(step, log_probs, importance, learner.weights)
                    if stopping.should_stop(step):
                        break
            if step in snapshots:
                keep_snapshot(job, snapshots[step], weights_to_keep())
            if job.checkpoints.due():
                arrays = learner.state_dict() | stopping.state_dict() | {"tally": tally.sums.cpu().numpy()}
                job.checkpoints.save("training", arrays, step=step, curve=curve)
            advance(1)

    last_step = curve[-1]["step"]
    for file in (file for step, file in snapshots.items() if step >= last_step):  # they come after an early stop
        keep_snapshot(job, file, weights_to_keep())
    schema = {name: pl.Int64 if name == "step" else pl.Float64 for name in curve[0]}
    kept_step = stopping.best_step if stopping.is_overfit else last_step
    return Trained(weights_to_keep(), kept_step, pl.DataFrame(curve, schema=schema), done)


@torch.no_grad()
def _assess(learner: AwrLearner, validation: EpisodeBuffer) -> Assessment:
    """As one batch, though it is computed in parts."""
    parts = np.array_split(np.arange(len(validation)), -(-len(validation) // VALIDATION_BATCH))
    whole = Assessment(*map(torch.cat, zip(*(learner.assess(validation.batch(steps)) for steps in parts), strict=True)))
    weights, is_clipped = learner.weigh(whole.advantages)
    return whole._replace(weights=weights, is_clipped=is_clipped)


def _require_finite(point: dict[str, float | None]) -> None:
    if not all(value is None or math.isfinite(value) for value in point.values()):
        raise CraftlineError(
            f"AWR's loss is not finite at step {point['step']}. Lower awr.learning_rate.", field="awr.learning_rate"
        )
