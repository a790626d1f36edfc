"""A `clip_policy` sees frames, stacked and perhaps embedded as they were in training."""

from typing import Any

from ops.envs.vector import MakeEnvs, VectorEnv
from ops.job import Job
from ops.policies.loading import PolicyLoader
from ops.studies.clip.embedding import EmbeddedEnv, frozen_encoder_of
from ops.studies.clip.envs import open_frames
from ops.studies.clip.settings import ClipRecipe, ClipSettings, Disturbance
from resources.store.artifact import Artifact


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
