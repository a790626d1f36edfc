"""A run rides out the outage of a service, such as SLURM or Redis, for a limited time."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from resources.errors import CraftlineError

log = logging.getLogger(__name__)


class ServiceUnavailable(CraftlineError):
    """SLURM, SSH or Redis did not do as it was asked, though it may later."""


class Outage:
    """An `Outage` times how long a service has been failing, so that a loop can keep trying for `max_seconds`."""

    def __init__(self, max_seconds: float) -> None:
        self._max_seconds = max_seconds
        self._failing_since: float | None = None

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        """Swallow a `ServiceUnavailable` from the block, unless every try has ended so for `max_seconds`."""
        try:
            yield
        except ServiceUnavailable as error:
            if self._failing_since is None:
                self._failing_since = time.monotonic()
                log.warning("%s Trying again for up to %.0f s.", error.message, self._max_seconds)
            if time.monotonic() - self._failing_since >= self._max_seconds:
                raise
        else:
            self._failing_since = None
