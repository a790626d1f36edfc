"""Mending a hang in Dagster's in-process executor.

After each step it skips what it can, and then abandons what depends on a failure. If that frees another step to be
skipped, and none is left to run, it spins for ever.
"""

import functools
from collections.abc import Iterator
from typing import Any

import dagster as dg
from dagster._core.execution.plan.active import ActiveExecution


@functools.cache
def skip_after_abandoning() -> None:
    once = ActiveExecution.plan_events_iterator

    def until_settled(self: ActiveExecution, job_context: Any) -> Iterator[dg.DagsterEvent]:
        yield from once(self, job_context)
        while skipped := list(once(self, job_context)):
            yield from skipped

    ActiveExecution.plan_events_iterator = until_settled  # type: ignore[method-assign]
