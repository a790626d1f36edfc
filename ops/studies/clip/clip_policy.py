"""The `clip_policy` asset is an agent that learns from frames, for one arm and one training seed.

An *arm* is one agent of the comparison: PPO, PPG, Rainbow, or PPO on a frozen encoder. PPO may have an *alignment*
loss, which pulls its latent towards a *target*, a CLIP-like encoder's embedding of the undisturbed state. A *permuted*
arm gets other states' targets, as a control. The job's *recipe* holds this arm's settings.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.ppo.host_trainer import FrameTrainer
from ops.algorithms.ppo.ppg import PpgTrainer
from ops.algorithms.rainbow import RainbowTrainer
from ops.algorithms.training import snapshot_steps, train
from ops.job import Job, Trial
from ops.policies.card import CURVES, PolicyCard
from ops.policies.flax_actor import describe_network
from ops.policies.frame_networks import FramePolicy, PhasicPolicy, RainbowNetwork
from ops.randomness import generator_for
from ops.studies.clip.alignment import (
    AlignmentLoss,
    AlignmentTargets,
    TrueState,
    embed_states,
    permute_targets,
    true_states,
)
from ops.studies.clip.embedding import EmbeddedEnv, Embedder, observation_embedder
from ops.studies.clip.envs import DisturbedEnv, open_frame_envs, open_training_envs
from ops.studies.clip.settings import PERMUTED, ClipRecipe, weight_of
from resources.jax_runtime import prepare_jax
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table
from resources.store.tensors import read_tensors


class _ResumedState(NamedTuple):
    arrays: dict[str, np.ndarray]  # the trainer's `state_dict`
    curve: list[Any]  # its points up to then


def build(job: Job[ClipRecipe]) -> Summary:
    """Train the arm's agent, from the start or from `clip.resume`. Each snapshot can be trained on from in turn."""
    prepare_jax(job.execution.device)
    recipe = job.recipe
    trainer = _make_trainer(job)

    start = None
    start_step = 0
    if recipe.resume:
        start = _read_resumed_state(Path(job.locations[recipe.resume]))
        start_step = start.curve[-1]["step"]

    observation_size = trainer.worlds.observations[0].size
    card = PolicyCard.of_network(recipe.arm, recipe.env, describe_network(trainer.network), observation_size)
    card = card.model_copy(update={"snapshot_steps": snapshot_steps(recipe.ppo, after=start_step)})
    return train(job, trainer, card, start=start, keeps_optimiser=True)


def _make_trainer(job: Job[ClipRecipe]) -> FrameTrainer | RainbowTrainer:
    recipe = job.recipe
    seed = recipe.training_seed
    envs = open_training_envs(recipe, job.locations, job.execution.device)
    embedder = observation_embedder(job, recipe)
    worlds = HostEnvs(EmbeddedEnv(envs, embedder) if embedder else envs, recipe.ppo.num_envs)
    action_count = envs.actions.count
    observation_shape = worlds.observations.shape[1:]

    if recipe.rainbow:
        rainbow = recipe.rainbow
        network = RainbowNetwork(action_count, observation_shape, rainbow.atoms, rainbow.value_range, rainbow.noise)
        return RainbowTrainer(worlds, network, recipe.ppo, rainbow, seed, clips_rewards=recipe.clip_rewards)
    if recipe.ppg:
        phasic_policy = PhasicPolicy(action_count, observation_shape)
        return PpgTrainer(worlds, phasic_policy, recipe.ppo, recipe.ppg, seed, clips_rewards=recipe.clip_rewards)

    frame_shape = None if embedder else observation_shape
    policy = FramePolicy(action_count, frame_shape, is_frozen=recipe.arm == "frozen_random")
    if not (recipe.alignment and recipe.encoder):
        return FrameTrainer(worlds, policy, recipe.ppo, seed, clips_rewards=recipe.clip_rewards)

    recorder = _TargetRecorder(envs, worlds.slots, recipe, Embedder.for_job(job, recipe.encoder))
    worlds.before_step = recorder.record_states
    return FrameTrainer(
        worlds,
        policy.clone(target_width=recorder.target_width()),
        recipe.ppo,
        seed,
        clips_rewards=recipe.clip_rewards,
        auxiliary=AlignmentLoss(weight_of(recipe.arm), recipe.alignment.loss),
        take_targets=recorder.take_targets,
    )


class _TargetRecorder:
    """A `_TargetRecorder` notes the true states before each step, so that a whole rollout's are embedded together."""

    def __init__(self, envs: DisturbedEnv, slots: np.ndarray, recipe: ClipRecipe, embedder: Embedder) -> None:
        assert recipe.alignment
        self._envs = envs
        self._slots = slots
        self._recipe = recipe
        self._alignment = recipe.alignment
        self._embedder = embedder
        self._rollout_states: list[TrueState] = []

    def target_width(self) -> int:
        """Return the width of the encoder's embeddings, by embedding one state."""
        state = true_states(self._envs, self._slots, self._alignment)[0]
        return self._embedder.embed([state.content]).shape[1]

    def record_states(self) -> None:
        """Note the state that each world is about to act in."""
        self._rollout_states += true_states(self._envs, self._slots, self._alignment)

    def take_targets(self, update: int) -> AlignmentTargets:
        """Return the targets of the rollout that has just been played, with a row for each step of each world."""
        targets = embed_states(self._rollout_states, self._embedder)
        self._rollout_states = []
        if self._recipe.arm.startswith(PERMUTED):
            return permute_targets(targets, generator_for("permuted targets", self._recipe.training_seed, update))
        return targets


def _read_resumed_state(file: Path) -> _ResumedState:
    """Read a published `clip_policy`'s `resume/STEP.safetensors`."""
    folder = file.parents[1]
    checkpoint = Artifact.open(folder)
    saved_step = int(file.stem)
    curve = [point for point in read_table(checkpoint, CURVES).to_dicts() if point["step"] <= saved_step]
    return _ResumedState(read_tensors(checkpoint, file.relative_to(folder).as_posix()), curve)


def try_out(trial: Trial[ClipRecipe]) -> None:
    """Open and reset the game, and load the encoder if any arm uses it, so that neither fails late in a run."""
    first = trial.recipes[0]
    envs = open_frame_envs(first.env, trial.locations, trial.execution.device, first.frames, first.training, seeds=[0])
    envs.reset(np.arange(1))

    encoders = [recipe.encoder for recipe in trial.recipes if recipe.encoder]
    if encoders:
        Embedder(encoders[0], trial.locations, trial.execution).load_encoder()
