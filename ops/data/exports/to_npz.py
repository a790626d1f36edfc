"""The old `trajectories_batch_N.npz` files, as one environment playing episode after episode."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ops.data.views import AnnotatedEpisode, ShardView

Columns = dict[str, np.ndarray]


def write(episodes: Iterable[AnnotatedEpisode], like: ShardView, folder: Path, name: str) -> None:
    """A file ends between episodes. After a cut one a number is skipped, which is how these files show a gap."""
    number = 0
    waiting: list[Columns] = []
    for columns, is_final in _columns(episodes):
        waiting.append(columns)
        is_cut = not columns["done"][-1]
        if is_cut or is_final or sum(len(part["done"]) for part in waiting) >= 2 * like.shard.codec.chunk_rows:
            arrays = {key: np.concatenate([part[key] for part in waiting]) for key in columns}
            np.savez_compressed(folder / f"trajectories_batch_{number:06}.npz", allow_pickle=False, **arrays)
            number, waiting = number + 1 + is_cut, []


def _columns(episodes: Iterable[AnnotatedEpisode]) -> Iterator[tuple[Columns, bool]]:
    for annotated, following in itertools.pairwise(itertools.chain(episodes, [None])):
        assert annotated
        episode = annotated.episode
        done = (np.arange(len(episode)) == len(episode) - 1) & (episode.end != "cut")
        next_obs = episode.observations[1:].copy()
        if following and done[-1]:
            next_obs[-1] = following.episode.observations[0]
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
            columns["hidden_state"] = np.nan_to_num(annotated.hidden_states)  # zeros are this form's mark of a failure
        yield columns, following is None
