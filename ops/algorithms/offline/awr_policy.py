"""The `awr_policy` asset: train one arm with one seed."""

import shutil
from collections.abc import Sequence
from typing import assert_never

import numpy as np
import polars as pl
import torch

from ops.algorithms.loop import snapshot_points
from ops.algorithms.offline.awr import AwrLearner, MonitoredAwr
from ops.algorithms.offline.batches import HiddenInput, ShuffledInput, StoredInput, TeacherInput, ZeroInput
from ops.algorithms.offline.learner_adapter import LearnerAdapter, load_learner_class
from ops.algorithms.offline.learner_trial import prepare_training
from ops.algorithms.offline.settings import AwrRecipe, ShuffledSettings
from ops.algorithms.offline.stream import EpisodeStream, hold_out
from ops.algorithms.offline.training import MIN_HELD_OUT_STEPS, EarlyStopping, Training, check_steps, train
from ops.job import Job
from ops.llm.labels.canaries import Canaries
from ops.llm.labels.settings import STATS, LabelsRecipe, suffix_in
from ops.llm.labels.stored_labels import StoredLabels
from ops.policies.arms import ARMS, MODEL, Arm, SecondInput
from ops.policies.card import CARD, CURVES, SHUFFLE_BANK, TEACHER, PolicyCard
from ops.policies.loading import PolicyLoader
from ops.policies.torch_network import OfflineNetwork
from resources.errors import CraftlineError
from resources.runtime.devices import torch_device
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import write_table
from resources.store.tensors import WEIGHTS, read_tensors, write_tensors
from resources.store.trajectories import Trajectories

VALIDATION_STEPS, VALIDATION_FRAMES = 16_384, 1024


def build(job: Job[AwrRecipe]) -> Summary:
    recipe, settings, arm = job.recipe, job.recipe.awr, ARMS[job.recipe.arm]
    shards = [Trajectories(artifact) for artifact in job.all("trajectories")]
    held_out = hold_out([len(shard) for shard in shards], settings.validation_share)
    is_training = [~mask for mask in held_out]
    stats = job.one(arm.labels.stats) if arm.labels else None
    card = _card(job, shards[0], stats)
    hidden = _hidden_input(job, arm, card, shards, is_training)
    # Where one of the model's labels is missing, every arm leaves out the step.
    labelled = _stored_input(states, shards) if (states := job.all(MODEL.states)) else None
    validation_steps = VALIDATION_FRAMES if card.frame_shape else VALIDATION_STEPS
    training, validation = (
        EpisodeStream(shards, job.all("returns"), hidden, selected, steps, labelled, card.private_columns)
        for selected, steps in ((is_training, settings.buffer_steps), (held_out, validation_steps))
    )
    if not training.steps or not validation.steps:
        raise CraftlineError(
            "Too many imported labels are missing to train and validate. Turn dataset.keep_labels off.",
            field="dataset.keep_labels",
        )

    network = OfflineNetwork(card, recipe.training_seed)
    if stats:
        moments = read_tensors(stats, STATS)
        network.label_mean[:] = torch.tensor(moments["mean"])
        network.label_std[:] = torch.tensor(moments["std"])
        Canaries.read(stats).write(job.output)
    if isinstance(hidden, TeacherInput):  # the moments of a one-hot choice
        network.label_mean[:], network.label_std[:] = 1 / card.action_count, card.action_count**-0.5
        (job.output / TEACHER).mkdir()
        for name in (CARD, WEIGHTS):
            shutil.copyfile(job.one("ppo_policy").verified_path(name), job.output / TEACHER / name)
    device = torch_device(job.execution.device)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    sample = validation.sample()
    may_stop = settings.early_stopping and not settings.learner and len(sample) >= MIN_HELD_OUT_STEPS
    learner: Training
    if settings.learner:
        prepare_training(job, device)
        kind = load_learner_class(settings.learner, job.locations)
        learner = LearnerAdapter(kind, network, settings, recipe.training_seed, device)
        card = card.model_copy(update={"is_greedy": learner.is_greedy})
    else:
        awr = AwrLearner(network, settings, arm.is_weighted, device, sparse=shards[0].codec.binary_size > 0)
        learner = MonitoredAwr(awr, recipe, EarlyStopping(sample.episodes) if may_stop else None)
    trained = train(job, card, learner, training, sample, check_steps(settings.steps * may_stop))
    if isinstance(learner, LearnerAdapter):
        learner.require_trained()

    card.write(job.output)
    write_tensors(job.output / WEIGHTS, trained.weights)
    write_table(job.output / CURVES, trained.curves)
    if isinstance(hidden, ShuffledInput):
        write_tensors(job.output / SHUFFLE_BANK, {"vectors": hidden.bank})
    return trained.curves.filter(pl.col("step") == trained.kept_step).drop("step").row(0, named=True) | {
        "parameters": parameters,
        "training_steps": training.steps,
        "validation_steps": validation.steps,
        "resumed_at_step": trained.resumed_at,
        "kept_step": trained.kept_step,
    }


def _card(job: Job[AwrRecipe], shard: Trajectories, stats: Artifact | None) -> PolicyCard:
    return PolicyCard(
        player=job.recipe.arm,
        env=job.recipe.env,
        observation_size=shard.codec.size,
        frame_shape=shard.codec.frame_shape,
        action_count=shard.action_count,
        width=job.recipe.awr.width,
        depth=job.recipe.awr.depth,
        label_width=shard.action_count if job.all("ppo_policy") else job.recipe.label_width,
        fusion=job.recipe.awr.fusion,
        labeller=LabelsRecipe.model_validate(stats.manifest.settings).labeller if stats else None,
        snapshot_steps=tuple(snapshot_points(job.recipe.awr.steps, job.recipe.snapshots)),
    )


def _hidden_input(
    job: Job[AwrRecipe], arm: Arm, card: PolicyCard, shards: Sequence[Trajectories], is_training: Sequence[np.ndarray]
) -> HiddenInput | None:
    def stored() -> StoredInput:
        assert arm.labels
        assert card.labeller
        return _stored_input(job.all(arm.labels.states), shards, card.labeller.layer)

    match arm.second_input:
        case SecondInput.NONE:
            return None
        case SecondInput.ZEROS:
            assert card.label_width
            return ZeroInput([shard.lengths for shard in shards], card.label_width)
        case SecondInput.LABELS:
            return stored()
        case SecondInput.SHUFFLED:
            assert isinstance(job.recipe.awr, ShuffledSettings)
            return ShuffledInput(stored(), is_training, job.recipe.awr.shuffle_bank, job.recipe.training_seed)
        case SecondInput.TEACHER:
            teacher = PolicyLoader(job.one("ppo_policy")).policy(job.execution.device)
            if teacher.card.memory:
                problem = "The oracle arm needs a teacher without memory. Leave it out, or choose another PPO agent."
                raise CraftlineError(problem, field="awr.arms")
            return TeacherInput(teacher, shards)
        case unknown:
            assert_never(unknown)


def _stored_input(states: Sequence[Artifact], shards: Sequence[Trajectories], layer: int | None = None) -> StoredInput:
    """Of the first saved layer, unless one is named."""
    labels = [StoredLabels(shard, "" if layer is None else suffix_in(shard, layer)) for shard in states]
    return StoredInput([shard.lengths for shard in shards], labels, states[0].manifest.settings["labeller"]["every"])
