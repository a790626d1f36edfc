"""A running step of the pipeline keeps checkpoints and a progress log in its folder of the store.

A *step* here builds one partition of an asset, as by training a policy. Only in a `CurvePoint` is `step` a position
along a learning curve.

Its checkpoints let the same command carry on after an interruption. Its progress log lets whoever has the store follow
it, and has one line of JSON for each `ProgressUpdate`.
"""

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
from resources.runtime.progress import ProgressReading

log = logging.getLogger(__name__)

SECONDS_BETWEEN_UPDATES = 1
TRAIN = "train"  # the group of a learning curve's metrics, unless another is given

# A checkpoint's file has these two arrays of bytes beside the step's own arrays.
_NOTES = "__notes__"
_CHECKSUM = "__checksum__"
_SECONDS_FILE = "seconds"

CurvePoint = Mapping[str, float | None]
"""A `CurvePoint` of a learning curve holds its `step`, and each metric by name."""


class SavedProgress(NamedTuple):
    """`SavedProgress` is the content of one checkpoint: its arrays, and the JSON values that were saved with them."""

    arrays: dict[str, np.ndarray]
    notes: dict[str, Any]


class Stopped(BaseException):
    """The step was asked to stop, and has saved its progress. Like Ctrl-C, it is not a failure."""


class Checkpoints:
    """`Checkpoints` saves a step's progress as named files in one folder.

    Each file is replaced whole, so racing writers can share the folder. Once `should_stop` says so, a save is due at
    once, and that save raises `Stopped`.
    """

    def __init__(self, folder: Path, every_seconds: float, should_stop: Callable[[], bool] = lambda: False) -> None:
        self._folder = folder
        self._every_seconds = every_seconds
        self._should_stop = should_stop
        self._last_due_time = time.monotonic()
        self._is_stopping = False
        self._started = time.monotonic()
        self._earlier_seconds = 0.0
        with suppress(OSError, ValueError):  # this is the first attempt
            self._earlier_seconds = float((folder / _SECONDS_FILE).read_text())

    @property
    def seconds_spent(self) -> float:
        """The step has taken this long, with its earlier attempts as far as their last saves."""
        return self._earlier_seconds + time.monotonic() - self._started

    def is_due(self) -> bool:
        """Say whether the step should save now. That is so once in each interval, and when it is asked to stop."""
        now = time.monotonic()
        self._is_stopping = self._should_stop()
        if now - self._last_due_time < self._every_seconds and not self._is_stopping:
            return False
        self._last_due_time = now
        return True

    def stop_if_asked(self) -> None:
        """Raise `Stopped` if the step has been asked to stop. It is for a step that has nothing new to save."""
        if self._should_stop():
            raise Stopped

    def save(self, name: str, arrays: Mapping[str, np.ndarray], **notes: Any) -> None:
        """Save arrays and JSON values under a name. Then raise `Stopped`, if `is_due` found that the step must stop."""
        content = {key: np.asarray(array, order="C") for key, array in arrays.items()}
        content[_NOTES] = np.frombuffer(json.dumps(notes).encode(), np.uint8)
        content[_CHECKSUM] = _checksum(content)
        with suppress(FileNotFoundError):  # another process has finished the same step, and is clearing the folder
            write_atomically(self._path(name), safetensors.numpy.save(content))
            write_atomically(self._folder / _SECONDS_FILE, str(self.seconds_spent).encode())

        if self._is_stopping:
            raise Stopped

    def load(self, name: str) -> SavedProgress | None:
        """Return what was saved under a name, or None if it is missing or damaged. That work is then done again."""
        try:
            content = safetensors.numpy.load(self._path(name).read_bytes())
        except FileNotFoundError:
            return None
        except SafetensorError:
            content = {}

        recorded_checksum = content.pop(_CHECKSUM, None)
        if recorded_checksum is None or not np.array_equal(recorded_checksum, _checksum(content)):
            log.warning("%s is damaged, so its work is done again.", self._path(name))
            return None
        notes = json.loads(content.pop(_NOTES).tobytes())
        return SavedProgress(content, notes)

    def clear(self) -> None:
        """Delete the folder, with every checkpoint in it."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"


def _checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def with_group_prefix(point: CurvePoint, group: str = TRAIN) -> CurvePoint:
    """Name a point's metrics as MLflow shows them, such as `train/loss`. One that has a group already keeps it."""
    renamed = {}
    for name, value in point.items():
        if name == "step" or "/" in name:
            renamed[name] = value
        else:
            renamed[f"{group}/{name}"] = value
    return renamed


class ProgressUpdate(BaseModel):
    """A `ProgressUpdate` is what a running step has to report since its last one."""

    inputs: str  # the digest of the step's inputs; updates with different digests are never merged
    reading: ProgressReading | None = None  # how much is done, out of what total
    notes: list[str] = []  # what it has printed or warned of
    points: list[CurvePoint] = []  # those that are new. A step that resumes gives them all again


class ProgressWriter:
    """A `ProgressWriter` appends a step's updates to its progress log. `inputs` is the digest of the step's inputs."""

    def __init__(self, path: Path, inputs: str) -> None:
        self._path = path
        self._inputs = inputs
        self._last_update_time = time.monotonic()  # the first update waits too, so a quick step writes nothing
        self._points_written = Counter[str]()  # by group

    def write(self, reading: ProgressReading, curve: Sequence[CurvePoint], group: str = TRAIN) -> None:
        """Report a reading and the new points of the whole `curve`, unless the last report was under a second ago."""
        if time.monotonic() - self._last_update_time < SECONDS_BETWEEN_UPDATES:
            return
        self._last_update_time = time.monotonic()

        new_points = [with_group_prefix(point, group) for point in curve[self._points_written[group] :]]
        self._append(ProgressUpdate(inputs=self._inputs, reading=reading, points=new_points))
        self._points_written[group] = len(curve)

    def note(self, text: str) -> None:
        """Report at once a line that the step has printed, or a warning."""
        self._append(ProgressUpdate(inputs=self._inputs, notes=[text]))

    def _append(self, update: ProgressUpdate) -> None:
        with suppress(OSError):  # the work matters more than the news of it
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(f"\n{update.model_dump_json()}\n")  # a killed writer may have left half a line


class ProgressReader:
    """A `ProgressReader` follows a step's progress log.

    It is silent until the log grows, since what is there at first may be a dead step's.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._bytes_read = 0
        self._last_size = self._current_size()

    def read(self) -> ProgressUpdate | None:
        """Return the latest reading, with every point and note since the last call, or None if nothing is new."""
        updates = self._read_new_updates()
        if not updates:
            return None

        merged = ProgressUpdate(inputs=updates[-1].inputs)
        for update in updates:
            if update.inputs == merged.inputs:
                merged.reading = update.reading or merged.reading
                merged.notes += update.notes
                merged.points += update.points
        return merged

    def _read_new_updates(self) -> list[ProgressUpdate]:
        size = self._current_size()
        if size < self._bytes_read:  # the step's progress was cleared
            self._bytes_read = 0
        if size == self._last_size:
            return []
        self._last_size = size

        updates = []
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._bytes_read)
            for line in file:
                if not line.endswith(b"\n"):  # it is still being written
                    continue
                self._bytes_read += len(line)
                with suppress(ValidationError):  # the line is empty, or was cut short when its writer was killed
                    updates.append(ProgressUpdate.model_validate_json(line))
        return updates

    def _current_size(self) -> int:
        try:
            return self._path.stat().st_size
        except OSError:
            return 0
