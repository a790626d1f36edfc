"""Looking after the Gymnasium games that compiled code plays through callbacks: their errors, and their instances."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol
from weakref import WeakSet


class Host(Protocol):
    """Whatever keeps instances of a game open."""

    def close(self) -> None: ...


hosts: WeakSet[Host] = WeakSet()
_failures: list[BaseException] = []
_lock = threading.RLock()  # XLA may make two callbacks at once


@contextmanager
def called_back() -> Iterator[None]:
    """Run a callback's body, and keep its error, of which JAX would pass on only the text."""
    with _lock:
        try:
            yield
        except BaseException as error:
            _failures.append(error)
            raise


@contextmanager
def hosting_games() -> Iterator[None]:
    """Raise a callback's own error in the place of JAX's, and close every instance at the end."""
    _failures.clear()
    try:
        yield
    except Exception:
        if _failures:
            raise _failures[0] from _failures[0].__cause__
        raise
    finally:
        with _lock:
            _failures.clear()
            for host in list(hosts):
                host.close()
