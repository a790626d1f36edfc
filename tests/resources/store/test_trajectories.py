import dataclasses

import numpy as np
import pytest

from pipeline import open_trajectories
from resources.store.observations import ObservationCodec
from resources.store.trajectories import Episode, TrajectoryWriter
from tests.helpers import seal


@pytest.mark.parametrize("binary", [0, 9, 12])
def test_episodes_survive_chunk_and_block_borders(tmp_path, binary):
    generator, written = np.random.default_rng(0), []
    writer = TrajectoryWriter(tmp_path, "toy", ObservationCodec(12, binary), 5)
    for length, end in zip([1, 4094, 9000, 3, 2500], ["terminated", "cut", "truncated", "cut", "cut"], strict=True):
        observations = generator.random((length + 1, 12), np.float32)
        observations[:, :binary] = observations[:, :binary].round()
        actions = generator.integers(5, size=length, dtype=np.int32)
        rewards, log_probs = generator.random((2, length), np.float32)
        key = generator.integers(2**32, size=2, dtype=np.uint32)
        written.append(Episode(observations, actions, rewards, log_probs, end, key))
        writer.add(written[-1])
    writer.close()
    seal(tmp_path, "trajectories")

    for read, episode in zip(open_trajectories(tmp_path).episodes(), written, strict=True):
        np.testing.assert_equal(dataclasses.asdict(read), dataclasses.asdict(episode))
