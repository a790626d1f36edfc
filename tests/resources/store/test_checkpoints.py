from types import SimpleNamespace

import numpy as np
import pytest

from resources.store.checkpoints import Checkpoints
from tests.helpers import flip_a_bit


def test_arrays_and_notes_come_back(tmp_path):
    arrays = {"scalar": np.array(3), "transposed": np.arange(6.0).reshape(2, 3).T, "flags": np.array([True])}
    Checkpoints(tmp_path, 0).save("state", arrays, step=7)
    np.testing.assert_equal(tuple(Checkpoints(tmp_path, 0).load("state")), (arrays, {"step": 7}))


def test_a_resumed_step_counts_its_earlier_attempts_as_far_as_their_last_save(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("resources.store.checkpoints.time", clock)
    first_attempt = Checkpoints(tmp_path, 0)
    clock.now = 100
    first_attempt.save("state", {})
    clock.now = 5000  # it was killed, and waited in a queue
    second_attempt = Checkpoints(tmp_path, 0)
    clock.now = 5007
    assert second_attempt.seconds_spent == 107


@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_damaged_checkpoint_is_not_resumed_from(tmp_path, harm, caplog):
    checkpoints = Checkpoints(tmp_path, 0)
    checkpoints.save("state", {"weights": np.ones(1000)})
    harm(tmp_path / "state.safetensors")
    assert checkpoints.load("state") is None
    assert "damaged" in caplog.text
