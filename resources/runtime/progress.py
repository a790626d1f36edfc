"""Progress of long work, on stderr: a live bar on a terminal, an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

Advance = Callable[[int], None]

SECONDS_BETWEEN_LINES = 10


def say(line: str) -> None:
    Console(stderr=True).print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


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


@contextmanager
def progress_bar(title: str, total: int, unit: str, done: int = 0) -> Iterator[Advance]:
    console, throughput = Console(stderr=True), Throughput(total, unit, done)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[throughput]}"))
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task(title, total=total, completed=done, throughput="starting")
    last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal last_line
        now = time.monotonic()
        text = throughput.advance(amount, now)
        bar.update(task, completed=throughput.done, throughput=text)
        if bar.disable and now - last_line >= SECONDS_BETWEEN_LINES:
            last_line = now
            say(f"        {title}: {text}")

    with bar:
        yield advance
