"""The planner's judgement, as Dagster's own "Unsynced".

Dagster's rules can't give it: they see no settings, don't pass through several assets, and never call a partitioned
asset unsynced. So its web server asks the planner instead, through classes that Dagster does not export.
"""

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import dagster as dg
from dagster._core.definitions.data_version import (
    CachingStaleStatusResolver,
    StaleCause,
    StaleCauseCategory,
    StaleStatus,
)
from dagster._core.workspace.context import WorkspaceProcessContext, WorkspaceRequestContext

from assets.experiment.sweeps import variants_of
from assets.planner.selection import partition_ranges
from assets.planner.status import status_of
from assets.to_dagster import asset_key, partition_key
from pipeline.experiments import load_experiment
from resources.errors import CraftlineError
from resources.home.layout import Home
from resources.tracking.reported import Reported

NOT_SHOWN = "the store has the right artifact, but another build is shown here"


class Unsynced(NamedTuple):
    reason: str
    was_built: bool  # with other settings. If not, it is only missing, unless Dagster shows a build


Judgement = dict[dg.AssetKey, dict[str | None, Unsynced]]
"""By partition, with those that are up to date left out."""


class Judge:
    """It reads the file and the store again when asked, but takes no more than a quarter of the server's time."""

    def __init__(self, source: str, overrides: Sequence[str], home: Home) -> None:
        self._source, self._overrides, self._home = source, overrides, home
        self._lock, self._good_until = threading.Lock(), 0.0
        self._judgement: Judgement | CraftlineError = {}

    def of(self, key: dg.AssetKey) -> dict[str | None, Unsynced]:
        with self._lock:
            if (began := time.monotonic()) >= self._good_until:
                try:
                    self._judgement = self._judge()
                except CraftlineError as error:
                    self._judgement = error
                self._good_until = began + max(1, 4 * (time.monotonic() - began))
            if isinstance(self._judgement, CraftlineError):
                return {None: Unsynced(self._judgement.message, was_built=True)}
            return self._judgement.get(key, {})

    def _judge(self) -> Judgement:
        judgement: Judgement = defaultdict(dict)
        for variant in variants_of(load_experiment(self._source, self._overrides)):
            status, reported = status_of(variant, self._home), Reported(self._home, variant.name)
            for node, state in status.states.items():
                artifact = status.present.get(node)
                if state.state != "fresh" or not artifact or not reported.is_in_dagster(artifact):
                    unsynced = Unsynced(state.reason or NOT_SHOWN, was_built=state.state == "stale")
                    judgement[asset_key(variant.name, node.asset)][partition_key(*node)] = unsynced
        return judgement


class _Resolver(CachingStaleStatusResolver):
    """Lives for one request."""

    def __init__(self, judge: Judge, request: WorkspaceRequestContext) -> None:
        super().__init__(request.instance, lambda: request.asset_graph, request)
        self._unsynced, self._stale = functools.cache(judge.of), functools.cache(self._find_stale)

    def get_status(self, key: dg.AssetKey, partition_key: str | None = None) -> StaleStatus:
        if self.get_stale_causes(key, partition_key):
            return StaleStatus.STALE
        return StaleStatus.MISSING if partition_key in self._unsynced(key) else StaleStatus.FRESH

    def get_stale_causes(self, key: dg.AssetKey, partition_key: str | None = None) -> Sequence[StaleCause]:
        """For a whole asset, one for each reason, after the partitions that it holds for."""
        stale = self._stale(key)
        if partition_key is not None:
            reason = stale.get(partition_key) or stale.get(None)
            return [StaleCause(key, StaleCauseCategory.DATA, reason)] if reason else []
        by_reason: dict[str, list[str]] = defaultdict(list)
        for partition, reason in stale.items():
            by_reason[reason] += [partition] if partition else []
        texts = (f"[{partition_ranges(own)}] {reason}" if own else reason for reason, own in by_reason.items())
        return [StaleCause(key, StaleCauseCategory.DATA, text) for text in texts]

    get_stale_root_causes = get_stale_causes

    def _find_stale(self, key: dg.AssetKey) -> dict[str | None, str]:
        unsynced, shown = self._unsynced(key), set[str | None]()
        if not all(own.was_built for own in unsynced.values()):
            shown |= self._instance.get_materialized_partitions(key)
            shown |= {None} if self._instance.get_latest_materialization_event(key) else set()
        return {partition: own.reason for partition, own in unsynced.items() if own.was_built or partition in shown}


class JudgedWorkspace(WorkspaceProcessContext):
    def __init__(self, judge: Judge, *arguments: Any) -> None:
        self._judge = judge
        super().__init__(*arguments)

    def create_request_context(self, source: object | None = None) -> WorkspaceRequestContext:
        request = super().create_request_context(source)
        request.stale_status_loader = _Resolver(self._judge, request)
        return request
