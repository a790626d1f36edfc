"""A Minari dataset, written by Minari's own storage."""

import itertools
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import minari
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import create_namespace, list_local_namespaces

from ops.data.views import AnnotatedEpisode, ShardView
from ops.envs.gymnasium_env import factory_of, registration_of
from ops.envs.settings import GAMES, GYMNASIUM_VIEW, NO_TIME_LIMIT, EnvSettings, is_jax
from ops.envs.spaces import space_of
from resources.errors import BadInput

log = logging.getLogger(__name__)

EPISODES_AT_ONCE = 16


def write(episodes: Iterable[AnnotatedEpisode], like: ShardView, folder: Path, name: str) -> None:
    try:
        namespace, _, _ = parse_dataset_id(name)
    except ValueError as error:
        problem = f"Minari allows no id {name}. In --output, use letters, digits, dashes and underscores, at least two."
        raise BadInput(problem, field="output") from error
    observations, spec = _game_of(like)
    actions = spaces.Discrete(like.shard.action_count)
    storage = MinariStorage.new(folder / "data", observations, actions, spec, jpeg_encoding=False)
    buffers = map(_buffer, episodes)
    while group := list(itertools.islice(buffers, EPISODES_AT_ONCE)):
        storage.update_episodes(group)
    about = {
        "description": f"Episodes of {like.shard.environment}, exported by Craftline.",
        "dataset_size": storage.get_size(),
    }
    storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__, **about})
    if namespace and namespace not in list_local_namespaces():
        create_namespace(namespace)


def _game_of(view: ShardView) -> tuple[spaces.Box, EnvSpec | None]:
    """Gymnasium's own spec where its observations are the stored ones, so that it needs no Craftline."""
    manifest, stored = view.artifact.manifest, space_of(view.shard.codec)
    imported = {"name": view.shard.environment, "time_limit": manifest.settings.get("other_game", {}).get("time_limit")}
    env = EnvSettings(**manifest.settings.get("game", manifest.settings).get("env", imported))
    limit = env.time_limit or (GAMES[env.name].time_limit if env.name in GAMES else None)
    if not is_jax(env.name):
        try:
            own = factory_of(registration_of(env, manifest.locations).id_or_spec, env.time_limit)()
        except BadInput:
            log.warning("The export has no env_spec, since %s can't be made. Export an experiment on it.", env.name)
            return stored, None
        with own:
            assert own.spec
            space, limit = own.observation_space, own.spec.max_episode_steps
            if isinstance(space, spaces.Box) and (space.shape, space.dtype) == (stored.shape, stored.dtype):
                arguments = {key: value for key, value in own.spec.kwargs.items() if key != "render_mode"}
                return space, replace(
                    own.spec, kwargs=arguments, max_episode_steps=limit or NO_TIME_LIMIT, disable_env_checker=False
                )
    arguments = {"name": manifest.locations.get(env.name, env.name), "time_limit": env.time_limit}
    arguments |= {"goals": list(env.goals)} if env.goals else {}
    return stored, EnvSpec("Craftline-v0", GYMNASIUM_VIEW, max_episode_steps=limit or NO_TIME_LIMIT, kwargs=arguments)


def _buffer(annotated: AnnotatedEpisode) -> EpisodeBuffer:
    """Minari has no `cut`: such an episode is truncated."""
    episode = annotated.episode
    is_last = np.arange(len(episode)) == len(episode) - 1
    columns = {
        "observations": episode.observations,
        "actions": episode.actions.astype(np.int64),
        "rewards": episode.rewards,
        "terminations": is_last & (episode.end == "terminated"),
        "truncations": is_last & (episode.end != "terminated"),
    }
    return EpisodeBuffer(**columns)
