"""Opening the study's worlds: as frames, on the right levels, disturbed, and for `frozen_clip` embedded."""

from collections.abc import Sequence

from ops.envs.make import make_vector_env, seeds_for
from ops.envs.settings import EnvSettings
from ops.envs.vector import Levels
from ops.studies.clip.disturbances import DisturbedEnv
from ops.studies.clip.settings import ClipRecipe, Disturbance, Frames
from resources.errors import BadInput
from resources.plugins import Locations


def levels_of(frames: Frames, unseen: int | None) -> Levels:
    """Training's, or the `unseen` that follow them."""
    return Levels(frames.training_levels, unseen) if unseen else Levels(0, frames.training_levels)


def open_frames(
    env: EnvSettings,
    locations: Locations,
    device: str,
    frames: Frames,
    disturbance: Disturbance,
    seeds: Sequence[int],
    unseen_levels: int | None = None,
) -> DisturbedEnv:
    levels = levels_of(frames, unseen_levels)
    envs = make_vector_env(env, locations, seeds, frame_size=frames.frame_size, levels=levels, device=device)
    if envs.actions.bounds:
        problem = f"env.name: {env.name} has continuous actions, and the clip study needs discrete ones."
        raise BadInput(problem, field="env.name")
    return DisturbedEnv(envs, disturbance, frames.frame_stack, seeds)


def open_training(recipe: ClipRecipe, locations: Locations, device: str) -> DisturbedEnv:
    seeds = seeds_for("training world", recipe.training_seed, range(recipe.ppo.num_envs))
    return open_frames(recipe.env, locations, device, recipe.frames, recipe.training, seeds)
