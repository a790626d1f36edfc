"""Two Parquet tables: a row for each step, and a row for each episode."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ops.data.views import AnnotatedEpisode, ShardView

ROW_GROUP_BYTES = 1 << 26


def write(episodes: Iterable[AnnotatedEpisode], like: ShardView, folder: Path, name: str) -> None:
    with _Table(folder / "steps.parquet") as steps, _Table(folder / "episodes.parquet") as index:
        for number, annotated in enumerate(episodes):
            steps.add(_steps(number, annotated))
            episode = annotated.episode
            about = {
                "episode": number,
                "length": len(episode),
                "end": episode.end,
                "return": episode.rewards.sum(dtype=np.float64),
                "last_is_repeated": episode.last_is_repeated,
            }
            last = {"last_observation": _lists(episode.observations[-1:])}
            index.add(pa.table({key: [value] for key, value in about.items()} | last))


def _steps(number: int, annotated: AnnotatedEpisode) -> pa.Table:
    episode = annotated.episode
    texts = {"prompt": annotated.prompts, "generated_text": annotated.generated}
    columns = {
        "episode": np.full(len(episode), number),
        "step": np.arange(len(episode)),
        "observation": _lists(episode.observations[:-1]),
        "action": episode.actions,
        "reward": episode.rewards,
        "log_prob": episode.log_probs,
        "return_to_go": annotated.return_to_go,
        "bootstrap_discount": annotated.bootstrap_discount,
        **{key: pa.array(values or [None] * len(episode), pa.string()) for key, values in texts.items()},
    }
    vectors = (
        annotated.hidden_states if annotated.hidden_states is not None else np.full((len(episode), 1), np.nan, "f4")
    )
    return pa.table(columns | {"hidden_state": _lists(vectors)})


def _lists(rows: np.ndarray) -> pa.Array:
    """A row that starts with NaN is null."""
    rows = rows.reshape(len(rows), -1)
    is_null = np.isnan(rows[:, 0])
    offsets = np.concatenate([[0], np.cumsum(~is_null) * rows.shape[1]])
    return pa.LargeListArray.from_arrays(offsets, rows[~is_null].ravel(), mask=pa.array(is_null))


class _Table(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._waiting: list[pa.Table] = []
        self._bytes = 0
        self._writer: pq.ParquetWriter | None = None

    def add(self, rows: pa.Table) -> None:
        if self._writer is None:
            self._writer = self.enter_context(pq.ParquetWriter(self._path, rows.schema, compression="zstd"))
            self.callback(self._flush)
        self._waiting.append(rows)
        self._bytes += rows.nbytes
        if self._bytes >= ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._waiting and self._writer:
            self._writer.write_table(pa.concat_tables(self._waiting))
        self._waiting, self._bytes = [], 0
