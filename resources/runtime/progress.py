"""Long work shows its progress on stderr: as live bars on a terminal, and as an occasional line in a log."""

import functools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

Advance = Callable[[int], None]
"""An `Advance` is called with the amount of work that has just been done."""

SECONDS_BETWEEN_LINES = 10

console = Console(stderr=True)
"""Everything prints through this console, so that a line appears above the bars and not through them."""

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def say(line: str) -> None:
    """Print a line on stderr exactly as it is, and pass it to any listener that `forwarding_messages` has set."""
    console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
    listener = _listener.get()
    if listener:
        listener(line)


@contextmanager
def forwarding_messages(listener: Callable[[str], None]) -> Iterator[None]:
    """Within the block, pass `listener` each line that this thread says, and each warning that Craftline logs in it."""
    handler = logging.StreamHandler()
    handler.addFilter(_pass_warning_to_listener)
    loggers = [logging.getLogger(package) for package in ("ops", "resources")]

    token = _listener.set(listener)
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        _listener.reset(token)
        for logger in loggers:
            logger.removeHandler(handler)


def _pass_warning_to_listener(record: logging.LogRecord) -> bool:
    """Give a warning to its thread's listener. As a handler's filter, return whether that handler should print it."""
    listener = _listener.get()
    if listener and record.levelno >= logging.WARNING:
        listener(record.getMessage())
    return not logging.getLogger().handlers  # a handler of the root logger would print it anyway


def format_duration(seconds: float) -> str:
    """Format a length of time to the nearest second, as in `1:02:03`."""
    return str(timedelta(seconds=round(seconds)))


class ProgressReading(NamedTuple):
    """A `ProgressReading` says how far a piece of work has come."""

    done: int
    total: int
    text: str  # such as `2,000/10,000 steps, 100/s, 0:01:20 left`


@dataclass
class Throughput:
    """A `Throughput` counts work, and estimates its rate and the time left.

    Timing starts at the first advance, which has paid for compiling.
    """

    total: int
    unit: str
    done: int = 0
    _timing_start: float | None = None
    _done_at_timing_start: int = 0

    def advance(self, amount: int, now: float) -> str:
        """Count more work as done at the time `now`, in seconds, and describe the progress."""
        self.done += amount
        if self._timing_start is None:
            self._timing_start = now
            self._done_at_timing_start = self.done

        count = f"{self.done:,}/{self.total:,} {self.unit}"
        timed_seconds = now - self._timing_start
        timed_amount = self.done - self._done_at_timing_start
        if timed_seconds <= 0 or timed_amount <= 0:
            return count

        rate = timed_amount / timed_seconds
        decimals = 0 if rate >= 100 else 1
        time_left = format_duration((self.total - self.done) / rate)
        return f"{count}, {rate:,.{decimals}f}/s, {time_left} left"


class Pace:
    """A `Pace` says when a log is due another line: after `seconds`, and less often as the work goes on."""

    def __init__(self, seconds: float = SECONDS_BETWEEN_LINES) -> None:
        self._shortest_interval = seconds
        self._start_time = time.monotonic()
        self._last_line_time = self._start_time

    def is_due(self) -> bool:
        """Say whether it is time for a line. If so, the next interval starts now."""
        now = time.monotonic()
        interval = max(self._shortest_interval, (now - self._start_time) / 20)  # so that a long job's log stays short
        if now - self._last_line_time < interval:
            return False
        self._last_line_time = now
        return True


class _Row(NamedTuple):
    task_id: TaskID
    pace: Pace


class Bars:
    """`Bars` shows a row for each piece of work that is under way. Without a terminal, it prints a line at times."""

    def __init__(self) -> None:
        self._display = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[text]}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._rows: dict[str, _Row] = {}  # by title

    def __enter__(self) -> Self:
        self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._display.stop()

    def show(self, title: str, reading: ProgressReading) -> None:
        """Update the row that has this title, adding it if it is new."""
        if title not in self._rows:
            self._rows[title] = _Row(self._display.add_task(title, text=""), Pace())
        row = self._rows[title]
        self._display.update(row.task_id, completed=reading.done, total=reading.total, text=reading.text)
        if self._display.disable and row.pace.is_due():
            say(f"        {title}: {reading.text}")

    def remove(self, title: str) -> None:
        """Take away the row that has this title, if there is one."""
        if title in self._rows:
            row = self._rows.pop(title)
            self._display.remove_task(row.task_id)


@contextmanager
def counting(show: Callable[[ProgressReading], None], total: int, unit: str, done: int = 0) -> Iterator[Advance]:
    """Yield a function that counts work as done, and passes each new reading to `show`."""
    throughput = Throughput(total, unit, done)

    def advance(amount: int) -> None:
        text = throughput.advance(amount, time.monotonic())
        show(ProgressReading(throughput.done, total, text))

    show(ProgressReading(done, total, "starting"))
    yield advance


@contextmanager
def progress_bar(title: str, total: int, unit: str, done: int = 0) -> Iterator[Advance]:
    """Show one progress bar within the block, and yield the function that advances it."""
    with Bars() as bars, counting(functools.partial(bars.show, title), total, unit, done) as advance:
        yield advance
