"""Following the progress of steps that are under way, wherever they run, through the store."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from assets.planner.plan import Step
from resources.errors import one_line
from resources.runtime.progress import Bars
from resources.store.checkpoints import ProgressReader, Update
from resources.store.store import ArtifactStore

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS, SECONDS_TO_END = 1, 3


@dataclass
class _Watched:
    title: str
    reader: ProgressReader
    on_update: Callable[[Update], None]
    lock: threading.Lock = field(default_factory=threading.Lock)  # its own, since MLflow may be slow to answer
    is_forgotten: bool = False


class Watcher:
    """It shows their bars, and passes on each update. It has a thread, since a step may hold the main one for hours."""

    def __init__(self, store: ArtifactStore) -> None:
        self._store, self._bars = store, Bars()
        self._watched: dict[str, dict[str, _Watched]] = defaultdict(dict)  # by asset, then by fingerprint
        self._lock, self._is_closed, self._has_warned = threading.Lock(), threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="watcher", daemon=True)
        self._thread.start()

    def watch(self, step: Step, title: str, on_update: Callable[[Update], None]) -> None:
        """A step that variants share is watched for the first."""
        reader = ProgressReader(self._store.progress_log(step.asset, step.fingerprint))
        with self._lock:
            self._watched[step.asset].setdefault(step.fingerprint, _Watched(title, reader, on_update))

    def forget(self, step: Step) -> None:
        """Its last update is passed on, and none comes afterwards."""
        with self._lock:
            watched = self._watched[step.asset].pop(step.fingerprint, None)
        if watched:
            self._read(watched, is_last=True)
            self._bars.remove(watched.title)

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join(SECONDS_TO_END)

    def _run(self) -> None:
        with self._bars:
            while not self._is_closed.wait(SECONDS_BETWEEN_LOOKS):
                for watched in self._under_way():
                    self._read(watched)

    def _under_way(self) -> list[_Watched]:
        """Thousands may be waiting for their turn, so the store is asked which have begun."""
        with self._lock:
            return [
                steps[fingerprint]
                for asset, steps in self._watched.items()
                if steps
                for fingerprint in steps.keys() & self._store.steps_under_way(asset)
            ]

    def _read(self, watched: _Watched, *, is_last: bool = False) -> None:
        try:
            with watched.lock:
                update = None if watched.is_forgotten else watched.reader.read()
                watched.is_forgotten |= is_last
                if update and update.reading:
                    self._bars.show(watched.title, update.reading)
                if update:
                    watched.on_update(update)
        except Exception as error:  # noqa: BLE001 - the step goes on, and its checkpoint has the whole curve
            if not self._has_warned:
                log.warning("The progress of %s could not be recorded (%s).", watched.title, one_line(error))
            self._has_warned = True
