"""The planner decides what Dagster's UI marks as "Unsynced", and gives the reasons.

Dagster's own rules can't: they see no settings, don't pass through several assets, and never call a partitioned asset
unsynced. So its web server asks a `PlannerStaleness` instead.

The *planner* compares an experiment's settings with the store of built partitions, or *artifacts*, and calls each
*fresh* (up to date), *stale* or *missing*. The *home* is the folder that holds the store, and `Reported` records there
which builds Dagster has been told of. A *variant* is one combination of the values that a sweep tries.
"""

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import dagster as dg

from assets.experiment.sweeps import variants_of
from assets.planner.selection import partition_ranges
from assets.planner.status import status_of
from assets.to_dagster import asset_key, partition_key
from pipeline.experiments import load_experiment
from pipeline.orchestration import dagster_internals
from resources.errors import CraftlineError
from resources.home.layout import Home
from resources.tracking.reported import Reported

_ANOTHER_BUILD_IS_SHOWN = "the store has the right artifact, but another build is shown here"


class Unsynced(NamedTuple):
    """An `Unsynced` says why Dagster does not show a partition's up-to-date build."""

    reason: str
    is_stale: bool  # it was built with other settings. If not, it is only missing, unless Dagster shows some build


UnsyncedPartitions = dict[str | None, Unsynced]
"""An asset's partitions that are not up to date. The key None stands for the whole asset."""


class UnsyncedCache:
    """An `UnsyncedCache` plans the experiment again when it is asked, but in at most a quarter of the server's time."""

    def __init__(self, source: str, overrides: Sequence[str], home: Home) -> None:
        self._source = source
        self._overrides = overrides
        self._home = home

        self._lock = threading.Lock()
        self._good_until = 0.0
        self._by_asset: dict[dg.AssetKey, UnsyncedPartitions] = {}
        self._planning_error: CraftlineError | None = None

    def partitions_of(self, key: dg.AssetKey) -> UnsyncedPartitions:
        """Return an asset's unsynced partitions. While the experiment has a mistake, every asset is stale with it."""
        with self._lock:
            if time.monotonic() >= self._good_until:
                self._refresh()
            if self._planning_error:
                return {None: Unsynced(self._planning_error.message, is_stale=True)}
            return self._by_asset.get(key, {})

    def _refresh(self) -> None:
        started = time.monotonic()
        try:
            self._by_asset = self._find_unsynced()
            self._planning_error = None
        except CraftlineError as error:
            self._planning_error = error
        seconds_taken = time.monotonic() - started
        self._good_until = started + max(1, 4 * seconds_taken)

    def _find_unsynced(self) -> dict[dg.AssetKey, UnsyncedPartitions]:
        by_asset: dict[dg.AssetKey, UnsyncedPartitions] = defaultdict(dict)
        for variant in variants_of(load_experiment(self._source, self._overrides)):
            status = status_of(variant, self._home)
            reported = Reported(self._home, variant.name)
            for node, state in status.states.items():
                artifact = status.artifacts.get(node)
                if state.state == "fresh" and artifact and reported.is_in_dagster(artifact):
                    continue
                unsynced = Unsynced(state.reason or _ANOTHER_BUILD_IS_SHOWN, is_stale=state.state == "stale")
                by_asset[asset_key(variant.name, node.asset)][partition_key(*node)] = unsynced
        return by_asset


class PlannerStaleness:
    """A `PlannerStaleness` answers one request to the web server, and looks up each asset only once for it."""

    def __init__(self, cache: UnsyncedCache, instance: dg.DagsterInstance) -> None:
        self._instance = instance
        self._unsynced = functools.cache(cache.partitions_of)
        self._reason_by_partition = functools.cache(self._find_stale_partitions)

    def stale_reasons(self, key: dg.AssetKey, partition: str | None) -> Sequence[str]:
        """Return why a partition is stale. For a whole asset, each reason follows the partitions that it holds for."""
        reason_by_partition = self._reason_by_partition(key)
        if partition is not None:
            reason = reason_by_partition.get(partition) or reason_by_partition.get(None)
            return [reason] if reason else []

        partitions_by_reason: dict[str, list[str]] = {}
        for stale_partition, reason in reason_by_partition.items():
            partitions = partitions_by_reason.setdefault(reason, [])
            if stale_partition:
                partitions.append(stale_partition)
        return [
            f"[{partition_ranges(partitions)}] {reason}" if partitions else reason
            for reason, partitions in partitions_by_reason.items()
        ]

    def is_missing(self, key: dg.AssetKey, partition: str | None) -> bool:
        """Say whether a partition that is not stale has yet to be built."""
        return partition in self._unsynced(key)

    def _find_stale_partitions(self, key: dg.AssetKey) -> dict[str | None, str]:
        """Return the reason for each partition that the planner calls stale, or that shows a wrong build."""
        unsynced = self._unsynced(key)
        shown_in_dagster: set[str | None] = set()
        if not all(entry.is_stale for entry in unsynced.values()):
            shown_in_dagster.update(dagster_internals.materialised_partitions(self._instance, key))
            if self._instance.get_latest_materialization_event(key):
                shown_in_dagster.add(None)

        return {
            partition: entry.reason
            for partition, entry in unsynced.items()
            if entry.is_stale or partition in shown_in_dagster
        }
