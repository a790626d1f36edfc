"""Episodes in memory, still packed, from which batches are cut."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ops.algorithms.offline.sparse_rows import SparseRows
from ops.llm.labels.stored_labels import StoredLabels
from ops.llm.text.schedule import held_labels, label_counts, labelled_steps
from ops.policies.policy import Policy
from ops.randomness import drawn_across, generator_for
from resources.errors import CraftlineError
from resources.store.observations import ObservationCodec, Packed, as_floats
from resources.store.trajectories import Trajectories

# What each arm is given in the place of a hidden state, during training.


TEACHER_ROWS = 256


class Held(NamedTuple):
    vectors: np.ndarray  # (labels, width)
    rows: np.ndarray  # for each observation, its row of `vectors`


class ZeroInput:
    def __init__(self, lengths: Sequence[np.ndarray], width: int) -> None:
        self._lengths = lengths
        self._zeros = np.zeros((1, width), np.float32)

    def of(self, shard: int, episodes: range) -> Held:
        return Held(self._zeros, np.zeros((self._lengths[shard][episodes] + 1).sum(), int))


class StoredInput:
    def __init__(self, lengths: Sequence[np.ndarray], labels: Sequence[StoredLabels], every: int) -> None:
        self.lengths, self.labels, self.every = lengths, labels, every

    def of(self, shard: int, episodes: range) -> Held:
        """Where an episode's last label is missing, its last observation holds the one before."""
        positions = self.labels[shard].positions(self._rows(shard, episodes))
        return Held(self.labels[shard].vectors[positions[0] : positions[-1] + 1], positions - positions[0])

    def usable(self, shard: int, episodes: range) -> np.ndarray | None:
        """For each step, whether it has a label. None if all do."""
        if self.labels[shard].is_whole:
            return None
        last_observations = np.cumsum(self.lengths[shard][episodes] + 1) - 1
        return np.delete(self.labels[shard].is_present[self._rows(shard, episodes)], last_observations)

    def _rows(self, shard: int, episodes: range) -> np.ndarray:
        """For each observation, the label in force."""
        before = label_counts(self.lengths[shard][: episodes.start], self.every).sum()
        return before + held_labels(self.lengths[shard][episodes], self.every)


class ShuffledInput:
    """Real labels from other training episodes, refreshed as often as the real ones.

    A step keeps its draw from epoch to epoch, as it keeps its real label, so both arms can overfit alike.
    """

    def __init__(self, real: StoredInput, is_training: Sequence[np.ndarray], size: int, seed: int) -> None:
        self._real, self._seed = real, seed

        def candidates(shard: int) -> tuple[np.ndarray, np.ndarray]:
            episodes, _ = labelled_steps(real.lengths[shard], real.every)
            return episodes, np.flatnonzero(is_training[shard][episodes] & real.labels[shard].is_present)

        counts = [len(candidates(shard)[1]) for shard in range(len(is_training))]
        vectors, sources = [], []
        for shard, positions in enumerate(drawn_across(counts, size, generator_for("shuffle bank", seed))):
            episodes, rows = candidates(shard)
            rows = rows[positions]
            vectors.append(real.labels[shard].at(rows))
            sources.append(np.column_stack([np.full(len(rows), shard), episodes[rows]]))
        self.bank = np.concatenate(vectors)
        self._sources = np.concatenate(sources)  # (bank, 2): shard and episode
        if len(np.unique(self._sources, axis=0)) < 2:
            raise CraftlineError(
                "All labels in the shuffle bank come from one episode. Raise awr.shuffle_bank.",
                field="awr.shuffle_bank",
            )

    def of(self, shard: int, episodes: range) -> Held:
        lengths, draws = self._real.lengths[shard][episodes], []
        for episode, count in zip(episodes, label_counts(lengths, self._real.every), strict=True):
            others = np.flatnonzero((self._sources != (shard, episode)).any(axis=1))
            draws.append(generator_for("shuffled labels", self._seed, shard, episode).choice(others, count))
        return Held(self.bank, np.concatenate(draws)[held_labels(lengths, self._real.every)])


class TeacherInput:
    def __init__(self, teacher: Policy, shards: Sequence[Trajectories]) -> None:
        self._teacher, self._shards = teacher, shards

    def of(self, shard: int, episodes: range) -> Held:
        packed, codec = self._shards[shard].packed(episodes), self._shards[shard].codec
        parts = (packed.take(slice(row, row + TEACHER_ROWS)) for row in range(0, len(packed.bits), TEACHER_ROWS))
        vectors = np.concatenate([self._teacher.probabilities(codec.unpack(part)) for part in parts])
        return Held(vectors, np.arange(len(vectors)))


HiddenInput = ZeroInput | StoredInput | ShuffledInput | TeacherInput


ORDERED_BATCH = 1024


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
    origin: "tuple[weakref.ref[EpisodeBuffer], np.ndarray] | None" = None  # weak, so that a used buffer is freed

    @property
    def source(self) -> "tuple[EpisodeBuffer, np.ndarray]":
        """Its buffer and its steps there, for a learner that needs more of them than their returns."""
        buffer = self.origin and self.origin[0]()
        assert self.origin
        assert buffer is not None
        return buffer, self.origin[1]


class Outcomes(NamedTuple):
    """What each step of a batch led to."""

    rewards: np.ndarray
    next_inputs: Inputs
    terminated: np.ndarray
    truncated: np.ndarray  # by a time limit, or by the end of the recording


@dataclass(frozen=True)
class EpisodeChunk:
    """Whole episodes, laid out as in the store."""

    lengths: np.ndarray
    is_terminated: np.ndarray  # for each episode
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
            is_terminated=self.is_terminated[episodes],
            observations=self.observations.take(np.flatnonzero(rows)),
            held=held,
            actions=self.actions[steps],
            return_to_go=self.return_to_go[steps],
            bootstrap_discount=self.bootstrap_discount[steps],
            is_usable=self.is_usable[steps],
        )


class EpisodeBuffer:
    def __init__(self, chunks: Sequence[EpisodeChunk], codec: ObservationCodec, gamma: float) -> None:
        self.gamma = gamma
        self.lengths = lengths = np.concatenate([chunk.lengths for chunk in chunks])
        self._episode = np.repeat(np.arange(len(lengths)), lengths)
        self._last_row = np.cumsum(lengths + 1) - 1
        self._observations = Packed.join([chunk.observations for chunk in chunks])
        self._codec = codec
        self._held = _join_labels([chunk.held for chunk in chunks if chunk.held is not None])
        self._actions = np.concatenate([chunk.actions for chunk in chunks], dtype=np.int64)
        self.is_terminated = np.concatenate([chunk.is_terminated for chunk in chunks])
        returns = np.concatenate([chunk.return_to_go for chunk in chunks])
        self._return_to_go = returns.astype(np.float32)
        self._is_last = np.diff(self._episode, append=-1) != 0
        # From the returns, since those may be of a learned reward.
        self.rewards = (returns - gamma * np.where(self._is_last, 0, np.roll(returns, -1))).astype(np.float32)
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
            origin=(weakref.ref(self), steps),
        )

    def in_order(self) -> Iterator[Batch]:
        """Every step, in batches that are small enough for any network."""
        return map(self.batch, np.array_split(np.arange(len(self)), -(-len(self) // ORDERED_BATCH)))

    def outcomes(self, steps: np.ndarray) -> Outcomes:
        """`steps` are a batch's, or any others: they count the unusable ones too."""
        is_last, has_ended = self._is_last[steps], self.is_terminated[episodes := self._episode[steps]]
        return Outcomes(
            self.rewards[steps], self._inputs(steps + episodes + 1), is_last & has_ended, is_last & ~has_ended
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
