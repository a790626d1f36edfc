"""The tokens that a run uses at paid endpoints are counted here, so that it can stop at a cap.

A run's steps may be built by many processes, on several machines. Each process keeps its total in a file of its own, in
the run's folder, and adds up all of them before it sends a request. So the cap is passed only by requests in flight.
One command may start several runs, as for a sweep. Their folders are then links to one, so that they share the cap.
"""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from resources.errors import CraftlineError
from resources.files import list_folder, write_atomically

FIELD = "execution.token_cap"

_THIS_PROCESS = uuid.uuid4().hex
_command_id: ContextVar[str | None] = ContextVar("command_id", default=None)


class _Meter:
    """A `_Meter` counts one run's tokens. Any thread may use it."""

    def __init__(self, cap: int, folder: Path) -> None:
        self._cap = cap
        self._file = folder / f"{_THIS_PROCESS}.tokens"
        self._lock = threading.Lock()

    def require_room(self) -> None:
        used = sum(int(file.read_text()) for file in list_folder(self._file.parent, "*.tokens"))
        if used >= self._cap:
            raise CraftlineError(
                f"This run has reached {FIELD}, which is {self._cap:,} tokens. What it paid for is kept. "
                "Run the same command to go on, with as many again.",
                field=FIELD,
            )

    def charge(self, tokens: int) -> None:
        with self._lock:
            earlier = int(self._file.read_text()) if self._file.exists() else 0
            write_atomically(self._file, str(earlier + tokens).encode())


_meters: list[_Meter] = []  # that of the step which this process is building, if it has a cap


@contextmanager
def capped_spending(cap: int | None, root: Path, run: str | None) -> Iterator[None]:
    """Count the block's tokens against the cap of a run, if there is a cap. With no `run`, this process is the run."""
    if cap is None:
        yield
        return

    _meters.append(_Meter(cap, root / (run or _THIS_PROCESS)))
    try:
        yield
    finally:
        _meters.pop()


@contextmanager
def one_command() -> Iterator[None]:
    """Have the runs that start within the block share one cap. An outer block takes in any inner ones."""
    token = _command_id.set(_command_id.get() or uuid.uuid4().hex)
    try:
        yield
    finally:
        _command_id.reset(token)


def share_the_commands_cap(root: Path, run: str) -> None:
    """Have a new run count its tokens with the others of `one_command`."""
    command_id = _command_id.get()
    assert command_id
    (root / command_id).mkdir(parents=True, exist_ok=True)
    (root / run).symlink_to(command_id)


def require_room() -> None:
    """Raise an error if the run has reached its cap. Call it before each request that is paid for."""
    for meter in _meters:
        meter.require_room()


def charge(tokens: int) -> None:
    """Count the tokens that a request has used."""
    for meter in _meters:
        meter.charge(tokens)
