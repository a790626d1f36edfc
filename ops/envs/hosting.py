"""Compiled JAX code plays Gymnasium games through callbacks, whose errors and open instances are looked after here.

An *instance* is one live `gymnasium.Env`. Code that may play such a game, as when an asset is built, runs inside
`hosting_games`, and each callback runs inside `inside_callback`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol
from weakref import WeakSet


class Host(Protocol):
    """A `Host` is anything that keeps instances of a game open between callbacks."""

    def close(self) -> None:
        """Close every open instance. The host may open new ones later."""


_hosts: WeakSet[Host] = WeakSet()
_callback_errors: list[BaseException] = []
_lock = threading.RLock()  # XLA may make two callbacks at once


def register_host(host: Host) -> None:
    """Have `host` closed at the end of each `hosting_games` block, for as long as it exists."""
    _hosts.add(host)


@contextmanager
def inside_callback() -> Iterator[None]:
    """Run a callback's body, one at a time, and keep its error, of which JAX would pass on only the text."""
    with _lock:
        try:
            yield
        except BaseException as error:
            _callback_errors.append(error)
            raise


@contextmanager
def hosting_games() -> Iterator[None]:
    """Raise a callback's original error in the place of JAX's, and close every instance when the block ends."""
    _callback_errors.clear()
    try:
        yield
    except Exception:
        if _callback_errors:
            original = _callback_errors[0]
            raise original from original.__cause__
        raise
    finally:
        with _lock:
            _callback_errors.clear()
            for host in list(_hosts):
                host.close()
