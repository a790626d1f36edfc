"""The daemon of `craftline ui` looks at its backfills as soon as one of their runs ends, and seldom in between.

In a *tick*, Dagster works out which runs a backfill can start. That is slow enough to hold the workers up if it is done
all the time. Left to itself Dagster ticks every half minute, and so waits that long before each stage.
"""

import time
from collections.abc import Callable

import dagster as dg

from pipeline.orchestration import dagster_internals
from pipeline.orchestration.backfills import BACKFILL_TAG
from pipeline.orchestration.dagster_instance import UNFINISHED, find_runs

SECONDS_BETWEEN_LOOKS = 0.25
MOST_SECONDS_BETWEEN_TICKS = 30
"""While a long run goes on, the partitions that it has finished let later runs start after at most this long."""


class BackfillTicks:
    """`BackfillTicks` decides when the daemon ticks, from what has changed since it last looked."""

    def __init__(self, instance: dg.DagsterInstance) -> None:
        self._instance = instance
        self._backfill_ids: set[str] = set()  # of the backfills that were unfinished at the last look
        self._run_ids: set[str] = set()  # of their unfinished runs
        self._last_tick = time.monotonic()

    def is_due(self, refresh_definitions: Callable[[], None]) -> bool:
        """Say whether to tick now. Before a backfill's first tick, this calls `refresh_definitions`."""
        status_by_backfill = dagster_internals.unfinished_backfills(self._instance)
        backfill_ids = set(status_by_backfill)
        if not backfill_ids:
            return False

        # Dagster fails a backfill of partitions that an edit has just added, unless the daemon has heard of them.
        new_backfills = backfill_ids - self._backfill_ids
        if new_backfills:
            refresh_definitions()

        run_ids = set()
        backfills_with_runs = set()
        for run in find_runs(self._instance, dg.RunsFilter(statuses=UNFINISHED)):
            if run.tags.get(BACKFILL_TAG) in backfill_ids:
                run_ids.add(run.run_id)
                backfills_with_runs.add(run.tags[BACKFILL_TAG])

        ended_runs = self._run_ids - run_ids
        backfills_without_runs = backfill_ids - backfills_with_runs
        is_any_stopping = any(status != "REQUESTED" for status in status_by_backfill.values())
        is_overdue = time.monotonic() - self._last_tick >= MOST_SECONDS_BETWEEN_TICKS
        self._backfill_ids = backfill_ids
        self._run_ids = run_ids

        if new_backfills or ended_runs or backfills_without_runs or is_any_stopping or is_overdue:
            self._last_tick = time.monotonic()
            return True
        return False
