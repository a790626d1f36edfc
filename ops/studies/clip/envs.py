"""Opening the study's worlds: as frames, on the right levels, disturbed, and for `frozen_clip` embedded."""

from collections.abc import Sequence
from typing import Any

from ops.envs.make import make_vector_env, seeds_for
from ops.envs.settings import EnvSettings
from ops.envs.vector import Levels, MakeEnvs, VectorEnv
from ops.job import Job
from ops.policies.loading import PolicyLoader
from ops.studies.clip.disturbances import DisturbedEnv
from ops.studies.clip.embedding import EmbeddedEnv, frozen_encoder_of
from ops.studies.clip.settings import ClipRecipe, ClipSettings, Disturbance, Frames
from resources.errors import BadInput
from resources.plugins import Locations
from resources.store.artifact import Artifact


def open_frames(
    env: EnvSettings,
    locations: Locations,
    device: str,
    frames: Frames,
    disturbance: Disturbance,
    seeds: Sequence[int],
    unseen_levels: int | None = None,
) -> DisturbedEnv:
    # Training's, or the unseen ones that follow them.
    levels = Levels(frames.training_levels, unseen_levels) if unseen_levels else Levels(0, frames.training_levels)
    envs = make_vector_env(env, locations, seeds, frame_size=frames.frame_size, levels=levels, device=device)
    if envs.actions.bounds:
        problem = f"env.name: {env.name} has continuous actions, and the clip study needs discrete ones."
        raise BadInput(problem, field="env.name")
    return DisturbedEnv(envs, disturbance, frames.frame_stack, seeds)


def open_training(recipe: ClipRecipe, locations: Locations, device: str) -> DisturbedEnv:
    seeds = seeds_for("training world", recipe.training_seed, range(recipe.ppo.num_envs))
    return open_frames(recipe.env, locations, device, recipe.frames, recipe.training, seeds)


class ClipLoader(PolicyLoader):
    def __init__(self, checkpoint: Artifact) -> None:
        super().__init__(checkpoint)
        self.trained = ClipRecipe(**checkpoint.manifest.settings)
        self.is_always_greedy = self.trained.rainbow is not None  # its outputs are values, not probabilities

    def env(self, job: Job[Any]) -> MakeEnvs:
        return self.disturbed(job, Disturbance(), ClipSettings().unseen_levels)

    def disturbed(self, job: Job[Any], disturbance: Disturbance, unseen_levels: int | None) -> MakeEnvs:
        trained, frozen = self.trained, frozen_encoder_of(job, self.trained)

        def make(seeds: list[int]) -> VectorEnv:
            device = job.execution.device
            envs = open_frames(trained.env, job.locations, device, trained.frames, disturbance, seeds, unseen_levels)
            return EmbeddedEnv(envs, frozen) if frozen else envs

        return make
