"""A Minari dataset, written by Minari's own storage."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from ops.data.views import AnnotatedEpisode
from resources.store.trajectories import Trajectories

EPISODES_AT_ONCE = 16


def write(episodes: Iterable[AnnotatedEpisode], like: Trajectories, folder: Path, name: str) -> None:
    low, high = (0, 1) if like.codec.frame_shape else (-np.inf, np.inf)
    observations = spaces.Box(low, high, like.codec.shape, np.float32)
    actions = spaces.Discrete(like.action_count)
    storage = MinariStorage.new(folder / "data", observations, actions, jpeg_encoding=False)
    about = {"description": f"Episodes of {like.environment}, exported by Craftline."}
    storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__, **about})
    buffers = map(_buffer, episodes)
    while group := list(itertools.islice(buffers, EPISODES_AT_ONCE)):
        storage.update_episodes(group)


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
