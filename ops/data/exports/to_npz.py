"""A dataset is exported as Craftax_Baselines' `trajectories_batch_N.npz`, as if one environment had played it all.

A *shard* is one piece of the stored dataset. An `AnnotatedEpisode` is an episode with its returns and any *labels*,
which are a model's hidden states for its steps. An episode is *cut* if recording stopped before it ended.
"""

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ops.data.views import AnnotatedEpisode, ShardView

_Columns = dict[str, np.ndarray]
"""These are arrays with a row for each step, by their names in the file."""


def write_npz(episodes: Iterable[AnnotatedEpisode], example: ShardView, folder: Path) -> None:
    """Write the episodes to numbered files, each of which ends with an episode's last step.

    A file's size follows from how the shard `example` stores its observations.
    """
    rows_per_file = 2 * example.shard.codec.chunk_rows
    file_number = 0
    unwritten: list[_Columns] = []

    for annotated, next_annotated in itertools.pairwise(itertools.chain(episodes, [None])):
        assert annotated
        unwritten.append(_columns_of(annotated, next_annotated))

        is_cut = annotated.episode.end == "cut"
        is_full = sum(len(columns["done"]) for columns in unwritten) >= rows_per_file
        if is_cut or is_full or next_annotated is None:
            _write_file(folder / f"trajectories_batch_{file_number:06}.npz", unwritten)
            unwritten = []
            file_number += 1
            if is_cut:
                file_number += 1  # a skipped number is how these files show that the next one doesn't carry on


def _write_file(path: Path, episodes: list[_Columns]) -> None:
    arrays = {}
    for key in episodes[-1]:
        arrays[key] = np.concatenate([columns[key] for columns in episodes])
    np.savez_compressed(path, allow_pickle=False, **arrays)


def _columns_of(annotated: AnnotatedEpisode, next_annotated: AnnotatedEpisode | None) -> _Columns:
    """Return an episode's arrays. As in Craftax_Baselines, the `next_obs` of a `done` step starts the next episode."""
    episode = annotated.episode
    done = np.zeros(len(episode), bool)
    done[-1] = episode.end != "cut"

    next_obs = episode.observations[1:].copy()
    if next_annotated and done[-1]:
        next_obs[-1] = next_annotated.episode.observations[0]

    columns = {
        "obs": episode.observations[:-1],
        "next_obs": next_obs,
        "action": episode.actions,
        "reward": episode.rewards,
        "done": done,
        "log_prob": episode.log_probs,
        "return_to_go": annotated.return_to_go.astype(np.float32),
    }
    if annotated.hidden_states is not None:
        columns["hidden_state"] = np.nan_to_num(annotated.hidden_states)  # these files mark a missing label with zeros
    return columns
