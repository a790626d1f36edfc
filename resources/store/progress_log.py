"""What a running step says of itself, beside its saved progress. Whoever has the store can follow it."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from resources.runtime.progress import Reading

SECONDS_BETWEEN_UPDATES = 1
TRAIN = "train"

Point = Mapping[str, float | None]
"""Of a learning curve, with its `step`."""


def in_group(point: Point, group: str = TRAIN) -> Point:
    """With the names that MLflow shows."""
    return {name if name == "step" or "/" in name else f"{group}/{name}": value for name, value in point.items()}


class Update(BaseModel):
    inputs: str  # their digest. Progress made on other bytes is another training's
    reading: Reading | None = None
    notes: list[str] = []  # what it has printed or warned of
    points: list[Point] = []  # those that are new. A step that resumes gives them all again


class ProgressWriter:
    """The first update comes after a second, so that a quick step writes nothing."""

    def __init__(self, path: Path, inputs: str) -> None:
        self._path, self._inputs = path, inputs
        self._last, self._points_written = time.monotonic(), Counter[str]()

    def write(self, reading: Reading, curve: Sequence[Point], group: str = TRAIN) -> None:
        if time.monotonic() - self._last < SECONDS_BETWEEN_UPDATES:
            return
        self._last = time.monotonic()
        points = [in_group(point, group) for point in curve[self._points_written[group] :]]
        self._append(Update(inputs=self._inputs, reading=reading, points=points))
        self._points_written[group] = len(curve)

    def note(self, text: str) -> None:
        self._append(Update(inputs=self._inputs, notes=[text]))

    def _append(self, update: Update) -> None:
        with suppress(OSError):  # the work matters more than the news of it
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as log:
                log.write(f"\n{update.model_dump_json()}\n")  # a killed writer may have left half a line


class ProgressReader:
    """Silent until the log grows, since what is there at first may be a dead step's."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._size = self._size_now()

    def read(self) -> Update | None:
        """The last reading, with every point and note since the last call."""
        before, self._size = self._size, self._size_now()
        if self._size < self._offset:  # the step's progress was cleared
            self._offset = 0
        updates = []
        if self._size != before:
            with suppress(OSError), self._path.open("rb") as log:
                log.seek(self._offset)
                for line in (line for line in log if line.endswith(b"\n")):
                    self._offset += len(line)
                    with suppress(ValidationError):
                        updates.append(Update.model_validate_json(line))
        if not (updates := [update for update in updates if update.inputs == updates[-1].inputs]):
            return None
        return Update(
            inputs=updates[-1].inputs,
            reading=next((update.reading for update in reversed(updates) if update.reading), None),
            notes=[note for update in updates for note in update.notes],
            points=[point for update in updates for point in update.points],
        )

    def _size_now(self) -> int:
        try:
            return self._path.stat().st_size
        except OSError:
            return 0
