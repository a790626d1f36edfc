"""Saved progress of a long step, so that the same command carries on after an interruption."""

import hashlib
import json
import logging
import shutil
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from resources.files import write_atomically
from resources.runtime.progress import Reading

# What a running step says of itself, beside its saved progress. Whoever has the store can follow it.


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


log = logging.getLogger(__name__)

_NOTES, _CHECKSUM = "__notes__", "__checksum__"


class Saved(NamedTuple):
    arrays: dict[str, np.ndarray]
    notes: dict[str, Any]


class Stopped(BaseException):
    """The step was asked to stop, and has saved its progress. Like Ctrl-C, it is not a failure."""


class Checkpoints:
    """Named files in one folder. Each is replaced whole, so racing writers can share the folder.

    Once `should_stop` says so, a save is due at once, and that save raises `Stopped`.
    """

    def __init__(self, folder: Path, every_seconds: float, should_stop: Callable[[], bool] = lambda: False) -> None:
        self._folder = folder
        self._every_seconds = every_seconds
        self._should_stop = should_stop
        self._last_due, self._is_stopping = time.monotonic(), False

    def due(self) -> bool:
        """True once in each interval."""
        now, self._is_stopping = time.monotonic(), self._should_stop()
        if now - self._last_due < self._every_seconds and not self._is_stopping:
            return False
        self._last_due = now
        return True

    def stop_if_asked(self) -> None:
        """For a step that has nothing new to save."""
        if self._should_stop():
            raise Stopped

    def save(self, name: str, arrays: Mapping[str, np.ndarray], **notes: Any) -> None:
        content = {key: np.asarray(array, order="C") for key, array in arrays.items()}
        content[_NOTES] = np.frombuffer(json.dumps(notes).encode(), np.uint8)
        content[_CHECKSUM] = _checksum(content)
        with suppress(FileNotFoundError):  # a racing writer has published, and is clearing the folder
            write_atomically(self._path(name), safetensors.numpy.save(content))
        if self._is_stopping:
            raise Stopped

    def load(self, name: str) -> Saved | None:
        """None if it was never saved or is damaged: either way, that work is done again."""
        try:
            content = safetensors.numpy.load(self._path(name).read_bytes())
        except FileNotFoundError:
            return None
        except SafetensorError:
            content = {}
        recorded = content.pop(_CHECKSUM, None)
        if recorded is None or not np.array_equal(recorded, _checksum(content)):
            log.warning("%s is damaged, so its work is done again.", self._path(name))
            return None
        notes = json.loads(content.pop(_NOTES).tobytes())
        return Saved(content, notes)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"


def _checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)
