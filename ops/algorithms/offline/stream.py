"""An `EpisodeStream` gives shuffled batches from the store, with bounded memory.

A *block* is a few neighbouring episodes of one shard. Each epoch shuffles the blocks of all shards, and groups them
into buffers. A buffer is read, shuffled and used up before the next. So every training step is seen once an epoch,
however large the dataset is.

A *shard* is one separately stored piece of the dataset. An *arm* is one of the agents that a study compares. Its
*second input* is what it reads beside the observation, usually a *label*: a vector such as a language model's hidden
state. `awr_policy.py` makes one stream for training and one for validation.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ops.algorithms.offline.batches import Batch, EpisodeBuffer, EpisodeChunk, SecondInputSource, StoredInput
from ops.data.settings import RETURNS
from ops.policies.encoders import Encoder
from ops.randomness import generator_for
from resources.errors import CraftlineError
from resources.store.artifact import Artifact
from resources.store.observations import ObservationCodec
from resources.store.tables import read_table
from resources.store.trajectories import Trajectories

MIN_TRAINING_EPISODES = 2  # the `shuffled` arm needs another episode to draw from
MIN_BLOCKS_PER_BUFFER = 4
MAX_BLOCKS_PER_READ = 8


def hold_out(is_used: Sequence[np.ndarray], share: float) -> list[np.ndarray]:
    """Choose the episodes for validation among those in use. Both are given as a mask for each shard.

    Every arm and seed gets the same. Whole episodes are held out, since neighbouring steps are nearly equal.
    """
    is_candidate = np.concatenate(is_used)
    total = int(is_candidate.sum())
    if total <= MIN_TRAINING_EPISODES:
        raise CraftlineError(
            f"The dataset has {total} episodes, and training needs at least {MIN_TRAINING_EPISODES + 1}. "
            "Raise dataset.shards, dataset.steps_per_shard or dataset.num_envs, or import or record more.",
            field="dataset.steps_per_shard",
        )

    wanted_count = max(round(share * total), 1)
    count = min(wanted_count, total - MIN_TRAINING_EPISODES)
    is_held_out = np.zeros_like(is_candidate)
    is_held_out[is_candidate] = generator_for("validation").permutation(total) < count
    return np.split(is_held_out, np.cumsum([len(mask) for mask in is_used])[:-1])


class LabelDropout(NamedTuple):
    """`LabelDropout` blanks some of a batch's labels, so that a policy also learns what to do with none."""

    share: float
    blank: np.ndarray  # (width,): the mean label, which the network normalises to zeros

    def apply(self, batch: Batch, generator: np.random.Generator) -> None:
        """Blank a random share of the labels in a batch, which has its own copy of them."""
        labels = batch.inputs.labels
        assert labels is not None
        labels[generator.random(len(labels)) < self.share] = self.blank


class _Block(NamedTuple):
    """A `_Block` is neighbouring episodes of one shard, which are read together."""

    shard: int
    episodes: range
    steps: int  # usable ones, in the selected episodes


@dataclass(frozen=True)
class EpisodeStream:
    """An `EpisodeStream` reads the selected episodes of a dataset, about `buffer_steps` steps at a time."""

    shards: Sequence[Trajectories]
    returns: Sequence[Artifact]  # one for each shard
    second_input: SecondInputSource | None
    selected: Sequence[np.ndarray]  # for each shard, a mask of episodes
    buffer_steps: int
    required_labels: StoredInput | None = None  # only the steps that have one of these labels are usable
    private_columns: int = 0  # this many at the end of each observation are zeroed, to hide a game's goal from arms
    encoder: Encoder | None = None  # its features then take the observations' place, and its actions the game's
    label_dropout: LabelDropout | None = None

    @property
    def steps(self) -> int:
        """An epoch has this many steps: the usable ones of the selected episodes."""
        return sum(block.steps for block in self._blocks)

    @property
    def gamma(self) -> float:
        """The stored returns were computed with this discount."""
        return self.returns[0].manifest.settings["returns"]["gamma"]

    def batches(self, batch_size: int, seed: int, skip: int = 0) -> Iterator[Batch]:
        """Yield batches without end. A buffer's last one may be short.

        The first `skip` batches are left out without being read, so resuming is quick.
        """
        buffer = None
        blocks_in_buffer = None
        for epoch in itertools.count():
            groups = self._group_blocks(generator_for("block order", seed, epoch))
            for number, blocks in enumerate(groups):
                starts = range(0, sum(block.steps for block in blocks), batch_size)
                if skip >= len(starts):
                    skip -= len(starts)
                    continue

                if buffer is None or blocks != blocks_in_buffer:  # a dataset that fits is read only once
                    buffer = None  # free the old one first
                    buffer = self._read_buffer(blocks)
                    blocks_in_buffer = blocks
                order = generator_for("step order", seed, epoch, number).permutation(len(buffer))
                for start in starts[skip:]:
                    batch = buffer.batch(order[start : start + batch_size])
                    if self.label_dropout:
                        self.label_dropout.apply(batch, generator_for("label dropout", seed, epoch, number, start))
                    yield batch
                skip = 0

    def sample(self) -> EpisodeBuffer:
        """Read one buffer's worth: everything if it fits, and otherwise the same random blocks each time."""
        return self._read_buffer(self._group_blocks(generator_for("sample"))[0])

    @cached_property
    def _blocks(self) -> list[_Block]:
        """These are all the blocks that have a step to learn from, in stored order."""
        block_steps = min(self.shards[0].codec.chunk_rows, math.ceil(self.buffer_steps / MIN_BLOCKS_PER_BUFFER))
        blocks = []
        for number, shard in enumerate(self.shards):
            for episodes in shard.blocks(block_steps):
                is_selected = np.repeat(self.selected[number][episodes], shard.lengths[episodes])
                steps = int((self._is_usable(number, episodes) & is_selected).sum())
                if steps:
                    blocks.append(_Block(number, episodes, steps))
        return blocks

    def _is_usable(self, shard: int, episodes: range) -> np.ndarray:
        """Return a mask of these episodes' steps, which leaves out those that lack a required label."""
        has_label = self.required_labels.has_label(shard, episodes) if self.required_labels else None
        if has_label is None:
            return np.ones(self.shards[shard].lengths[episodes].sum(), bool)
        return has_label

    def _group_blocks(self, generator: np.random.Generator) -> list[list[_Block]]:
        """Shuffle the blocks into groups of about equal size, each for one buffer and in stored order."""
        blocks = self._blocks
        order = generator.permutation(len(blocks))
        steps = np.array([block.steps for block in blocks])[order]

        # Lay the shuffled blocks end to end, and cut that into equal parts. A block goes to the part where it starts.
        group_count = math.ceil(steps.sum() / self.buffer_steps)
        first_steps = np.cumsum(steps) - steps
        group_of_block = first_steps * group_count // steps.sum()
        groups = []
        for block_numbers in np.split(order, np.flatnonzero(np.diff(group_of_block)) + 1):
            groups.append([blocks[number] for number in np.sort(block_numbers)])
        return groups

    def _read_buffer(self, blocks: list[_Block]) -> EpisodeBuffer:
        chunks = [self._read_block(block) for block in _join_neighbours(blocks)]
        codec = self.shards[0].codec
        if self.encoder:  # once for the buffer, and not again for each batch that is cut from it
            chunks = [chunk.encoded(self.encoder, codec, self.shards[0].action_count) for chunk in chunks]
            codec = ObservationCodec(self.encoder.feature_count(codec.size), binary_size=0)
        return EpisodeBuffer(chunks, codec, self.gamma)

    def _read_block(self, block: _Block) -> EpisodeChunk:
        """Read a block's selected episodes, with their returns and their second input."""
        shard = self.shards[block.shard]
        episodes = block.episodes
        step_rows = shard.step_rows(episodes)
        returns = read_table(self.returns[block.shard], RETURNS, step_rows)
        chunk = EpisodeChunk(
            lengths=shard.lengths[episodes],
            is_terminated=(shard.index["end"][episodes.start : episodes.stop] == "terminated").to_numpy(),
            observations=shard.packed(episodes).with_last_columns_zeroed(self.private_columns),
            labels=self.second_input.labels_for(block.shard, episodes) if self.second_input else None,
            actions=shard.actions[step_rows],
            return_to_go=returns["return_to_go"].to_numpy(),
            bootstrap_discount=returns["bootstrap_discount"].to_numpy(),
            is_usable=self._is_usable(block.shard, episodes),
        )
        return chunk.only(self.selected[block.shard][episodes])


def _join_neighbours(blocks: list[_Block]) -> Iterator[_Block]:
    """Join blocks that follow each other in a shard, since the stored chunk between them would be decoded twice."""
    joined = blocks[0]
    joined_count = 1
    for block in blocks[1:]:
        is_neighbour = block.shard == joined.shard and block.episodes.start == joined.episodes.stop
        if is_neighbour and joined_count < MAX_BLOCKS_PER_READ:
            episodes = range(joined.episodes.start, block.episodes.stop)
            joined = _Block(joined.shard, episodes, joined.steps + block.steps)
            joined_count += 1
        else:
            yield joined
            joined = block
            joined_count = 1
    yield joined
