import itertools

import numpy as np
import polars as pl
import pytest

from ops.algorithms.offline.batches import EpisodeBuffer, ShuffledInput, StoredInput
from ops.algorithms.offline.stream import EpisodeStream, LabelDropout, hold_out
from ops.llm.labels.stored_labels import StoredLabels
from pipeline import CraftlineError
from resources.store.arrays import ArrayWriter
from resources.store.observations import ObservationCodec
from resources.store.trajectories import Episode, Trajectories, TrajectoryWriter
from tests.helpers import seal

EVERY = 3
LENGTHS = np.random.default_rng(0).integers(1, 30, size=(3, 20))
HELD_OUT = hold_out(np.ones((3, 20), bool), 0.2)
TRAINING = [~mask for mask in HELD_OUT]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Every observation, label and return says which (shard, episode, step) it belongs to."""
    shards, returns, labels = [], [], []
    for shard, lengths in enumerate(LENGTHS):
        folders = [tmp_path_factory.mktemp("part") for _ in range(3)]
        writer = TrajectoryWriter(folders[0], "toy", ObservationCodec(3, 0), 30)
        vectors, rows = ArrayWriter(folders[2] / "vectors.zarr", (3,), np.float32, 16), []
        for episode, length in enumerate(lengths):
            stamps = np.array([(shard, episode, step) for step in range(length + 1)], np.float32)
            zeros = np.zeros(length, np.float32)
            writer.add(Episode(stamps, np.arange(length), zeros, zeros, "cut", np.zeros(2, np.uint32)))
            vectors.append(stamps[:-1:EVERY])
            rows += [(100.0 * episode + step, episode % 2 / 2) for step in range(length)]
        writer.close()
        vectors.close()
        table = pl.DataFrame(rows, ["return_to_go", "bootstrap_discount"], orient="row")
        table.write_parquet(folders[1] / "returns.parquet")
        shards.append(Trajectories(seal(folders[0])))
        returns.append(seal(folders[1], settings={"returns": {"gamma": 1}}))
        labels.append(StoredLabels(seal(folders[2])))
    return shards, returns, StoredInput(list(LENGTHS), labels, EVERY)


def one_epoch(stream):
    batches, seen = [], 0
    for batch in stream.batches(16, seed=0):
        batches.append(batch)
        seen += len(batch.actions)
        if seen >= stream.steps:
            return batches
    raise AssertionError("batches never end")


def stamps(batches):
    return [tuple(row) for batch in batches for row in batch.inputs.observations.astype(int).tolist()]


@pytest.mark.parametrize("buffer_steps", [100, 10_000])
def test_an_epoch_sees_every_training_step_once_and_no_held_out_one(dataset, buffer_steps, monkeypatch):
    sizes, fill = [], EpisodeBuffer.__init__
    monkeypatch.setattr(EpisodeBuffer, "__init__", lambda self, *args: fill(self, *args) or sizes.append(len(self)))
    seen = stamps(one_epoch(EpisodeStream(*dataset, TRAINING, buffer_steps)))

    expected = [(s, e, t) for s, e in np.ndindex(3, 20) if TRAINING[s][e] for t in range(LENGTHS[s, e])]
    assert sorted(seen) == expected != seen
    assert max(sizes) <= buffer_steps + buffer_steps / 4 + LENGTHS.max()


def test_each_step_comes_with_its_own_action_return_label_and_last_observation(dataset):
    for batch in one_epoch(EpisodeStream(*dataset, TRAINING, 100)):
        shards, episodes, steps = batch.inputs.observations.astype(int).T
        np.testing.assert_array_equal(batch.actions, steps)
        np.testing.assert_array_equal(batch.return_to_go, 100 * episodes + steps)
        np.testing.assert_array_equal(batch.inputs.labels.T, [shards, episodes, steps // EVERY * EVERY])

        shards, episodes = shards[episodes % 2 == 1], episodes[episodes % 2 == 1]
        lengths, last = LENGTHS[shards, episodes], batch.last_inputs
        np.testing.assert_array_equal(last.observations[batch.last_index].T, [shards, episodes, lengths])
        np.testing.assert_array_equal(last.labels[batch.last_index, 2], (lengths - 1) // EVERY * EVERY)


def test_skipping_lands_where_reading_would(dataset):
    stream = EpisodeStream(*dataset, TRAINING, 100)
    read = itertools.islice(stream.batches(16, seed=1), 70, 80)
    assert stamps(itertools.islice(stream.batches(16, seed=1, skip=70), 10)) == stamps(read)


def test_dropout_blanks_its_share_of_labels_anew_in_each_epoch_and_alike_after_resuming(dataset):
    stream = EpisodeStream(*dataset, TRAINING, 10_000, label_dropout=LabelDropout(0.25, blank=np.full(3, -1)))

    def blanked(skip):
        batches = itertools.islice(stream.batches(64, seed=0, skip=skip), 100 - skip)
        return np.concatenate([(batch.inputs.labels == -1).all(axis=1) for batch in batches])

    is_blank = blanked(skip=0)
    assert len(is_blank) > 5 * stream.steps  # so that blanks which stayed in the buffer would add up
    assert is_blank.mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(blanked(skip=3), is_blank[3 * 64 :])


@pytest.mark.parametrize("bank", [50, 10_000])
def test_shuffled_labels_come_from_other_training_episodes_and_change_as_often(dataset, bank):
    shards, returns, real = dataset
    shuffled, everything = ShuffledInput(real, TRAINING, bank, seed=0), [np.ones(20, bool)] * 3
    drawn = {}
    for batch in one_epoch(EpisodeStream(shards, returns, shuffled, everything, 100)):
        for (shard, episode, step), label in zip(stamps([batch]), batch.inputs.labels.astype(int), strict=True):
            assert (label[0], label[1]) != (shard, episode)
            assert TRAINING[label[0]][label[1]]
            assert drawn.setdefault((shard, episode, step // EVERY), tuple(label)) == tuple(label)
    assert np.mean([label != drawn[s, e, n - 1] for (s, e, n), label in drawn.items() if n]) > 0.9
    assert len(shuffled.bank) <= bank


def test_the_split_keeps_its_share_and_needs_three_episodes():
    assert sum(mask.sum() for mask in HELD_OUT) == 12
    assert hold_out([np.ones(3, bool)], 0.01)[0].sum() == hold_out([np.ones(3, bool)], 0.99)[0].sum() == 1
    with pytest.raises(CraftlineError, match="2 episodes"):
        hold_out(np.ones((2, 1), bool), 0.1)
