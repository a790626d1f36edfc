"""A dataset is exported as two Parquet tables, one with a row for each step and one with a row for each episode.

An `AnnotatedEpisode` is an episode with each step's return and, if a language model has read the steps, its prompts,
replies and hidden states.
"""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ops.data.views import AnnotatedEpisode
from resources.store.trajectories import Episode

_ROW_GROUP_BYTES = 1 << 26


def write_parquet(episodes: Iterable[AnnotatedEpisode], folder: Path) -> None:
    """Write the episodes to `steps.parquet` and `episodes.parquet` in the folder."""
    with (
        closing(_BufferedWriter(folder / "steps.parquet")) as step_writer,
        closing(_BufferedWriter(folder / "episodes.parquet")) as episode_writer,
    ):
        for number, annotated in enumerate(episodes):
            step_writer.add(_step_rows(number, annotated))
            episode_writer.add(_episode_row(number, annotated.episode))


def _step_rows(number: int, annotated: AnnotatedEpisode) -> pa.Table:
    """Return a row for each step. Texts and hidden states that the dataset lacks are null."""
    episode = annotated.episode
    no_texts = [None] * len(episode)
    hidden_states = annotated.hidden_states
    if hidden_states is None:
        hidden_states = np.full((len(episode), 1), np.nan, np.float32)

    columns = {
        "episode": np.full(len(episode), number),
        "step": np.arange(len(episode)),
        "observation": _to_list_array(episode.observations[:-1]),
        "action": episode.actions,
        "reward": episode.rewards,
        "log_prob": episode.log_probs,
        "return_to_go": annotated.return_to_go,
        "bootstrap_discount": annotated.bootstrap_discount,
        "prompt": pa.array(annotated.prompts or no_texts, pa.string()),
        "generated_text": pa.array(annotated.generated or no_texts, pa.string()),
        "hidden_state": _to_list_array(hidden_states),
    }
    return pa.table(columns)


def _episode_row(number: int, episode: Episode) -> pa.Table:
    columns = {
        "episode": [number],
        "length": [len(episode)],
        "end": [episode.end],
        "return": [episode.rewards.sum(dtype=np.float64)],
        "last_is_repeated": [episode.last_is_repeated],
        "last_observation": _to_list_array(episode.observations[-1:]),
    }
    return pa.table(columns)


def _to_list_array(rows: np.ndarray) -> pa.Array:
    """Turn (N, ...) into a column of N flat lists. A row that starts with NaN becomes null."""
    rows = rows.reshape(len(rows), -1)
    is_null = np.isnan(rows[:, 0])
    offsets = np.concatenate([[0], np.cumsum(~is_null) * rows.shape[1]])
    return pa.LargeListArray.from_arrays(offsets, rows[~is_null].ravel(), mask=pa.array(is_null))


class _BufferedWriter:
    """The writer gathers small tables into large row groups of one Parquet file, which takes the first's schema."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: pq.ParquetWriter | None = None
        self._unwritten: list[pa.Table] = []
        self._unwritten_bytes = 0

    def add(self, rows: pa.Table) -> None:
        """Append rows to the file, once there are enough for a row group."""
        if self._writer is None:
            self._writer = pq.ParquetWriter(self._path, rows.schema, compression="zstd")
        self._unwritten.append(rows)
        self._unwritten_bytes += rows.nbytes
        if self._unwritten_bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        """Write the remaining rows, and close the file."""
        if self._writer is not None:
            with self._writer:
                self._flush()

    def _flush(self) -> None:
        if self._unwritten and self._writer:
            self._writer.write_table(pa.concat_tables(self._unwritten))
        self._unwritten = []
        self._unwritten_bytes = 0
