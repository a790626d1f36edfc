"""The `clip_policy` asset: one arm and one training seed."""

from pathlib import Path
from typing import Any

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.ppo.host_trainer import FrameTrainer
from ops.algorithms.ppo.ppg import PpgTrainer
from ops.algorithms.rainbow import RainbowTrainer
from ops.algorithms.training import snapshot_steps, train
from ops.job import Job, Trial
from ops.policies.card import CURVES, PolicyCard
from ops.policies.flax_actor import described
from ops.policies.frame_networks import FramePolicy, PhasicPolicy, RainbowNetwork
from ops.randomness import generator_for
from ops.studies.clip.alignment import AlignmentLoss, Target, TrueState, permuted, targets_of, true_states
from ops.studies.clip.embedding import EmbeddedEnv, Embedder, frozen_encoder_of
from ops.studies.clip.envs import DisturbedEnv, open_frames, open_training
from ops.studies.clip.settings import PERMUTED, ClipRecipe, weight_of
from resources.jax_runtime import prepare_jax
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table
from resources.store.tensors import read_tensors


def build(job: Job[ClipRecipe]) -> Summary:
    prepare_jax(job.execution.device)
    recipe, trainer = job.recipe, trainer_for(job)
    card = PolicyCard.of_network(
        recipe.arm, recipe.env, described(trainer.network), trainer.worlds.observations[0].size
    )
    start = _earlier_state(Path(job.locations[recipe.resume])) if recipe.resume else None
    steps = snapshot_steps(recipe.ppo, after=start[1][-1]["step"] if start else 0)
    return train(job, trainer, card.model_copy(update={"snapshot_steps": steps}), start=start, keeps_optimiser=True)


def trainer_for(job: Job[ClipRecipe]) -> FrameTrainer | RainbowTrainer:
    recipe, seed, ppo = job.recipe, job.recipe.training_seed, job.recipe.ppo
    envs = open_training(recipe, job.locations, job.execution.device)
    frozen = frozen_encoder_of(job, recipe)
    worlds = HostEnvs(EmbeddedEnv(envs, frozen) if frozen else envs, ppo.num_envs)
    actions, shape = envs.actions.count, worlds.observations.shape[1:]
    options: dict[str, Any] = {"clips_rewards": recipe.clip_rewards}
    if rainbow := recipe.rainbow:
        network = RainbowNetwork(actions, shape, rainbow.atoms, rainbow.value_range, rainbow.noise)
        return RainbowTrainer(worlds, network, ppo, rainbow, seed, **options)
    if recipe.ppg:
        return PpgTrainer(worlds, PhasicPolicy(actions, shape), ppo, recipe.ppg, seed, **options)
    policy = FramePolicy(actions, None if frozen else shape, is_frozen=recipe.arm == "frozen_random")
    if recipe.alignment and recipe.encoder:
        recorder = _TargetRecorder(envs, worlds, recipe, Embedder.for_job(job, recipe.encoder))
        policy = policy.clone(target_width=recorder.width)
        options |= {
            "auxiliary": AlignmentLoss(weight_of(recipe.arm), recipe.alignment.loss),
            "take_targets": recorder.take,
        }
    return FrameTrainer(worlds, policy, ppo, seed, **options)


class _TargetRecorder:
    """Notes the true state before each step. A whole rollout's are then embedded together."""

    def __init__(self, envs: DisturbedEnv, worlds: HostEnvs, recipe: ClipRecipe, embedder: Embedder) -> None:
        settings = recipe.alignment
        self._recipe, self._embedder = recipe, embedder
        self._seen: list[TrueState] = []
        assert settings
        worlds.before_step = lambda: self._seen.extend(true_states(envs, worlds.slots, settings))
        self.width = embedder.embed([true_states(envs, worlds.slots, settings)[0].item]).shape[1]

    def take(self, update: int) -> Target:
        seen, self._seen = self._seen, []
        target = targets_of(seen, self._embedder)
        if self._recipe.arm.startswith(PERMUTED):
            return permuted(target, generator_for("permuted targets", self._recipe.training_seed, update))
        return target


def _earlier_state(file: Path) -> tuple[dict[str, Any], list[Any]]:
    checkpoint = Artifact.open(file.parents[1])
    curve = [point for point in read_table(checkpoint, CURVES).to_dicts() if point["step"] <= int(file.stem)]
    return read_tensors(checkpoint, file.relative_to(file.parents[1]).as_posix()), curve


def try_out(trial: Trial[ClipRecipe]) -> None:
    first = trial.recipes[0]
    HostEnvs(open_frames(first.env, trial.locations, trial.execution.device, first.frames, first.training, [0]), 1)
    if encoder := next((recipe.encoder for recipe in trial.recipes if recipe.encoder), None):
        _ = Embedder(encoder, trial.locations, trial.execution).encoder
