"""An imported shard as one of an experiment's `trajectories`."""

import math
import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from ops.data.imports.settings import STARTS, OtherGame, Start, sides_of
from ops.data.settings import AdoptedRecipe
from ops.envs.gymnasium_env import factory_of, registration_of
from ops.envs.instances import MakeEnv
from ops.envs.loading import Timed, load_environment
from ops.envs.settings import EnvSettings, is_jax
from ops.envs.spaces import Flattener
from ops.job import Job, Trial
from ops.randomness import evenly_spaced
from resources import plugins
from resources.errors import BadInput, CraftlineError
from resources.plugins import Locations
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.trajectories import GROUP, INDEX, Episode, Trajectories, TrajectoryWriter, summary_of

CHECKED_EPISODES = 8  # of a shard, by playing them again

_FIX = "Set env.name to the game that the data is from."


def adopt(job: Job[AdoptedRecipe]) -> Summary:
    """Craftax's is linked, so that it is on disk once. Another game's is stored again, as the game itself would be."""
    imported, other = job.one("imported"), job.recipe.other_game
    for name in imported.manifest.files:
        if not (other and name.startswith((GROUP, INDEX, STARTS))):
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
    episodes: Iterator[Episode] = (
        _as_played(episode, env, job.recipe) for episode in Trajectories(imported).episodes()
    )
    if STARTS in imported and env.flattener:
        episodes = _replayed(episodes, imported, _maker_of(job.recipe.env, job.locations), env.flattener, other)
    with job.progress(int(imported.manifest.summary["steps"] or 0), "steps") as advance:
        for episode in episodes:
            writer.add(episode)
            advance(len(episode))
    return imported.manifest.summary | summary_of(writer.close())


def _as_played(episode: Episode, env: Timed, recipe: AdoptedRecipe) -> Episode:
    """Give an imported episode the observations and the ending that the game itself would have stored."""
    assert recipe.other_game
    if not recipe.other_game.tells_truncation:
        if env.time_limit and not recipe.env.time_limit and len(episode) > env.time_limit:
            raise BadInput(
                f"dataset.imported has an episode of {len(episode):,} steps, and env.name stops at {env.time_limit:,}. "
                "If the files don't mark time-outs, add `truncated` to them. Otherwise, set env.time_limit.",
                field="env.time_limit",
            )
        if episode.end == "terminated" and len(episode) == env.time_limit:
            episode = replace(episode, end="truncated")
    try:
        return replace(episode, observations=_as_the_game_shows(episode.observations, env))
    except ValueError as error:
        raise BadInput(f"dataset.imported is not from env.name: {error}. {_FIX}", field="env.name") from error


def _as_the_game_shows(observations: np.ndarray, env: Timed) -> np.ndarray:
    """Flatten observations as the live game's are, or raise `ValueError` if it could not have shown them."""
    rows = observations.reshape(len(observations), -1)
    flattener = env.flattener
    if flattener and rows.shape[1] != env.spec.observation_size:
        return np.stack(list(map(flattener.flatten_choices, rows)))
    try:
        env.spec.codec.pack(rows)
    except CraftlineError as error:
        held = "frames are whole bytes" if env.spec.codec.is_bytes else "choices are 0 or 1"
        raise ValueError(f"an observation has other values, where the game's {held}") from error
    if flattener and flattener.choice_count:
        ones = rows.sum(axis=1)
        if (ones != flattener.choice_count).any():
            raise ValueError(f"an observation is not one-hot for each of the game's {flattener.choice_count} choices")
    return rows


def _replayed(
    episodes: Iterator[Episode], imported: Artifact, make: MakeEnv, flattener: Flattener, other: OtherGame
) -> Iterator[Episode]:
    """Recover all frames that are JPEG. Of an exact dataset, play enough again to tell another version of the game."""
    from ops.data.imports.replay import Replayer  # only this needs Minari

    replayer = Replayer(make, flattener, other.is_jpeg, str(imported.manifest.partition).rpartition("/")[0])
    starts = {number: Start(*start) for number, start in enumerate(imported.read_json(STARTS)) if start}
    returns = Trajectories(imported).index["return"].to_list()
    best_first = sorted(starts, key=returns.__getitem__, reverse=True)
    checked = {best_first[place] for place in evenly_spaced(len(best_first), CHECKED_EPISODES)}
    for number, episode in enumerate(episodes):
        if other.is_jpeg:
            yield replace(episode, observations=replayer.exact_observations(episode, starts[number]))
            continue
        if number in checked:
            replayer.check(episode, starts[number])
        yield episode


def _maker_of(env: EnvSettings, locations: Locations) -> MakeEnv:
    """Give the function that makes a Gymnasium game, which `env.name` has the factory or the id of."""
    if is_jax(env.name):
        factory: MakeEnv = plugins.load(env.name, locations, "env.name")
        return factory
    return factory_of(registration_of(env, locations).id_or_spec, env.time_limit)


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
    if env.flattener:
        with closing(_maker_of(recipe.env, locations)()) as game:
            _require_same_form(other, game.observation_space)
    elif other.is_jpeg:
        raise BadInput(
            "dataset.imported has lossy JPEG frames, and only the Gymnasium game that drew them can draw them again. "
            f"{_FIX} Or record it with jpeg_encoding=False.",
            field="env.name",
        )
    if not recipe.env.time_limit and other.time_limit not in (None, env.time_limit):
        problem = f"dataset.imported was played with a time limit of {other.time_limit}, which is not the game's own"
        raise BadInput(f"{problem}. Set env.time_limit to that, or to the one that you want.", field="env.time_limit")
    return env


def _require_same_form(other: OtherGame, space: spaces.Space[Any]) -> None:
    """Refuse observations that have as many values as the game's, but in another order or on another scale."""
    if not isinstance(space, spaces.Box):
        return
    is_frame = len(other.shape) > 1
    sides = other.shape if is_frame else other.sides
    if sides and sides_of(space.shape) not in ((), sides):
        problem = f"dataset.imported has observations of shape {sides}, but env.name has {space.shape}"
        raise BadInput(f"{problem}. Save them in that shape, or set env.name to their game.", field="env.name")
    highest = space.high.max()
    if is_frame and space.dtype != np.uint8 and 1 < highest < np.inf:
        raise BadInput(
            f"dataset.imported has frames, which are scaled to run from 0 to 1, but env.name shows floats up to "
            f"{highest:g}, which are not. Make its observations uint8.",
            field="env.name",
        )
