"""Riding out a service that is away for a while."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from resources.errors import CraftlineError

log = logging.getLogger(__name__)


class ServiceUnavailable(CraftlineError):
    """SLURM, SSH or Redis did not do as asked. It may later."""


class Outage:
    def __init__(self, max_seconds: float) -> None:
        self._max_seconds = max_seconds
        self._since: float | None = None

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        """Swallows `ServiceUnavailable`, until that is all that has happened for too long."""
        try:
            yield
        except ServiceUnavailable as error:
            if self._since is None:
                self._since = time.monotonic()
                log.warning("%s Trying again for up to %.0f s.", error.message, self._max_seconds)
            if time.monotonic() - self._since >= self._max_seconds:
                raise
        else:
            self._since = None
