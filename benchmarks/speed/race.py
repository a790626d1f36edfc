"""A race times two contenders, a baseline and Craftline. They take turns, so that a busy machine slows both.

A contender is a function from a `Workload` to a generator. That sets up, and then does a round of work and yields how
much that was, without end. Each has a process of its own, so that its thread pools and compiler flags can't reach the
other.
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
"""A contender yields the amount of work that it has done in each round, such as a number of steps."""


class Spread(NamedTuple):
    """A `Spread` sums up the figures from several rounds."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        """Return the median and the range of some values."""
        return cls(statistics.median(values), min(values), max(values))

    def __str__(self) -> str:
        median, low, high = (f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in self)
        return median if low == high else f"{median} ({low} to {high})"


class Measurement(NamedTuple):
    """A `Measurement` is the result of one benchmark. If that has no baseline, it has no ratio either."""

    baseline: Spread | None
    craftline: Spread
    ratio: Spread | None

    @classmethod
    def of_rounds(cls, baseline: Sequence[float], craftline: Sequence[float]) -> Self:
        """Sum up each side's figure in each round. The ratio is Craftline's over the baseline's, round by round."""
        ratios = [figure / baseline_figure for baseline_figure, figure in zip(baseline, craftline, strict=True)]
        return cls(Spread.of(baseline), Spread.of(craftline), Spread.of(ratios))


def call_in_fresh_process(function: str, *arguments: object) -> Any:
    """Call `module:name` in a fresh process, so that this one imports no framework and stays small."""
    with _fresh_process() as process:
        return process.submit(_call, function, *arguments).result()


def race(baseline: str, craftline: str, workload: Workload, rounds: int) -> Measurement:
    """Measure the work a second of two contenders, named as `module:name`. A first round, which compiles, is extra."""
    baseline_rates = []
    craftline_rates = []
    with ExitStack() as stack:
        if workload.is_quick:
            baseline_process, craftline_process = _shared_processes()
        else:
            baseline_process = stack.enter_context(_fresh_process())
            craftline_process = stack.enter_context(_fresh_process())

        for _ in range(1 + rounds):
            baseline_rates.append(baseline_process.submit(_rate_of_next_round, baseline, workload).result())
            craftline_rates.append(craftline_process.submit(_rate_of_next_round, craftline, workload).result())
    return Measurement.of_rounds(baseline_rates[1:], craftline_rates[1:])


def _fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@functools.cache
def _shared_processes() -> tuple[ProcessPoolExecutor, ProcessPoolExecutor]:
    """Return the two processes for all of the quick form's races, which would otherwise be mostly imports."""
    return _fresh_process(), _fresh_process()


def _call(function: str, *arguments: object) -> Any:
    module, name = function.split(":")
    return getattr(importlib.import_module(module), name)(*arguments)


# In a contender's process, this keeps its generator from one round to the next.
_rounds_by_contender: dict[str, Rounds] = {}


def _rate_of_next_round(contender: str, workload: Workload) -> float:
    if contender not in _rounds_by_contender:
        _rounds_by_contender[contender] = _call(contender, workload)

    started = time.perf_counter()
    work = next(_rounds_by_contender[contender])
    return work / (time.perf_counter() - started)
