"""Adopting an imported shard makes it one of an experiment's own `trajectories`.

A Craftax shard is already in its final form, so its files are only linked. Another game's shard is checked against
the experiment's game, and stored again just as that game's own episodes would be.

A *shard* is one piece of the dataset, with a number of whole episodes. `craftline import` makes shards from a user's
files, before it is known which experiment will use them. The `trajectories` asset calls `adopt` with a `Job`, which
holds the imported shard, the folder to fill, and the *recipe*: the settings that name the game.
"""

import math
import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from ops.data.imports.settings import STARTS, OtherGame, ResetArguments, sides_of
from ops.data.settings import AdoptedRecipe
from ops.envs.gymnasium_env import gymnasium_factory, registration_of
from ops.envs.instances import MakeEnv
from ops.envs.loading import LoadedEnvironment, load_environment
from ops.envs.settings import EnvSettings, is_jax
from ops.envs.spaces import Flattener
from ops.job import Job, Trial
from ops.randomness import evenly_spaced
from resources import plugins
from resources.errors import BadInput, CraftlineError
from resources.plugins import Locations
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.trajectories import GROUP, INDEX, Episode, Trajectories, TrajectoryWriter, summarise_shard

_EPISODES_TO_REPLAY = 8  # of each shard, to notice that the game is another version
_SET_THE_GAME = "Set env.name to the game that the data is from."


def adopt(job: Job[AdoptedRecipe]) -> Summary:
    """Fill the job's folder from its `imported` input, and return the shard's summary."""
    imported = job.one("imported")
    other_game = job.recipe.other_game
    if other_game is None:
        _link_files(job, imported)
        return imported.manifest.summary

    _link_files(job, imported, except_prefixes=(GROUP, INDEX, STARTS))
    env = _load_matching_env(job.recipe, job.locations, job.execution.device)
    writer = TrajectoryWriter(job.output, job.recipe.env.name, env.spec.codec, env.spec.action_count)

    episodes: Iterator[Episode] = (
        _convert_episode(episode, env, job.recipe) for episode in Trajectories(imported).episodes()
    )
    if STARTS in imported and env.flattener:
        make_env = _gymnasium_factory(job.recipe.env, job.locations)
        episodes = _replay_episodes(episodes, imported, make_env, env.flattener, other_game)

    total_steps = int(imported.manifest.summary["steps"] or 0)
    with job.progress(total_steps, "steps") as advance:
        for episode in episodes:
            writer.add(episode)
            advance(len(episode))
    return imported.manifest.summary | summarise_shard(writer.close())


def preflight(trial: Trial[AdoptedRecipe]) -> None:
    """Refuse, before anything is built, imported data that can't be from the experiment's game."""
    for recipe in set(trial.recipes):
        _load_matching_env(recipe, trial.locations, trial.execution.device)


def _link_files(job: Job[AdoptedRecipe], imported: Artifact, except_prefixes: tuple[str, ...] = ()) -> None:
    """Hard-link the imported files into the job's folder, so that they are on disk once, or else copy them."""
    for name in imported.manifest.files:
        if name.startswith(except_prefixes):
            continue
        source = imported.verified_path(name)
        target = job.output / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            target.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, target)


def _convert_episode(episode: Episode, env: LoadedEnvironment, recipe: AdoptedRecipe) -> Episode:
    """Give an imported episode the observations and the ending that the game itself would have stored."""
    assert recipe.other_game
    if not recipe.other_game.tells_truncation:
        uses_games_own_limit = not recipe.env.time_limit
        if uses_games_own_limit and env.time_limit and len(episode) > env.time_limit:
            raise BadInput(
                f"dataset.imported has an episode of {len(episode):,} steps, and env.name stops at {env.time_limit:,}. "
                "If the files don't mark time-outs, add `truncated` to them. Otherwise, set env.time_limit.",
                field="env.time_limit",
            )
        if episode.end == "terminated" and len(episode) == env.time_limit:
            episode = replace(episode, end="truncated")

    try:
        return replace(episode, observations=_convert_observations(episode.observations, env))
    except ValueError as error:
        raise BadInput(f"dataset.imported is not from env.name: {error}. {_SET_THE_GAME}", field="env.name") from error


def _convert_observations(observations: np.ndarray, env: LoadedEnvironment) -> np.ndarray:
    """Flatten observations to (T + 1, size) as the live game's are, or raise `ValueError` if it can't show them."""
    rows = observations.reshape(len(observations), -1)
    flattener = env.flattener
    if flattener and rows.shape[1] != env.spec.observation_size:
        # The files hold a number for each discrete choice, where the game's observations are one-hot.
        return np.stack([flattener.flatten_choices(row) for row in rows])

    try:
        env.spec.codec.pack(rows)
    except CraftlineError as error:
        rule = "frames are whole bytes" if env.spec.codec.is_bytes else "choices are 0 or 1"
        raise ValueError(f"an observation has other values, where the game's {rule}") from error

    if flattener and flattener.choice_count:
        ones_per_row = rows.sum(axis=1)
        if (ones_per_row != flattener.choice_count).any():
            raise ValueError(f"an observation is not one-hot for each of the game's {flattener.choice_count} choices")
    return rows


def _replay_episodes(
    episodes: Iterator[Episode], imported: Artifact, make_env: MakeEnv, flattener: Flattener, other_game: OtherGame
) -> Iterator[Episode]:
    """Yield the episodes, after playing them again from their seeds.

    If the frames are JPEG, every episode is replayed, and gets the game's exact frames. Otherwise only a few are,
    from the best to the worst, to notice another version of the game.
    """
    from ops.data.imports.replay import Replayer  # only this needs Minari

    import_name = str(imported.manifest.partition).rpartition("/")[0]
    replayer = Replayer(make_env, flattener, other_game.is_jpeg, import_name)

    resets = {number: ResetArguments(*stored) for number, stored in enumerate(imported.read_json(STARTS)) if stored}
    returns = Trajectories(imported).index["return"].to_list()
    best_first = sorted(resets, key=lambda number: returns[number], reverse=True)
    numbers_to_check = {best_first[rank] for rank in evenly_spaced(len(best_first), _EPISODES_TO_REPLAY)}

    for number, episode in enumerate(episodes):
        if other_game.is_jpeg:
            episode = replace(episode, observations=replayer.exact_observations(episode, resets[number]))
        elif number in numbers_to_check:
            replayer.check(episode, resets[number])
        yield episode


def _gymnasium_factory(settings: EnvSettings, locations: Locations) -> MakeEnv:
    """Return the function that makes the Gymnasium game, whether `env.name` is a factory or an id."""
    if is_jax(settings.name):  # which is true of any user's factory, even of one that makes a Gymnasium game
        factory: MakeEnv = plugins.load(settings.name, locations, "env.name")
        return factory
    return gymnasium_factory(registration_of(settings, locations).id_or_spec, settings.time_limit)


def _load_matching_env(recipe: AdoptedRecipe, locations: Locations, device: str) -> LoadedEnvironment:
    """Load the experiment's game, and raise `BadInput` if the imported data can't be from it."""
    env = load_environment(recipe.env, locations, device)
    other_game = recipe.other_game
    assert other_game

    if not _observations_fit(other_game, env) or other_game.actions > env.spec.action_count:
        raise BadInput(
            f"dataset.imported has observations of shape {other_game.shape} and {other_game.actions} actions, "
            f"but env.name has {env.spec.codec.shape} and {env.spec.action_count}. {_SET_THE_GAME}",
            field="env.name",
        )

    if env.flattener:
        make_env = _gymnasium_factory(recipe.env, locations)
        with closing(make_env()) as gymnasium_env:
            _require_same_order_and_scale(other_game, gymnasium_env.observation_space)
    elif other_game.is_jpeg:
        raise BadInput(
            "dataset.imported has lossy JPEG frames, and only the Gymnasium game that drew them can draw them again. "
            f"{_SET_THE_GAME} Or record it with jpeg_encoding=False.",
            field="env.name",
        )

    if not recipe.env.time_limit and other_game.time_limit not in (None, env.time_limit):
        raise BadInput(
            f"dataset.imported was played with a time limit of {other_game.time_limit}, which is not the game's own. "
            "Set env.time_limit to that, or to the one that you want.",
            field="env.time_limit",
        )
    return env


def _observations_fit(other_game: OtherGame, env: LoadedEnvironment) -> bool:
    """Say whether the files hold the game's frames, its flat rows, or a number for each of its discrete choices."""
    if env.spec.codec.frame_shape:
        return other_game.shape == env.spec.codec.frame_shape

    size_in_files = math.prod(other_game.shape)
    if size_in_files == env.spec.observation_size:
        return True
    return env.flattener is not None and size_in_files == env.flattener.choice_count


def _require_same_order_and_scale(other_game: OtherGame, space: spaces.Space[Any]) -> None:
    """Refuse observations that have as many values as the game's, but in another order or on another scale."""
    if not isinstance(space, spaces.Box):
        return

    has_frames = len(other_game.shape) > 1
    sides = other_game.shape if has_frames else other_game.sides
    if sides and sides_of(space.shape) not in ((), sides):
        raise BadInput(
            f"dataset.imported has observations of shape {sides}, but env.name has {space.shape}. "
            "Save them in that shape, or set env.name to their game.",
            field="env.name",
        )

    highest = space.high.max()
    if has_frames and space.dtype != np.uint8 and 1 < highest < np.inf:
        raise BadInput(
            f"dataset.imported has frames, which are scaled to run from 0 to 1, but env.name shows floats up to "
            f"{highest:g}, which are not. Make its observations uint8.",
            field="env.name",
        )
