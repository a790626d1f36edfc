import logging

import pytest

from resources.runtime.progress import ProgressReading, forwarding_messages, say
from resources.store import checkpoints
from resources.store.checkpoints import ProgressReader, ProgressWriter

CURVE = [{"step": step, "loss": 1 / step, "eval/return": None} for step in (1, 2, 4)]


@pytest.fixture(autouse=True)
def _no_wait(monkeypatch):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_UPDATES", 0)


def test_a_reader_gets_each_point_once_with_the_last_reading(tmp_path):
    reader, writer = ProgressReader(tmp_path / "a" / "log"), ProgressWriter(tmp_path / "a" / "log", "x")
    assert reader.read() is None
    for done in (1, 2):
        writer.write(ProgressReading(done, 3, "on"), CURVE[:done])
    assert [point["train/loss"] for point in reader.read().points] == [1, 0.5]
    writer.write(ProgressReading(3, 3, "done"), CURVE)
    update = reader.read()
    assert (update.reading, update.points) == ((3, 3, "done"), [{"step": 4, "train/loss": 0.25, "eval/return": None}])
    assert reader.read() is None


def test_a_dead_steps_log_is_not_news_until_it_goes_on(tmp_path):
    path = tmp_path / "log"
    ProgressWriter(path, "x").write(ProgressReading(1, 3, "old"), CURVE[:1])
    path.write_text(path.read_text() + '{"reading": [2,')
    reader = ProgressReader(path)
    assert reader.read() is None
    ProgressWriter(path, "x").write(ProgressReading(2, 3, "new"), CURVE[:2])
    update = reader.read()
    assert (update.reading.text, [point["step"] for point in update.points]) == ("new", [1, 1, 2])


def test_a_training_on_other_inputs_takes_over_no_points_and_its_words_are_passed_on(tmp_path):
    path = tmp_path / "log"
    reader = ProgressReader(path)
    ProgressWriter(path, "old").write(ProgressReading(3, 3, "old"), CURVE)
    writer = ProgressWriter(path, "new")
    writer.write(ProgressReading(1, 3, "new"), CURVE[:1])
    with forwarding_messages(writer.note):
        say("3 pairs are waiting.")
        logging.getLogger("resources.models").warning("Out of %s.", "memory")
    say("Later.")
    update = reader.read()
    assert (update.inputs, len(update.points), update.notes) == ("new", 1, ["3 pairs are waiting.", "Out of memory."])
