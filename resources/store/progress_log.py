"""What a running step says of itself, beside its saved progress. Whoever has the store can follow it."""

import time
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
    reading: Reading
    points: list[Point] = []  # those that are new. A step that resumes gives them all again


class ProgressWriter:
    """The first update comes after a second, so that a quick step writes nothing."""

    def __init__(self, path: Path, group: str = TRAIN) -> None:
        self._path, self._group = path, group
        self._last, self._points_written = time.monotonic(), 0

    def write(self, reading: Reading, curve: Sequence[Point]) -> None:
        if time.monotonic() - self._last < SECONDS_BETWEEN_UPDATES:
            return
        self._last = time.monotonic()
        update = Update(reading=reading, points=[in_group(p, self._group) for p in curve[self._points_written :]])
        with suppress(OSError):  # the work matters more than the news of it
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as log:
                log.write(f"\n{update.model_dump_json()}\n")  # a killed writer may have left half a line
            self._points_written = len(curve)


class ProgressReader:
    """Silent until the log grows, since what is there at first may be a dead step's."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._size = self._size_now()

    def read(self) -> Update | None:
        """The last reading, with every point since the last call."""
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
        points = [point for update in updates for point in update.points]
        return Update(reading=updates[-1].reading, points=points) if updates else None

    def _size_now(self) -> int:
        try:
            return self._path.stat().st_size
        except OSError:
            return 0
