"""Offline training cuts its batches from whole episodes, which are held in memory with their binary columns packed.

As in the store, episodes are laid end to end, and one of T steps has T + 1 observations. So a *step* and a *row* of
the observations are numbered differently.

An *arm* is one of the agents that a study compares. Arms differ in their *second input*, which the network reads beside
the observation. That is usually a *label*: a vector such as a language model's hidden state, made once in `every` steps
and held in between. A *shard* is one separately stored piece of the dataset.

The first part of the file has a class for each kind of second input. The second has the `EpisodeBuffer`, which
`stream.py` fills, and the `Batch` that is cut from it.
"""

import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ops.algorithms.offline.sparse_rows import SparseRows
from ops.llm.labels.stored_labels import StoredLabels
from ops.llm.text.schedule import held_labels, label_counts, labelled_steps
from ops.policies.encoders import Encoder
from ops.policies.policy import Policy
from ops.randomness import draw_rows_across_shards, generator_for
from resources.errors import CraftlineError
from resources.store.observations import ObservationCodec, PackedObservations, as_floats
from resources.store.trajectories import Trajectories

UNPACKED_ROWS = 256  # observations that a teacher or an encoder reads at once
ORDERED_BATCH = 1024  # the most steps in a batch of `EpisodeBuffer.in_order`


class HeldLabels(NamedTuple):
    """`HeldLabels` gives each observation its label. A label is held for several steps, and is stored only once."""

    vectors: np.ndarray  # (labels, width)
    rows: np.ndarray  # (observations,): each one's row of `vectors`


class ZeroInput:
    """A `ZeroInput` gives the `zero` arm a label of zeros at every step."""

    def __init__(self, lengths: Sequence[np.ndarray], width: int) -> None:
        """Prepare for shards whose episodes have these lengths."""
        self._lengths = lengths
        self._zeros = np.zeros((1, width), np.float32)

    def labels_for(self, shard: int, episodes: range) -> HeldLabels:
        """Return the one row of zeros, for every observation of these episodes."""
        observation_count = (self._lengths[shard][episodes] + 1).sum()
        return HeldLabels(self._zeros, np.zeros(observation_count, int))


class StoredInput:
    """A `StoredInput` gives each observation the stored label that was in force at its step."""

    def __init__(self, lengths: Sequence[np.ndarray], labels: Sequence[StoredLabels], every: int) -> None:
        """Prepare for shards whose episodes have these lengths, and were labelled once in `every` steps."""
        self.lengths = lengths
        self.labels = labels
        self.every = every

    def labels_for(self, shard: int, episodes: range) -> HeldLabels:
        """Read these episodes' labels. Where one is missing, its observations hold the one before."""
        stored = self.labels[shard]
        vector_rows = stored.positions(self._label_numbers(shard, episodes))
        first = vector_rows[0]
        return HeldLabels(stored.vectors[first : vector_rows[-1] + 1], vector_rows - first)

    def has_label(self, shard: int, episodes: range) -> np.ndarray | None:
        """Return a mask of these episodes' steps that have a label, or None if the whole shard's do."""
        stored = self.labels[shard]
        if stored.has_every_label:
            return None
        by_observation = stored.is_present[self._label_numbers(shard, episodes)]
        last_observations = np.cumsum(self.lengths[shard][episodes] + 1) - 1
        return np.delete(by_observation, last_observations)

    def _label_numbers(self, shard: int, episodes: range) -> np.ndarray:
        """Return, for each observation, the number within the shard of the label that is in force."""
        earlier_labels = label_counts(self.lengths[shard][: episodes.start], self.every).sum()
        return earlier_labels + held_labels(self.lengths[shard][episodes], self.every)


class ShuffledInput:
    """A `ShuffledInput` gives real labels from other training episodes, refreshed as often as the real ones.

    A step keeps its draw from epoch to epoch, as it keeps its real label, so both arms can overfit alike.
    """

    def __init__(self, real: StoredInput, is_training: Sequence[np.ndarray], size: int, seed: int) -> None:
        """Draw a bank of up to `size` labels, from the episodes that each shard's mask in `is_training` selects."""
        self._real = real
        self._seed = seed

        def candidates(shard: int) -> tuple[np.ndarray, np.ndarray]:
            """Return the numbers of a shard's labels that may be drawn, and the episode of each."""
            episode_of_label, _ = labelled_steps(real.lengths[shard], real.every)
            numbers = np.flatnonzero(is_training[shard][episode_of_label] & real.labels[shard].is_present)
            return numbers, episode_of_label[numbers]

        # Each shard's candidates are found twice, so that only one shard's are ever in memory.
        counts = [len(candidates(shard)[0]) for shard in range(len(is_training))]
        vectors = []
        sources = []
        for shard, drawn in enumerate(draw_rows_across_shards(counts, size, generator_for("shuffle bank", seed))):
            numbers, episodes = candidates(shard)
            vectors.append(real.labels[shard].at(numbers[drawn]))
            sources.append(np.column_stack([np.full(len(drawn), shard), episodes[drawn]]))
        self.bank = np.concatenate(vectors)  # (bank, width)
        self._sources = np.concatenate(sources)  # (bank, 2): shard and episode

        if len(np.unique(self._sources, axis=0)) < 2:
            raise CraftlineError(
                "All labels in the shuffle bank come from one episode. Raise awr.shuffle_bank.",
                field="awr.shuffle_bank",
            )

    def labels_for(self, shard: int, episodes: range) -> HeldLabels:
        """Draw from the bank in place of each real label of these episodes, never from the same episode."""
        lengths = self._real.lengths[shard][episodes]
        draws = []
        for episode, count in zip(episodes, label_counts(lengths, self._real.every), strict=True):
            from_other_episodes = np.flatnonzero((self._sources != (shard, episode)).any(axis=1))
            generator = generator_for("shuffled labels", self._seed, shard, episode)
            draws.append(generator.choice(from_other_episodes, count))
        return HeldLabels(self.bank, np.concatenate(draws)[held_labels(lengths, self._real.every)])


class TeacherInput:
    """A `TeacherInput` gives the `oracle` arm another policy's action probabilities for each observation."""

    def __init__(self, teacher: Policy, shards: Sequence[Trajectories], encoder: Encoder | None) -> None:
        """Prepare for an arm that has this encoder, in whose order of actions the probabilities must then be."""
        self._teacher = teacher
        self._encoder = encoder
        self._shards = shards

    def labels_for(self, shard: int, episodes: range) -> HeldLabels:
        """Run the teacher on every observation of these episodes."""
        packed = self._shards[shard].packed(episodes)
        codec = self._shards[shard].codec
        probabilities = []
        for observations in _unpack_in_parts(packed, codec):
            by_action = self._teacher.probabilities(observations)
            if self._encoder:
                by_action = self._encoder.in_own_order(by_action, observations)
            probabilities.append(by_action)
        vectors = np.concatenate(probabilities)
        return HeldLabels(vectors, np.arange(len(vectors)))


def _unpack_in_parts(packed: PackedObservations, codec: ObservationCodec) -> Iterator[np.ndarray]:
    """Yield observations as (rows, size) floats, a few at a time, since unpacked they take far more memory."""
    for start in range(0, len(packed.bits), UNPACKED_ROWS):
        yield codec.unpack(packed.take(slice(start, start + UNPACKED_ROWS)))


SecondInputSource = ZeroInput | StoredInput | ShuffledInput | TeacherInput


class Inputs(NamedTuple):
    """`Inputs` holds what a network reads, for N observations."""

    observations: np.ndarray | SparseRows  # (N, observation_size); sparse where some columns are bits
    labels: np.ndarray | None  # (N, label_width), not yet normalised


class BatchSource(NamedTuple):
    """A `BatchSource` says where a batch was cut from."""

    buffer: "EpisodeBuffer"
    steps: np.ndarray  # (N,), numbered within the buffer


class Batch(NamedTuple):
    """A `Batch` holds N steps to learn from.

    A step's whole return is `return_to_go`, plus `bootstrap_discount` times the value of its episode's last
    observation. That discount is 0 where the episode terminated.
    """

    inputs: Inputs
    actions: np.ndarray  # (N,)
    return_to_go: np.ndarray  # (N,)
    bootstrap_discount: np.ndarray  # (N,)
    last_inputs: Inputs  # the last observation of each episode that a step bootstraps from
    last_index: np.ndarray  # for each step with a bootstrap discount, its row of `last_inputs`
    origin: "tuple[weakref.ref[EpisodeBuffer], np.ndarray] | None" = None  # weak, so that a used buffer is freed

    @property
    def source(self) -> BatchSource:
        """The source is `origin` with its buffer looked up. A learner needs it for rewards and next observations."""
        assert self.origin
        buffer_reference, steps = self.origin
        buffer = buffer_reference()
        assert buffer is not None
        return BatchSource(buffer, steps)


class StepOutcomes(NamedTuple):
    """`StepOutcomes` holds what each of N steps led to."""

    rewards: np.ndarray
    next_inputs: Inputs
    terminated: np.ndarray
    truncated: np.ndarray  # by a time limit, or by the end of the recording


@dataclass(frozen=True)
class EpisodeChunk:
    """An `EpisodeChunk` holds whole episodes, as one read from the store gives them."""

    lengths: np.ndarray  # (episodes,)
    is_terminated: np.ndarray  # (episodes,)
    observations: PackedObservations  # (steps + episodes, ...)
    labels: HeldLabels | None
    actions: np.ndarray  # (steps,), as are the rest
    return_to_go: np.ndarray
    bootstrap_discount: np.ndarray
    is_usable: np.ndarray  # a step whose label is missing is not learned from

    def only(self, is_selected: np.ndarray) -> "EpisodeChunk":
        """Return the episodes that a mask selects, with only the labels that they use."""
        step_mask = np.repeat(is_selected, self.lengths)
        observation_mask = np.repeat(is_selected, self.lengths + 1)
        labels = None
        if self.labels is not None:
            used_rows, renumbered = np.unique(self.labels.rows[observation_mask], return_inverse=True)
            labels = HeldLabels(self.labels.vectors[used_rows], renumbered)

        return EpisodeChunk(
            lengths=self.lengths[is_selected],
            is_terminated=self.is_terminated[is_selected],
            observations=self.observations.take(np.flatnonzero(observation_mask)),
            labels=labels,
            actions=self.actions[step_mask],
            return_to_go=self.return_to_go[step_mask],
            bootstrap_discount=self.bootstrap_discount[step_mask],
            is_usable=self.is_usable[step_mask],
        )

    def encoded(self, encoder: Encoder, codec: ObservationCodec, action_count: int) -> "EpisodeChunk":
        """Return these episodes with an encoder's features for observations, and with its numbers for actions."""
        feature_parts = []
        own_action_parts = []
        for observations in _unpack_in_parts(self.observations, codec):
            feature_parts.append(encoder.finite_features(observations))
            own_action_parts.append(encoder.own_actions(observations, action_count))
        features = np.concatenate(feature_parts)

        episode_of_step = np.repeat(np.arange(len(self.lengths)), self.lengths)
        rows = np.arange(len(self.actions)) + episode_of_step
        return replace(
            self,
            observations=PackedObservations(bits=np.empty((len(features), 0), np.uint8), values=features),
            actions=np.concatenate(own_action_parts)[rows, self.actions],
        )


class EpisodeBuffer:
    """An `EpisodeBuffer` joins chunks of episodes, and cuts batches from them.

    Its length is the number of usable steps, and a *position* counts only those. A *step* counts all of them.
    """

    def __init__(self, chunks: Sequence[EpisodeChunk], codec: ObservationCodec, gamma: float) -> None:
        self.gamma = gamma
        self._codec = codec

        # These have an entry for each episode.
        self.lengths = np.concatenate([chunk.lengths for chunk in chunks])
        self.is_terminated = np.concatenate([chunk.is_terminated for chunk in chunks])
        self._last_row = np.cumsum(self.lengths + 1) - 1

        # These have one for each observation.
        self._observations = PackedObservations.join([chunk.observations for chunk in chunks])
        self._labels = _join_labels([chunk.labels for chunk in chunks if chunk.labels is not None])

        # These have one for each step.
        self._episode_of_step = np.repeat(np.arange(len(self.lengths)), self.lengths)
        self._is_last_step = np.diff(self._episode_of_step, append=-1) != 0
        self._actions = np.concatenate([chunk.actions for chunk in chunks], dtype=np.int64)
        self._bootstrap_discount = np.concatenate([chunk.bootstrap_discount for chunk in chunks], dtype=np.float32)
        returns = np.concatenate([chunk.return_to_go for chunk in chunks])
        self._return_to_go = returns.astype(np.float32)
        # Rewards are recovered from the returns, since those may be of a learned reward.
        next_returns = np.where(self._is_last_step, 0, np.roll(returns, -1))
        self.rewards = (returns - gamma * next_returns).astype(np.float32)

        self._usable_steps = np.flatnonzero(np.concatenate([chunk.is_usable for chunk in chunks]))

    def __len__(self) -> int:
        return len(self._usable_steps)

    @property
    def episodes(self) -> np.ndarray:
        """Each position belongs to the episode with this number."""
        return self._episode_of_step[self._usable_steps]

    def batch(self, positions: np.ndarray) -> Batch:
        """Return the batch of the usable steps at these positions."""
        steps = self._usable_steps[positions]
        episodes = self._episode_of_step[steps]
        rows = steps + episodes  # each earlier episode has one more observation than steps
        discounts = self._bootstrap_discount[steps]
        unfinished_episodes, last_index = np.unique(episodes[discounts > 0], return_inverse=True)
        return Batch(
            inputs=self._inputs(rows),
            actions=self._actions[steps],
            return_to_go=self._return_to_go[steps],
            bootstrap_discount=discounts,
            last_inputs=self._inputs(self._last_row[unfinished_episodes]),
            last_index=last_index,
            origin=(weakref.ref(self), steps),
        )

    def in_order(self) -> Iterator[Batch]:
        """Yield every usable step, in batches that are small enough for any network."""
        batch_count = math.ceil(len(self) / ORDERED_BATCH)
        for positions in np.array_split(np.arange(len(self)), batch_count):
            yield self.batch(positions)

    def outcomes(self, steps: np.ndarray) -> StepOutcomes:
        """Return what these steps led to. They are steps and not positions, so they may be unusable ones."""
        episodes = self._episode_of_step[steps]
        is_last = self._is_last_step[steps]
        episode_terminates = self.is_terminated[episodes]
        return StepOutcomes(
            rewards=self.rewards[steps],
            next_inputs=self._inputs(steps + episodes + 1),
            terminated=is_last & episode_terminates,
            truncated=is_last & ~episode_terminates,
        )

    def _inputs(self, rows: np.ndarray) -> Inputs:
        """Unpack these rows of the observations, with their labels."""
        labels = None if self._labels is None else self._labels.vectors[self._labels.rows[rows]]
        packed = self._observations.take(rows)
        observations = SparseRows.of(packed, self._codec) if self._codec.binary_size else as_floats(packed.values)
        return Inputs(observations, labels)


def _join_labels(parts: Sequence[HeldLabels]) -> HeldLabels | None:
    """Lay several chunks' labels end to end, or return None if there are none."""
    if not parts:
        return None
    rows = []
    earlier_vectors = 0
    for part in parts:
        rows.append(part.rows + earlier_vectors)
        earlier_vectors += len(part.vectors)
    return HeldLabels(np.concatenate([part.vectors for part in parts]), np.concatenate(rows))
