"""Following the progress of steps that are under way, wherever they run, through the store."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from assets.planner.plan import Step
from resources.errors import one_line
from resources.runtime.progress import Bars
from resources.store.progress_log import ProgressReader, Update
from resources.store.store import ArtifactStore

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS = 1


class _Watched(NamedTuple):
    title: str
    reader: ProgressReader
    on_update: Callable[[Update], None]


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
            if watched := self._watched[step.asset].pop(step.fingerprint, None):
                self._read(watched)
                self._bars.remove(watched.title)

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join()

    def _run(self) -> None:
        with self._bars:
            while not self._is_closed.wait(SECONDS_BETWEEN_LOOKS):
                with self._lock:
                    for asset, steps in self._watched.items():
                        # Thousands may be waiting for their turn, so the store is asked which have begun.
                        for fingerprint in steps.keys() & self._store.steps_under_way(asset) if steps else ():
                            self._read(steps[fingerprint])

    def _read(self, watched: _Watched) -> None:
        try:
            if update := watched.reader.read():
                self._bars.show(watched.title, update.reading)
                watched.on_update(update)
        except Exception as error:  # noqa: BLE001 - the step goes on, and its checkpoint has the whole curve
            if not self._has_warned:
                log.warning("The progress of %s could not be recorded (%s).", watched.title, one_line(error))
            self._has_warned = True
