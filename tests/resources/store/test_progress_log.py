import pytest

from resources.runtime.progress import Reading
from resources.store import progress_log
from resources.store.progress_log import ProgressReader, ProgressWriter

CURVE = [{"step": step, "loss": 1 / step, "eval/return": None} for step in (1, 2, 4)]


@pytest.fixture(autouse=True)
def _no_wait(monkeypatch):
    monkeypatch.setattr(progress_log, "SECONDS_BETWEEN_UPDATES", 0)


def test_a_reader_gets_each_point_once_with_the_last_reading(tmp_path):
    reader, writer = ProgressReader(tmp_path / "a" / "log"), ProgressWriter(tmp_path / "a" / "log")
    assert reader.read() is None
    for done in (1, 2):
        writer.write(Reading(done, 3, "on"), CURVE[:done])
    assert [point["train/loss"] for point in reader.read().points] == [1, 0.5]
    writer.write(Reading(3, 3, "done"), CURVE)
    update = reader.read()
    assert (update.reading, update.points) == ((3, 3, "done"), [{"step": 4, "train/loss": 0.25, "eval/return": None}])
    assert reader.read() is None


def test_a_dead_steps_log_is_not_news_until_it_goes_on(tmp_path):
    ProgressWriter(path := tmp_path / "log").write(Reading(1, 3, "old"), CURVE[:1])
    path.write_text(path.read_text() + '{"reading": [2,')
    reader = ProgressReader(path)
    assert reader.read() is None
    ProgressWriter(path).write(Reading(2, 3, "new"), CURVE[:2])
    update = reader.read()
    assert (update.reading.text, [point["step"] for point in update.points]) == ("new", [1, 1, 2])
