"""Episodes in memory, still packed, from which batches are cut."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ops.algorithms.offline.hidden_inputs import Held
from ops.algorithms.offline.sparse_rows import SparseRows
from resources.store.observations import ObservationCodec, Packed, as_floats


class Inputs(NamedTuple):
    observations: np.ndarray | SparseRows  # (N, observation_size); sparse where some columns are bits
    labels: np.ndarray | None  # (N, label_width), raw


class Batch(NamedTuple):
    inputs: Inputs
    actions: np.ndarray
    return_to_go: np.ndarray
    bootstrap_discount: np.ndarray
    last_inputs: Inputs  # the last observation of each episode that a step bootstraps from
    last_index: np.ndarray  # for each step with a bootstrap discount, its row of `last_inputs`


@dataclass(frozen=True)
class EpisodeChunk:
    """Whole episodes, laid out as in the store."""

    lengths: np.ndarray
    observations: Packed
    held: Held | None
    actions: np.ndarray
    return_to_go: np.ndarray
    bootstrap_discount: np.ndarray
    is_usable: np.ndarray  # a step whose label is missing is not learned from

    def only(self, episodes: np.ndarray) -> "EpisodeChunk":
        """The episodes that a mask selects, and only the labels that they use."""
        steps = np.repeat(episodes, self.lengths)
        rows = np.repeat(episodes, self.lengths + 1)
        held = None
        if self.held is not None:
            used, renumbered = np.unique(self.held.rows[rows], return_inverse=True)
            held = Held(self.held.vectors[used], renumbered)
        return EpisodeChunk(
            lengths=self.lengths[episodes],
            observations=self.observations.take(np.flatnonzero(rows)),
            held=held,
            actions=self.actions[steps],
            return_to_go=self.return_to_go[steps],
            bootstrap_discount=self.bootstrap_discount[steps],
            is_usable=self.is_usable[steps],
        )


class EpisodeBuffer:
    def __init__(self, chunks: Sequence[EpisodeChunk], codec: ObservationCodec) -> None:
        lengths = np.concatenate([chunk.lengths for chunk in chunks])
        self._episode = np.repeat(np.arange(len(lengths)), lengths)
        self._last_row = np.cumsum(lengths + 1) - 1
        self._observations = Packed.join([chunk.observations for chunk in chunks])
        self._codec = codec
        self._held = _join_labels([chunk.held for chunk in chunks if chunk.held is not None])
        self._actions = np.concatenate([chunk.actions for chunk in chunks], dtype=np.int64)
        self._return_to_go = np.concatenate([chunk.return_to_go for chunk in chunks], dtype=np.float32)
        self._discount = np.concatenate([chunk.bootstrap_discount for chunk in chunks], dtype=np.float32)
        self._usable = np.flatnonzero(np.concatenate([chunk.is_usable for chunk in chunks]))

    def __len__(self) -> int:
        return len(self._usable)

    @property
    def episodes(self) -> np.ndarray:
        """The episode of each position."""
        return self._episode[self._usable]

    def batch(self, positions: np.ndarray) -> Batch:
        steps = self._usable[positions]
        episodes, discounts = self._episode[steps], self._discount[steps]
        unfinished, last_index = np.unique(episodes[discounts > 0], return_inverse=True)
        return Batch(
            inputs=self._inputs(steps + episodes),  # each earlier episode has one more observation than steps
            actions=self._actions[steps],
            return_to_go=self._return_to_go[steps],
            bootstrap_discount=discounts,
            last_inputs=self._inputs(self._last_row[unfinished]),
            last_index=last_index,
        )

    def _inputs(self, rows: np.ndarray) -> Inputs:
        labels = None if self._held is None else self._held.vectors[self._held.rows[rows]]
        packed = self._observations.take(rows)
        seen = SparseRows.of(packed, self._codec) if self._codec.binary_size else as_floats(packed.values)
        return Inputs(seen, labels)


def _join_labels(parts: Sequence[Held]) -> Held | None:
    if not parts:
        return None
    offsets = np.cumsum([0, *(len(part.vectors) for part in parts[:-1])])
    rows = [part.rows + offset for part, offset in zip(parts, offsets, strict=True)]
    return Held(np.concatenate([part.vectors for part in parts]), np.concatenate(rows))
