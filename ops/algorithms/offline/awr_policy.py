"""The `awr_policy` asset trains one arm with one seed on the stored dataset, with AWR or with a user's learner.

An *arm* is one of the agents that a study compares. Arms differ in their *second input*, which the network reads beside
the observation: nothing, zeros, labels, labels shuffled among episodes, or the action probabilities of the PPO
*teacher*. A *label* is a vector for one step of the game, such as a language model's hidden state after it reads a
prompt about that step. The *labeller* is the model that makes labels, with its settings.

`build` is the entry point. The *job* holds the inputs, the output folder and the *recipe*, which is the settings that
shape the output. A *shard* is one separately stored piece of the dataset. A *card* is the file in a checkpoint that
describes its network and what that network reads.
"""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

import numpy as np
import polars as pl
import torch

from ops.algorithms.loop import snapshot_points
from ops.algorithms.offline.awr import AwrLearner, MonitoredAwr
from ops.algorithms.offline.batches import SecondInputSource, ShuffledInput, StoredInput, TeacherInput, ZeroInput
from ops.algorithms.offline.learner_adapter import LearnerAdapter, load_learner_class
from ops.algorithms.offline.learner_trial import TrialSizes, prepare_training
from ops.algorithms.offline.settings import AwrRecipe, ShuffledSettings
from ops.algorithms.offline.stream import EpisodeStream, LabelDropout, hold_out
from ops.algorithms.offline.training import (
    MIN_HELD_OUT_STEPS,
    EarlyStopping,
    TrainingResult,
    early_stopping_checks,
    train,
)
from ops.data.selection import best_episodes
from ops.job import Job
from ops.llm.labels.canaries import Canaries
from ops.llm.labels.settings import STATS, LabelsRecipe, stored_layer_suffix
from ops.llm.labels.stored_labels import StoredLabels
from ops.policies.arms import ARMS, MODEL, SecondInput
from ops.policies.card import CARD, CURVES, SHUFFLE_BANK, TEACHER, PolicyCard
from ops.policies.encoders import Encoder
from ops.policies.loading import PolicyLoader
from ops.policies.torch_network import OfflineNetwork
from resources.errors import CraftlineError
from resources.runtime.devices import torch_device
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import write_table
from resources.store.tensors import WEIGHTS, read_tensors, write_tensors
from resources.store.trajectories import Trajectories

# Each check uses about this many held-out steps at most.
VALIDATION_STEPS = 16_384
VALIDATION_FRAMES = 1024  # where observations are frames


def build(job: Job[AwrRecipe]) -> Summary:
    """Train the recipe's arm, write its checkpoint, and return the metrics of the weights that were kept."""
    arm = ARMS[job.recipe.arm]
    shards = [Trajectories(artifact) for artifact in job.all("trajectories")]
    stats = job.one(arm.labels.stats) if arm.labels else None
    card = _card(job, shards[0], stats)
    training, validation = _streams(job, card, shards)
    if stats and job.recipe.awr.label_dropout:
        dropout = LabelDropout(job.recipe.awr.label_dropout, blank=read_tensors(stats, STATS)["mean"])
        training = replace(training, label_dropout=dropout)
    _write_second_input(job, training.second_input, stats)

    network = _untrained_network(job.recipe, card, stats, training.encoder)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())  # before a learner adds any
    if job.recipe.awr.learner:
        card, result = _train_users_learner(job, card, network, training, validation)
    else:
        result = _train_awr(job, card, network, training, validation)

    card.write(job.output)
    write_tensors(job.output / WEIGHTS, result.weights)
    write_table(job.output / CURVES, result.curves)

    kept_metrics = result.curves.filter(pl.col("step") == result.kept_step).drop("step").row(0, named=True)
    return {
        **kept_metrics,
        "parameters": parameter_count,
        "training_steps": training.steps,
        "validation_steps": validation.steps,
        "resumed_at_step": result.resumed_at,
        "kept_step": result.kept_step,
    }


def _card(job: Job[AwrRecipe], shard: Trajectories, stats: Artifact | None) -> PolicyCard:
    """Describe the policy, with the sizes of one shard of its dataset and the labeller of its labels' `stats`."""
    recipe = job.recipe
    has_teacher = bool(job.all("ppo_policy"))
    card = PolicyCard(
        player=recipe.arm,
        env=recipe.env,
        observation_size=shard.codec.size,
        frame_shape=shard.codec.frame_shape,
        action_count=shard.action_count,
        width=recipe.awr.width,
        depth=recipe.awr.depth,
        label_width=shard.action_count if has_teacher else recipe.label_width,
        fusion=recipe.awr.fusion,
        labeller=LabelsRecipe.model_validate(stats.manifest.settings).labeller if stats else None,
        snapshot_steps=tuple(snapshot_points(recipe.awr.steps, recipe.snapshots)),
        encoder=recipe.awr.encoder,
    )
    return card.with_encoder_canary(lambda: shard.codec.unpack(shard.packed(range(1))), job.locations)


def _streams(
    job: Job[AwrRecipe], card: PolicyCard, shards: Sequence[Trajectories]
) -> tuple[EpisodeStream, EpisodeStream]:
    """Split the dataset into a stream of training episodes and a stream of held-out ones."""
    settings = job.recipe.awr
    is_used = best_episodes(shards, job.all("returns"), settings.best_share)
    is_held_out = hold_out(is_used, settings.validation_share)
    is_training = [used & ~held_out for used, held_out in zip(is_used, is_held_out, strict=True)]
    encoder = card.load_encoder(job.locations)
    second_input = _second_input(job, card, shards, is_training, encoder)

    # Where one of the model's labels is missing, every arm leaves out the step, so that all learn from the same data.
    model_states = job.all(MODEL.states)
    required_labels = _stored_input(model_states, shards) if model_states else None

    def stream_of(selected: Sequence[np.ndarray], buffer_steps: int) -> EpisodeStream:
        returns = job.all("returns")
        return EpisodeStream(
            shards, returns, second_input, selected, buffer_steps, required_labels, card.private_columns, encoder
        )

    training = stream_of(is_training, settings.buffer_steps)
    validation = stream_of(is_held_out, VALIDATION_FRAMES if card.frame_shape else VALIDATION_STEPS)
    if not training.steps or not validation.steps:
        raise CraftlineError(
            "Too many imported labels are missing to train and validate. Turn dataset.keep_labels off.",
            field="dataset.keep_labels",
        )
    return training, validation


def _second_input(
    job: Job[AwrRecipe],
    card: PolicyCard,
    shards: Sequence[Trajectories],
    is_training: Sequence[np.ndarray],
    encoder: Encoder | None,
) -> SecondInputSource | None:
    """Return the source of what the arm is given beside each observation, or None if it is given nothing."""
    arm = ARMS[job.recipe.arm]

    def arms_labels() -> StoredInput:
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
            return arms_labels()
        case SecondInput.SHUFFLED:
            assert isinstance(job.recipe.awr, ShuffledSettings)
            return ShuffledInput(arms_labels(), is_training, job.recipe.awr.shuffle_bank, job.recipe.training_seed)
        case SecondInput.TEACHER:
            teacher = PolicyLoader(job.one("ppo_policy"), job.locations).policy(job.execution.device)
            if teacher.card.memory:
                problem = "The oracle arm needs a teacher without memory. Leave it out, or choose another PPO agent."
                raise CraftlineError(problem, field="awr.arms")
            return TeacherInput(teacher, shards, encoder)
        case unknown:
            assert_never(unknown)


def _stored_input(states: Sequence[Artifact], shards: Sequence[Trajectories], layer: int | None = None) -> StoredInput:
    """Open each shard's labels, of the model's layer with this number, or else of the first that was saved."""
    labels = []
    for artifact in states:
        suffix = "" if layer is None else stored_layer_suffix(artifact, layer)
        labels.append(StoredLabels(artifact, suffix))
    every = states[0].manifest.settings["labeller"]["every"]
    return StoredInput([shard.lengths for shard in shards], labels, every)


def _untrained_network(
    recipe: AwrRecipe, card: PolicyCard, stats: Artifact | None, encoder: Encoder | None
) -> OfflineNetwork:
    """Return a new network, with the mean and the spread by which it normalises its second input."""
    network = OfflineNetwork(card.behind(encoder), recipe.training_seed)
    if stats:
        moments = read_tensors(stats, STATS)
        network.label_mean[:] = torch.tensor(moments["mean"])
        network.label_std[:] = torch.tensor(moments["std"])
    if ARMS[recipe.arm].second_input is SecondInput.TEACHER:  # the moments of a one-hot choice
        network.label_mean[:] = 1 / card.action_count
        network.label_std[:] = card.action_count**-0.5
    return network


def _train_awr(
    job: Job[AwrRecipe], card: PolicyCard, network: OfflineNetwork, training: EpisodeStream, validation: EpisodeStream
) -> TrainingResult:
    """Train with AWR or behaviour cloning, and with early stopping if that is on and enough steps are held out."""
    settings = job.recipe.awr
    device = torch_device(job.execution.device)
    held_out = validation.sample()
    is_sparse = training.shards[0].codec.binary_size > 0 and training.encoder is None
    learner = AwrLearner(network, settings, settings.is_weighted(ARMS[job.recipe.arm]), device, sparse=is_sparse)

    stopping = None
    more_checks: set[int] = set()
    if settings.early_stopping and len(held_out) >= MIN_HELD_OUT_STEPS:
        stopping = EarlyStopping(held_out.episodes)
        more_checks = early_stopping_checks(settings.steps)
    return train(job, card, MonitoredAwr(learner, job.recipe, stopping), training, held_out, more_checks)


def _train_users_learner(
    job: Job[AwrRecipe], card: PolicyCard, network: OfflineNetwork, training: EpisodeStream, validation: EpisodeStream
) -> tuple[PolicyCard, TrainingResult]:
    """Train with the class that `awr.learner` names. The card comes back saying whether its policy is greedy."""
    settings = job.recipe.awr
    assert settings.learner
    device = torch_device(job.execution.device)
    held_out = validation.sample()
    sizes = TrialSizes(network.observation_size, network.action_count, card.label_width or 0)
    prepare_training(job, sizes, device)
    learner_class = load_learner_class(settings.learner, job.locations)
    adapter = LearnerAdapter(learner_class, network, settings, job.recipe.training_seed, device)

    card = card.model_copy(update={"is_greedy": adapter.is_greedy})
    result = train(job, card, adapter, training, held_out, more_checks=set())
    adapter.require_trained()
    return card, result


def _write_second_input(job: Job[AwrRecipe], second_input: SecondInputSource | None, stats: Artifact | None) -> None:
    """Add to the checkpoint what it needs to get the same second input in evaluation."""
    if stats:
        # Canaries are prompts kept with their labels, by which evaluation checks that the labeller has not changed.
        Canaries.read(stats).write(job.output)
    if isinstance(second_input, ShuffledInput):
        write_tensors(job.output / SHUFFLE_BANK, {"vectors": second_input.bank})
    if isinstance(second_input, TeacherInput):
        (job.output / TEACHER).mkdir()
        for name in (CARD, WEIGHTS):
            shutil.copyfile(job.one("ppo_policy").verified_path(name), job.output / TEACHER / name)
