"""Timing two contenders in turns, so that a busy machine slows both.

A contender is a generator. It sets up, then does a round of work and yields how much that was, without end.
Each has a process of its own, so that one's thread pools and compiler flags can't reach the other.
"""

import functools
import importlib
import multiprocessing
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

from benchmarks.speed.workload import Workload

Rounds = Iterator[float]


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(statistics.median(values), min(values), max(values))

    def __str__(self) -> str:
        median, low, high = (f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in self)
        return median if low == high else f"{median} ({low} to {high})"


class Outcome(NamedTuple):
    baseline: Spread | None
    craftline: Spread
    ratio: Spread | None  # of each round's pair


def fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def apart(function: str, *arguments: object) -> Any:
    """Calls `module:name` in a fresh process, so that this one imports no framework and stays small."""
    with fresh_process() as process:
        return process.submit(_call, function, *arguments).result()


def race(baseline: str, craftline: str, workload: Workload, rounds: int) -> Outcome:
    """The contenders are named as `module:name`. A first round, which compiles, is not counted."""
    with ExitStack() as stack:
        sides = _kept_processes() if workload.is_quick else [stack.enter_context(fresh_process()) for _ in range(2)]
        turns = list(zip(sides, (baseline, craftline), strict=True))
        rates = [[side.submit(_rate, name, workload).result() for side, name in turns] for _ in range(rounds + 1)][1:]
    usual, ours = zip(*rates, strict=True)
    return Outcome(Spread.of(usual), Spread.of(ours), Spread.of([after / before for before, after in rates]))


@functools.cache
def _kept_processes() -> list[ProcessPoolExecutor]:
    """The quick form would otherwise spend most of its time importing."""
    return [fresh_process(), fresh_process()]


def _call(function: str, *arguments: object) -> Any:
    module, name = function.split(":")
    return getattr(importlib.import_module(module), name)(*arguments)


_started: dict[str, Rounds] = {}


def _rate(contender: str, workload: Workload) -> float:
    if contender not in _started:
        _started[contender] = _call(contender, workload)
    start = time.perf_counter()
    return next(_started[contender]) / (time.perf_counter() - start)
