"""What each arm is given in the place of a hidden state, during training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ops.llm.labels.stored_labels import StoredLabels
from ops.llm.text.schedule import held_labels, label_counts, labelled_steps
from ops.policies.policy import Policy
from ops.randomness import drawn_across, generator_for
from resources.errors import CraftlineError
from resources.store.trajectories import Trajectories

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
