"""The `awr_policy` asset: train one arm with one seed."""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl
import torch

from ops.job import Job
from ops.labels.canaries import Canaries
from ops.labels.files import STATS, suffix_in
from ops.labels.settings import LabelsRecipe
from ops.labels.stored_labels import StoredLabels
from ops.offline.buffer import Buffer
from ops.offline.diagnostics import Tally
from ops.offline.hidden_inputs import HiddenInput, RealInput, ShuffledInput, ZeroInput
from ops.offline.learner import AwrLearner
from ops.offline.network import OfflineNetwork
from ops.offline.settings import ARMS_WITH_LABELS, AwrRecipe, ShuffledSettings
from ops.offline.split import hold_out
from ops.offline.stream import EpisodeStream
from ops.policies.card import CURVES, SHUFFLE_BANK, WEIGHTS, PolicyCard, snapshot_file
from ops.policies.snapshots import keep_snapshot, recover_snapshots, snapshot_points
from resources.devices import torch_device
from resources.errors import CraftlineError
from resources.store.manifest import Summary
from resources.store.tables import write_table
from resources.store.tensors import read_tensors, write_tensors
from resources.store.trajectories import Trajectories

CURVE_POINTS = 20
VALIDATION_STEPS, VALIDATION_FRAMES = 16_384, 1024
VALIDATION_BATCH = 1024


def build(job: Job[AwrRecipe]) -> Summary:
    recipe, settings = job.recipe, job.recipe.awr
    shards = [Trajectories(artifact) for artifact in job.all("trajectories")]
    held_out = hold_out([len(shard) for shard in shards], settings.validation_share)
    is_training = [~mask for mask in held_out]
    card = _card(job, shards[0])
    hidden = _hidden_input(job, card, shards, is_training)
    training = EpisodeStream(shards, job.all("returns"), hidden, is_training, settings.buffer_steps)
    validation_steps = VALIDATION_FRAMES if card.frame_shape else VALIDATION_STEPS
    validation = EpisodeStream(shards, job.all("returns"), hidden, held_out, validation_steps)
    if not training.steps or not validation.steps:
        raise CraftlineError(
            "Too many imported labels are missing to train and validate. Turn dataset.keep_labels off.",
            field="dataset.keep_labels",
        )

    network = OfflineNetwork(card, recipe.training_seed)
    if card.labeller:
        stats = read_tensors(job.one("hidden_stats"), STATS)
        network.label_mean[:] = torch.tensor(stats["mean"])
        network.label_std[:] = torch.tensor(stats["std"])
        Canaries.read(job.one("hidden_stats")).write(job.output)
    device = torch_device(job.execution.device)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    learner = AwrLearner(network, settings, recipe.arm != "bc", device, sparse=shards[0].codec.binary_size > 0)
    curves, resumed_at = _train(job, card, learner, training, validation.sample(), device)

    card.write(job.output)
    write_tensors(job.output / WEIGHTS, learner.weights())
    write_table(job.output / CURVES, curves)
    if isinstance(hidden, ShuffledInput):
        write_tensors(job.output / SHUFFLE_BANK, {"vectors": hidden.bank})
    return {
        "parameters": parameters,
        "training_steps": training.steps,
        "validation_steps": validation.steps,
        "resumed_at_step": resumed_at,
        **curves.drop("step").row(-1, named=True),
    }


def _card(job: Job[AwrRecipe], shard: Trajectories) -> PolicyCard:
    labeller = None
    if job.recipe.arm in ARMS_WITH_LABELS:
        labeller = LabelsRecipe.model_validate(job.one("hidden_stats").manifest.settings).labeller
    return PolicyCard(
        player=job.recipe.arm,
        env=job.recipe.env,
        observation_size=shard.codec.size,
        frame_shape=shard.codec.frame_shape,
        action_count=shard.action_count,
        width=job.recipe.awr.width,
        depth=job.recipe.awr.depth,
        label_width=job.recipe.label_width,
        fusion=job.recipe.awr.fusion,
        labeller=labeller,
        snapshot_steps=tuple(snapshot_points(job.recipe.awr.steps, job.recipe.snapshots)),
    )


def _hidden_input(
    job: Job[AwrRecipe], card: PolicyCard, shards: Sequence[Trajectories], is_training: Sequence[np.ndarray]
) -> HiddenInput | None:
    lengths = [shard.lengths for shard in shards]
    if card.labeller is None:
        return ZeroInput(lengths, card.label_width) if card.label_width else None
    suffix = suffix_in(job.all("hidden_states")[0], card.labeller.layer)
    real = RealInput(lengths, [StoredLabels(shard, suffix) for shard in job.all("hidden_states")], card.labeller.every)
    if isinstance(settings := job.recipe.awr, ShuffledSettings):
        return ShuffledInput(real, is_training, settings.shuffle_bank, job.recipe.training_seed)
    return real


def _train(
    job: Job[AwrRecipe],
    card: PolicyCard,
    learner: AwrLearner,
    training: EpisodeStream,
    validation: Buffer,
    device: torch.device,
) -> tuple[pl.DataFrame, int]:
    """Returns the curves, and the step that training resumed from."""
    settings, tally = job.recipe.awr, Tally(device)
    done, curve = 0, []
    snapshots = {step: snapshot_file(card, number) for number, step in enumerate(card.snapshot_steps[:-1])}
    saved = job.checkpoints.load("training")
    if saved and recover_snapshots(job, [file for step, file in snapshots.items() if step <= saved.notes["step"]]):
        learner.restore(saved.arrays)
        tally.sums += torch.tensor(saved.arrays["tally"], device=device)
        done, curve = saved.notes["step"], saved.notes["curve"]

    log_every = -(-settings.steps // CURVE_POINTS)
    batches = training.batches(settings.batch_size, job.recipe.training_seed, skip=done)
    with job.progress(settings.steps, "steps", done) as advance:
        for step, batch in zip(range(done + 1, settings.steps + 1), batches, strict=False):
            tally.add(learner.learn(batch))
            if step % log_every == 0 or step == settings.steps:
                curve.append({"step": step, **tally.take(), **_validate(learner, validation, device)})
                _require_finite(curve[-1])
            if step in snapshots:
                keep_snapshot(job, snapshots[step], learner.weights())
            if job.checkpoints.due():
                arrays = learner.arrays() | {"tally": tally.sums.cpu().numpy()}
                job.checkpoints.save("training", arrays, step=step, curve=curve)
            advance(1)
    schema = {name: pl.Int64 if name == "step" else pl.Float64 for name in curve[0]}
    return pl.DataFrame(curve, schema=schema), done


@torch.no_grad()
def _validate(learner: AwrLearner, validation: Buffer, device: torch.device) -> dict[str, float | None]:
    tally = Tally(device)
    for steps in np.array_split(np.arange(len(validation)), -(-len(validation) // VALIDATION_BATCH)):
        tally.add(learner.assess(validation.batch(steps)))
    return {f"validation_{name}": value for name, value in tally.take().items()}


def _require_finite(point: dict[str, float | None]) -> None:
    if not all(value is None or math.isfinite(value) for value in point.values()):
        raise CraftlineError(
            f"AWR's loss is not finite at step {point['step']}. Lower awr.learning_rate.", field="awr.learning_rate"
        )
