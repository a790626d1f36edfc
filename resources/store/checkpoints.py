"""Saved progress of a long step, so that the same command carries on after an interruption."""

import hashlib
import json
import logging
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from resources.files import write_atomically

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
