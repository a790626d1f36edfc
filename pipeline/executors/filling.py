"""Filling an order, in a job or a worker."""

import time
from collections.abc import Callable

from assets.build import ensure
from ops.execution.settings import ExecutionSettings
from pipeline.executors.pending_steps import Orders
from resources.home.layout import Home
from resources.runtime.progress import say


def fill(ticket: str, home: Home, execution: ExecutionSettings, should_stop: Callable[[], bool]) -> float | None:
    """Returns the seconds that building took, or None if the artifact was there already."""
    orders, started = Orders(home), time.monotonic()
    if (order := orders.read(ticket)) is None:
        return None
    step, run_id = order
    say(f"started {step.name}")
    was_built = ensure(step, home.store, execution, dagster_run_id=run_id, should_stop=should_stop).was_built
    orders.discard(step)
    seconds = time.monotonic() - started
    say(f"{'built ' if was_built else 'reused'}  {step.name} in {seconds:.1f} s")
    return seconds if was_built else None
