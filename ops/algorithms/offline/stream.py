"""Streaming shuffled batches from the store, with bounded memory.

Each epoch deals the blocks of all shards, in a new order, into buffers. A buffer is read, shuffled and used up
before the next. So every training step is seen once an epoch, however large the dataset is.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ops.algorithms.offline.batches import Batch, EpisodeBuffer, EpisodeChunk, HiddenInput, StoredInput
from ops.data.settings import RETURNS
from ops.randomness import generator_for
from resources.errors import CraftlineError
from resources.store.artifact import Artifact
from resources.store.tables import read_table
from resources.store.trajectories import Trajectories

# Holding out whole episodes. Neighbouring steps are nearly equal, so holding out steps would leak.


MIN_TRAINING_EPISODES = 2  # the `shuffled` arm needs another episode to draw from


def hold_out(episode_counts: Sequence[int], share: float) -> list[np.ndarray]:
    """For each shard, which episodes are for validation. Every arm and seed gets the same answer."""
    total = sum(episode_counts)
    if total <= MIN_TRAINING_EPISODES:
        raise CraftlineError(
            f"The dataset has {total} episodes, and training needs at least {MIN_TRAINING_EPISODES + 1}. "
            "Raise dataset.shards, dataset.steps_per_shard or dataset.num_envs, or import or record more.",
            field="dataset.steps_per_shard",
        )
    count = min(max(round(share * total), 1), total - MIN_TRAINING_EPISODES)
    held_out = generator_for("validation").permutation(total) < count
    return np.split(held_out, np.cumsum(episode_counts)[:-1])


MIN_BLOCKS_PER_BUFFER = 4
MAX_BLOCKS_PER_READ = 8


class Block(NamedTuple):
    shard: int
    episodes: range
    steps: int  # usable ones, in the selected episodes


@dataclass(frozen=True)
class EpisodeStream:
    shards: Sequence[Trajectories]
    returns: Sequence[Artifact]
    hidden: HiddenInput | None
    selected: Sequence[np.ndarray]  # for each shard, a mask of episodes
    buffer_steps: int
    labelled: StoredInput | None = None  # only the steps that have one of these labels are used
    private_columns: int = 0  # at the end of each observation, which are zeroed

    @property
    def steps(self) -> int:
        return sum(block.steps for block in self._blocks)

    @property
    def gamma(self) -> float:
        return self.returns[0].manifest.settings["returns"]["gamma"]

    def batches(self, batch_size: int, seed: int, skip: int = 0) -> Iterator[Batch]:
        """Without end. Skipped batches are not read, so resuming is quick."""
        blocks = self._blocks
        loaded: tuple[list[Block], EpisodeBuffer] | None = None
        for epoch in itertools.count():
            for number, hand in enumerate(self._deal(blocks, generator_for("block order", seed, epoch))):
                starts = range(0, sum(block.steps for block in hand), batch_size)
                starts, skip = starts[skip:], max(skip - len(starts), 0)
                if not starts:
                    continue
                if loaded is None or loaded[0] != hand:  # a dataset that fits is read only once
                    loaded = None  # free the old buffer first
                    loaded = hand, self._read(hand)
                order = generator_for("step order", seed, epoch, number).permutation(len(loaded[1]))
                for start in starts:
                    yield loaded[1].batch(order[start : start + batch_size])

    def sample(self) -> EpisodeBuffer:
        """One buffer's worth: everything if it fits, else the same random blocks each time."""
        return self._read(self._deal(self._blocks, generator_for("sample"))[0])

    @cached_property
    def _blocks(self) -> list[Block]:
        size = min(self.shards[0].codec.chunk_rows, -(-self.buffer_steps // MIN_BLOCKS_PER_BUFFER))
        blocks = [
            Block(number, episodes, int((self._usable(number, episodes) & self._chosen(number, episodes)).sum()))
            for number, shard in enumerate(self.shards)
            for episodes in shard.blocks(size)
        ]
        return [block for block in blocks if block.steps]

    def _chosen(self, shard: int, episodes: range) -> np.ndarray:
        return np.repeat(self.selected[shard][episodes], self.shards[shard].lengths[episodes])

    def _usable(self, shard: int, episodes: range) -> np.ndarray:
        has_label = self.labelled.usable(shard, episodes) if self.labelled else None
        return np.ones(self.shards[shard].lengths[episodes].sum(), bool) if has_label is None else has_label

    def _deal(self, blocks: list[Block], generator: np.random.Generator) -> list[list[Block]]:
        """Hands of about equal size, each in stored order."""
        order = generator.permutation(len(blocks))
        steps = np.array([block.steps for block in blocks])[order]
        count = -(-steps.sum() // self.buffer_steps)
        hand_of = (np.cumsum(steps) - steps) * count // steps.sum()
        hands = np.split(order, np.flatnonzero(np.diff(hand_of)) + 1)
        return [[blocks[position] for position in np.sort(hand)] for hand in hands]

    def _read(self, hand: list[Block]) -> EpisodeBuffer:
        return EpisodeBuffer([self._read_block(block) for block in _joined(hand)], self.shards[0].codec, self.gamma)

    def _read_block(self, block: Block) -> EpisodeChunk:
        shard = self.shards[block.shard]
        rows = shard.step_rows(block.episodes)
        returns = read_table(self.returns[block.shard], RETURNS, rows)
        chunk = EpisodeChunk(
            lengths=shard.lengths[block.episodes],
            is_terminated=(shard.index["end"][block.episodes.start : block.episodes.stop] == "terminated").to_numpy(),
            observations=shard.packed(block.episodes).without_last(self.private_columns),
            held=self.hidden.of(block.shard, block.episodes) if self.hidden else None,
            actions=shard.actions[rows],
            return_to_go=returns["return_to_go"].to_numpy(),
            bootstrap_discount=returns["bootstrap_discount"].to_numpy(),
            is_usable=self._usable(block.shard, block.episodes),
        )
        return chunk.only(self.selected[block.shard][block.episodes])


def _joined(hand: list[Block]) -> Iterator[Block]:
    """Neighbours are read as one, since the chunk between them would otherwise be decoded twice."""
    run, count = hand[0], 1
    for block in hand[1:]:
        if (block.shard, block.episodes.start) == (run.shard, run.episodes.stop) and count < MAX_BLOCKS_PER_READ:
            run = Block(run.shard, range(run.episodes.start, block.episodes.stop), run.steps + block.steps)
            count += 1
        else:
            yield run
            run, count = block, 1
    yield run
