"""An imported shard as one of an experiment's `trajectories`."""

import math
import shutil
from dataclasses import replace

import numpy as np

from ops.data.settings import AdoptedRecipe
from ops.envs.loading import Timed, load_environment
from ops.job import Job, Trial
from resources.errors import BadInput
from resources.plugins import Locations
from resources.store.manifest import Summary
from resources.store.trajectories import GROUP, INDEX, Trajectories, TrajectoryWriter, summary_of

_FIX = "Set env.name to the game that the data is from."


def adopt(job: Job[AdoptedRecipe]) -> Summary:
    """Craftax's is linked, so that it is on disk once. Another game's is stored again, as the game itself would be."""
    imported, other = job.one("imported"), job.recipe.other_game
    for name in imported.manifest.files:
        if not (other and name.startswith((GROUP, INDEX))):
            source, target = imported.verified_path(name), job.output / name
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                target.hardlink_to(source)
            except OSError:
                shutil.copyfile(source, target)
    if not other:
        return imported.manifest.summary
    env = _fitting_game(job.recipe, job.locations, job.execution.device)
    writer = TrajectoryWriter(job.output, job.recipe.env.name, env.spec.codec, env.spec.action_count)
    for episode in Trajectories(imported).episodes():
        is_late = not other.tells_truncation and episode.end == "terminated" and len(episode) == env.time_limit
        seen = episode.observations
        if env.flattener and seen.shape[1] != env.spec.observation_size:
            try:
                seen = np.stack(list(map(env.flattener.flatten_choices, seen)))
            except ValueError as error:
                raise BadInput(f"dataset.imported is not from env.name: {error}. {_FIX}", field="env.name") from error
        writer.add(replace(episode, observations=seen, end="truncated" if is_late else episode.end))
    return imported.manifest.summary | summary_of(writer.close())


def preflight(trial: Trial[AdoptedRecipe]) -> None:
    for recipe in set(trial.recipes):
        _fitting_game(recipe, trial.locations, trial.execution.device)


def _fitting_game(recipe: AdoptedRecipe, locations: Locations, device: str) -> Timed:
    env, other = load_environment(recipe.env, locations, device), recipe.other_game
    assert other
    if frame_shape := env.spec.codec.frame_shape:
        fits = other.shape == frame_shape
    else:
        fits = math.prod(other.shape) in (env.spec.observation_size, env.flattener and env.flattener.choice_count)
    if not fits or other.actions > env.spec.action_count:
        raise BadInput(
            f"dataset.imported has observations of shape {other.shape} and {other.actions} actions, but env.name has "
            f"{env.spec.codec.shape} and {env.spec.action_count}. {_FIX}",
            field="env.name",
        )
    if not recipe.env.time_limit and other.time_limit not in (None, env.time_limit):
        problem = f"dataset.imported was played with a time limit of {other.time_limit}, which is not the game's own"
        raise BadInput(f"{problem}. Set env.time_limit to that, or to the one that you want.", field="env.time_limit")
    return env
