"""Progress of long work, on stderr: live bars on a terminal, an occasional line in a log."""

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

SECONDS_BETWEEN_LINES = 10

console = Console(stderr=True)
"""Shared, so that a line is printed above the bars and not through them."""
_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def say(line: str) -> None:
    console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if listener := _listener.get():
        listener(line)


@contextmanager
def overhearing(listener: Callable[[str], None]) -> Iterator[None]:
    """It is told what this thread says, and what Craftline warns of in it."""

    def overhear(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and (own := _listener.get()):
            own(record.getMessage())
        return not logging.getLogger().handlers  # else it is printed anyway

    (handler := logging.StreamHandler()).addFilter(overhear)
    token, loggers = _listener.set(listener), [logging.getLogger(package) for package in ("ops", "resources")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        _listener.reset(token)
        for logger in loggers:
            logger.removeHandler(handler)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Reading(NamedTuple):
    """How far a piece of work has come."""

    done: int
    total: int
    text: str


@dataclass
class Throughput:
    """The rate and the time left. Timing starts at the first advance, which has paid for compiling."""

    total: int
    unit: str
    done: int = 0
    _first: tuple[float, int] | None = None

    def advance(self, amount: int, now: float) -> str:
        self.done += amount
        self._first = self._first or (now, self.done)
        seconds = now - self._first[0]
        amount = self.done - self._first[1]
        count = f"{self.done:,}/{self.total:,} {self.unit}"
        if seconds <= 0 or amount <= 0:
            return count
        rate = amount / seconds
        left = duration((self.total - self.done) / rate)
        return f"{count}, {rate:,.{0 if rate >= 100 else 1}f}/s, {left} left"


class Pace:
    """When a log is due another line: after `seconds`, and less often as the work goes on, so that it stays short."""

    def __init__(self, seconds: float = SECONDS_BETWEEN_LINES) -> None:
        self._seconds = seconds
        self._began = self._last = time.monotonic()

    def is_due(self) -> bool:
        now = time.monotonic()
        if is_due := now - self._last >= max(self._seconds, (now - self._began) / 20):
            self._last = now
        return is_due


class Bars:
    """A row for each piece of work that is under way."""

    def __init__(self) -> None:
        title, text = (TextColumn(f"{{task.{name}}}", markup=False) for name in ("description", "fields[text]"))
        self._bars = Progress(
            title, BarColumn(20), text, console=console, transient=True, disable=not console.is_terminal
        )
        self._rows: dict[str, tuple[TaskID, Pace]] = {}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.stop()

    def show(self, title: str, reading: Reading) -> None:
        if title not in self._rows:
            self._rows[title] = self._bars.add_task(title, text=""), Pace()
        row, pace = self._rows[title]
        self._bars.update(row, completed=reading.done, total=reading.total, text=reading.text)
        if self._bars.disable and pace.is_due():
            say(f"        {title}: {reading.text}")

    def remove(self, title: str) -> None:
        if title in self._rows:
            self._bars.remove_task(self._rows.pop(title)[0])


@contextmanager
def counting(show: Callable[[Reading], None], total: int, unit: str, done: int = 0) -> Iterator[Advance]:
    throughput = Throughput(total, unit, done)

    def advance(amount: int) -> None:
        text = throughput.advance(amount, time.monotonic())
        show(Reading(throughput.done, total, text))

    show(Reading(done, total, "starting"))
    yield advance


@contextmanager
def progress_bar(title: str, total: int, unit: str, done: int = 0) -> Iterator[Advance]:
    with Bars() as bars, counting(lambda reading: bars.show(title, reading), total, unit, done) as advance:
        yield advance
