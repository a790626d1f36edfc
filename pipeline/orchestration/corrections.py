"""What Dagster shows and what Craftline has told it can come apart, and they are brought together again here.

Dagster turns red all that a failed run had planned, though only a part of it failed. And it loses a build that it was
told of when the asset is wiped, or when a later run dies. The store still has that build, so no step would report it.

A *step* builds one partition of an asset. `Reported` records in the *home*, which is Craftline's data folder, the steps
whose builds Dagster has been told of. A run tells it of the others.
"""

import functools
from collections import defaultdict
from collections.abc import Collection

import dagster as dg

from assets.to_dagster import asset_key, partition_key
from pipeline.orchestration import dagster_internals
from resources.home.layout import Home
from resources.store.manifest import split_step_name
from resources.tracking.reported import Reported

_FAILED_RUNS_AT_ONCE = 100


def withdraw_unreached(
    instance: dg.DagsterInstance, run_id: str, reached: Collection[tuple[dg.AssetKey, str | None]]
) -> None:
    """As a run ends, leave as they were the checks that it never got to, and the partitions that are not `reached`."""
    for key, partition in dagster_internals.planned_partitions(instance, run_id):
        if (key, partition) not in reached:
            dagster_internals.withdraw_planned(instance, key, partition)
    _restore_unreached_checks(instance, run_id)


def _restore_unreached_checks(instance: dg.DagsterInstance, run_id: str) -> None:
    for check, earlier_result in dagster_internals.unreached_checks(instance, run_id).items():
        if earlier_result:
            instance.report_runless_asset_event(earlier_result)
        else:
            dagster_internals.report_check_skipped(instance, check)


def forget_lost_builds(instance: dg.DagsterInstance, home: Home, experiment: str) -> None:
    """Have the next run report each of the experiment's builds that Dagster now lacks, or shows as failed."""
    reported = Reported(home, experiment)
    names_by_asset: dict[str, dict[str | None, str]] = defaultdict(dict)  # and then by Dagster's partition
    for name in reported.names_in_dagster:
        asset, partition = split_step_name(name)
        names_by_asset[asset][partition_key(asset, partition)] = name

    for asset, names in names_by_asset.items():
        shown = _partitions_shown_as_built(instance, asset_key(experiment, asset))
        for dagster_partition in names.keys() - shown:
            reported.forget(names[dagster_partition])


def _partitions_shown_as_built(instance: dg.DagsterInstance, key: dg.AssetKey) -> set[str | None]:
    """Return an asset's partitions that are materialised and not red. None stands for an asset without partitions."""
    if instance.get_latest_materialization_event(key) is None:
        return set()

    @functools.cache
    def has_failed(run_id: str) -> bool:
        run = instance.get_run_by_id(run_id)
        return run is not None and run.status is dg.DagsterRunStatus.FAILURE

    unfulfilled = dagster_internals.unfulfilled_runs(instance, key)
    failed = {partition for partition, run_id in unfulfilled.items() if has_failed(run_id)}
    return {None, *dagster_internals.materialised_partitions(instance, key)} - failed


class LossWatcher:
    """A `LossWatcher` notices wipes and failed runs while the UI is up.

    `craftline run` can't ask Dagster what it has lost, since a run with nothing to do never imports it.
    """

    def __init__(self, instance: dg.DagsterInstance, home: Home) -> None:
        self._instance = instance
        self._home = home
        self._wipes_cursor: str | None = None
        self._last_failure_id: int | None = None

    def catch_up(self) -> None:
        """Forget the lost builds of each experiment that has had a wipe or a failed run since the last call."""
        keys, wipes_cursor = dagster_internals.wiped_assets(self._instance, self._wipes_cursor)

        new_failures = dg.RunStatusChangeRecordsFilter(
            dg.DagsterEventType.RUN_FAILURE, after_storage_id=self._last_failure_id
        )
        failures = self._instance.fetch_run_status_changes(new_failures, _FAILED_RUNS_AT_ONCE, ascending=True).records
        for failure in failures:
            run = self._instance.get_run_by_id(failure.run_id)
            if run and run.asset_selection:  # a run of the job has itself forgotten each step that it began
                keys += run.asset_selection
                _restore_unreached_checks(self._instance, run.run_id)  # in case it died

        for experiment in {key.path[0] for key in keys}.intersection(self._home.experiments()):
            forget_lost_builds(self._instance, self._home, experiment)

        self._wipes_cursor = wipes_cursor
        if failures:
            self._last_failure_id = failures[-1].storage_id
