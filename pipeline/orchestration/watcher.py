"""A running step appends its progress to a file in the home, wherever it runs. The watcher follows those files.

A *step* builds one partition of an asset, and its *fingerprint* is the hash that identifies it. The *home* is
Craftline's data folder, which all the machines share. An update's *reading* says how far the step has got. Each run has
one watcher, whose updates go on to Dagster and MLflow.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from assets.planner.plan import Step
from resources.errors import one_line
from resources.runtime.progress import Bars
from resources.store.checkpoints import ProgressReader, ProgressUpdate
from resources.store.store import ArtifactStore

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_READS = 1
_SECONDS_TO_STOP = 3


@dataclass
class _WatchedStep:
    title: str  # of its bar
    reader: ProgressReader
    on_update: Callable[[ProgressUpdate], None]
    lock: threading.Lock = field(default_factory=threading.Lock)  # one for each step, since MLflow may be slow
    is_forgotten: bool = False


class Watcher:
    """A `Watcher` shows a bar for each running step, and passes on the step's updates.

    It has a thread of its own, since a step that is built in this process may hold the main one for hours.
    """

    def __init__(self, store: ArtifactStore) -> None:
        self._store = store
        self._bars = Bars()
        self._watched: dict[str, dict[str, _WatchedStep]] = defaultdict(dict)  # by asset, then by fingerprint
        self._has_warned = False

        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._read_until_closed, name="watcher", daemon=True)
        self._thread.start()

    def watch(self, step: Step, title: str, on_update: Callable[[ProgressUpdate], None]) -> None:
        """Follow a step from when it begins. A step that several variants share is followed for the first of them."""
        reader = ProgressReader(self._store.progress_log(step.asset, step.fingerprint))
        with self._lock:
            self._watched[step.asset].setdefault(step.fingerprint, _WatchedStep(title, reader, on_update))

    def forget(self, step: Step) -> None:
        """Pass on a step's last update and remove its bar. No update of it comes afterwards."""
        with self._lock:
            watched = self._watched[step.asset].pop(step.fingerprint, None)
        if watched:
            self._pass_on_update(watched, is_last=True)
            self._bars.remove(watched.title)

    def close(self) -> None:
        """Stop the thread, and take down the bars."""
        self._is_closed.set()
        self._thread.join(_SECONDS_TO_STOP)

    def _read_until_closed(self) -> None:
        with self._bars:
            while not self._is_closed.wait(_SECONDS_BETWEEN_READS):
                for watched in self._steps_under_way():
                    self._pass_on_update(watched)

    def _steps_under_way(self) -> list[_WatchedStep]:
        """Return the watched steps that have begun. The store is asked, since thousands may be waiting their turn."""
        under_way = []
        with self._lock:
            for asset, by_fingerprint in self._watched.items():
                if by_fingerprint:
                    begun = by_fingerprint.keys() & self._store.steps_under_way(asset)
                    under_way += [by_fingerprint[fingerprint] for fingerprint in begun]
        return under_way

    def _pass_on_update(self, watched: _WatchedStep, *, is_last: bool = False) -> None:
        try:
            with watched.lock:
                if watched.is_forgotten:
                    return
                update = watched.reader.read()
                watched.is_forgotten = is_last
                if update:
                    if update.reading:
                        self._bars.show(watched.title, update.reading)
                    watched.on_update(update)
        except Exception as error:  # noqa: BLE001 - the step goes on, and its checkpoint has the whole curve
            if not self._has_warned:
                log.warning("The progress of %s could not be recorded (%s).", watched.title, one_line(error))
            self._has_warned = True
