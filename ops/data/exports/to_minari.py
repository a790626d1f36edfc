"""A dataset is exported to Minari through Minari's own storage classes.

A *shard* is one piece of the stored dataset, and a `ShardView` reads one. Its manifest holds its *recipe*, the settings
that it was built with. An episode is *cut* if recording stopped before it ended.
"""

import itertools
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import create_namespace, list_local_namespaces

from ops.data.views import AnnotatedEpisode, ShardView
from ops.envs.gymnasium_env import gymnasium_factory, registration_of
from ops.envs.settings import CRAFTAX_GAMES, GYMNASIUM_VIEW, NO_TIME_LIMIT, EnvSettings, is_jax
from ops.envs.spaces import stored_observation_space
from resources.errors import BadInput

log = logging.getLogger(__name__)

_EPISODES_PER_WRITE = 16


def write_minari(episodes: Iterable[AnnotatedEpisode], example: ShardView, folder: Path, dataset_id: str) -> None:
    """Write the episodes as a Minari dataset, with the spaces and the game of the shard `example`."""
    try:
        namespace, _, _ = parse_dataset_id(dataset_id)
    except ValueError as error:
        raise BadInput(
            f"Minari allows no id {dataset_id}. In --output, use letters, digits, dashes and underscores, "
            "at least two.",
            field="output",
        ) from error

    observation_space, env_spec = _observation_space_and_spec(example)
    action_space = spaces.Discrete(example.shard.action_count)
    storage = MinariStorage.new(folder / "data", observation_space, action_space, env_spec, jpeg_encoding=False)

    buffers = map(_to_episode_buffer, episodes)
    while group := list(itertools.islice(buffers, _EPISODES_PER_WRITE)):
        storage.update_episodes(group)

    metadata = {
        "dataset_id": dataset_id,
        "minari_version": minari.__version__,
        "description": f"Episodes of {example.shard.environment}, exported by Craftline.",
        "dataset_size": storage.get_size(),
    }
    storage.update_metadata(metadata)
    if namespace and namespace not in list_local_namespaces():
        create_namespace(namespace)


def _observation_space_and_spec(view: ShardView) -> tuple[spaces.Box, EnvSpec | None]:
    """Return the dataset's observation space, and the spec from which Minari can make its game.

    The spec is Gymnasium's own if the game's observations are the stored ones, so that it needs no Craftline.
    Otherwise it makes Craftline's Gymnasium view of the game.
    """
    settings = _env_settings(view)
    locations = view.artifact.manifest.locations
    stored_space = stored_observation_space(view.shard.codec)

    time_limit = settings.time_limit
    if not time_limit and settings.name in CRAFTAX_GAMES:
        time_limit = CRAFTAX_GAMES[settings.name].time_limit

    if not is_jax(settings.name):
        try:
            make_env = gymnasium_factory(registration_of(settings, locations).id_or_spec, settings.time_limit)
            env = make_env()
        except BadInput:
            log.warning(
                "The export has no env_spec, since %s can't be made. Export an experiment on it.", settings.name
            )
            return stored_space, None
        with env:
            assert env.spec
            space = env.observation_space
            if isinstance(space, spaces.Box) and (space.shape, space.dtype) == (stored_space.shape, stored_space.dtype):
                return space, _spec_for_export(env.spec)
            time_limit = env.spec.max_episode_steps

    kwargs: dict[str, Any] = {"name": locations.get(settings.name, settings.name), "time_limit": settings.time_limit}
    if settings.goals:
        kwargs["goals"] = list(settings.goals)
    view_spec = EnvSpec("Craftline-v0", GYMNASIUM_VIEW, max_episode_steps=time_limit or NO_TIME_LIMIT, kwargs=kwargs)
    return stored_space, view_spec


def _env_settings(view: ShardView) -> EnvSettings:
    """Return the `env` in the shard's recipe. A shard of imported files has none, and only knows its game's name."""
    recipe = view.artifact.manifest.settings
    recipe_with_env = recipe.get("game", recipe)  # a recorded game has its `env` one level down
    if "env" in recipe_with_env:
        return EnvSettings(**recipe_with_env["env"])
    return EnvSettings(name=view.shard.environment, time_limit=recipe.get("other_game", {}).get("time_limit"))


def _spec_for_export(spec: EnvSpec) -> EnvSpec:
    """Return a Gymnasium game's spec without the options that Craftline made it with, and with a stated time limit."""
    kwargs = {key: value for key, value in spec.kwargs.items() if key != "render_mode"}
    time_limit = spec.max_episode_steps or NO_TIME_LIMIT
    return replace(spec, kwargs=kwargs, max_episode_steps=time_limit, disable_env_checker=False)


def _to_episode_buffer(annotated: AnnotatedEpisode) -> EpisodeBuffer:
    """Return the episode in Minari's form. Minari has no `cut`, so a cut episode is marked as truncated."""
    episode = annotated.episode
    is_last_step = np.arange(len(episode)) == len(episode) - 1
    columns = {
        "observations": episode.observations,
        "actions": episode.actions.astype(np.int64),
        "rewards": episode.rewards,
        "terminations": is_last_step & (episode.end == "terminated"),
        "truncations": is_last_step & (episode.end != "terminated"),
    }
    return EpisodeBuffer(**columns)
