"""The daemon of `craftline ui` looks at its backfills as soon as one of their runs ends, and seldom in between.

In a *tick*, Dagster works out which runs a backfill can start. That is slow enough to hold the workers up if it is done
all the time. Left to itself Dagster ticks every half minute, and so waits that long before each stage.
"""

import time
from collections.abc import Callable, Mapping

import dagster as dg

from pipeline.orchestration import dagster_internals
from pipeline.orchestration.backfills import BACKFILL_TAG
from pipeline.orchestration.dagster_instance import unfinished_runs

SECONDS_BETWEEN_LOOKS = 0.25
MOST_SECONDS_BETWEEN_TICKS = 30
"""While a long run goes on, the partitions that it has finished let later runs start after at most this long."""


class BackfillTicks:
    """`BackfillTicks` decides when the daemon ticks, from what has changed since it last looked."""

    def __init__(self, instance: dg.DagsterInstance) -> None:
        self._instance = instance
        self._statuses: Mapping[str, str] = {}  # of the unfinished backfills, by id
        self._run_ids: set[str] = set()  # of their unfinished runs
        self._last_tick = time.monotonic()

    def is_due(self, refresh_definitions: Callable[[], None]) -> bool:
        """Say whether to tick now. Before a backfill's first tick, this calls `refresh_definitions`."""
        statuses = dagster_internals.unfinished_backfills(self._instance)
        if not statuses:
            return False

        # Dagster fails a backfill of partitions that an edit has just added, unless the daemon has heard of them.
        is_any_new = not statuses.keys() <= self._statuses.keys()
        if is_any_new:
            refresh_definitions()

        runs = [run for run in unfinished_runs(self._instance) if run.tags.get(BACKFILL_TAG) in statuses]
        run_ids = {run.run_id for run in runs}
        has_run_ended = not self._run_ids <= run_ids
        is_any_without_runs = statuses.keys() != {run.tags[BACKFILL_TAG] for run in runs}
        is_any_stopping = any(status != "REQUESTED" for status in statuses.values())
        is_overdue = time.monotonic() - self._last_tick >= MOST_SECONDS_BETWEEN_TICKS
        self._statuses = statuses
        self._run_ids = run_ids

        if is_any_new or has_run_ended or is_any_without_runs or is_any_stopping or is_overdue:
            self._last_tick = time.monotonic()
            return True
        return False
