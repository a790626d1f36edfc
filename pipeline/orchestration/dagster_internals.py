"""Every use that Craftline makes of Dagster's internals is here, each with the reason that no public way will do.

Any release of Dagster may move them, so Dagster is pinned to one minor version. The tables below name all that is
reached, and each process checks its table as it starts. To move to a new Dagster, mend this file, change
`SUPPORTED_VERSIONS` and the pin, and run `tests/pipeline/orchestration/`, which presses the real UI's buttons.

Internals are imported inside the functions that use them. So a missing one is reported by the check, and
`craftline run` doesn't wait for the web server's and the daemon's modules to load.

The *whole-graph job* is Craftline's job of ops, which builds all that an experiment lacks.
"""

import json
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import TYPE_CHECKING, Any, Protocol

import dagster as dg

from resources.errors import CraftlineError

if TYPE_CHECKING:
    from starlette.applications import Starlette

SUPPORTED_VERSIONS = ">=1.13.28,<1.14"

_EVENT_LOG = "dagster._core.storage.event_log.base:EventLogStorage"
_NO_RUN = ""  # the run id and the job's name of an event that belongs to no run

# Each is `module:name`. The methods of `DagsterInstance` are those that Dagster does not mark as public.
USED_BY_RUNS = (
    "dagster:DagsterEvent.build_asset_materialization_planned_event",
    "dagster:DagsterInstance.add_run_tags",
    "dagster:DagsterInstance.all_logs",
    "dagster:DagsterInstance.get_backfill",
    "dagster:DagsterInstance.get_latest_planned_materialization_info",
    "dagster:DagsterInstance.get_materialized_partitions",
    "dagster:DagsterInstance.get_records_for_run",
    "dagster:DagsterInstance.report_dagster_event",
    "dagster:DagsterInstance.report_run_failed",
    "dagster:OpExecutionContext.op_handle",
    "dagster._core.definitions.asset_checks.asset_check_evaluation:AssetCheckEvaluationPlanned",
    "dagster._core.definitions.asset_checks.asset_check_evaluation:AssetCheckEvaluationTargetMaterializationData",
    "dagster._core.definitions.source_asset:SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION",
    "dagster._core.errors:DagsterDefinitionChangedDeserializationError",
    "dagster._core.events:AssetMaterializationPlannedData",
    "dagster._core.execution.backfill:PartitionBackfill.get_asset_backfill_data",
    f"{_EVENT_LOG}.get_asset_check_execution_history",
    f"{_EVENT_LOG}.get_latest_asset_partition_materialization_attempts_without_materializations",
    "dagster._core.storage.noop_compute_log_manager:NoOpComputeLogManager",
    "dagster._core.storage.tags:GRPC_INFO_TAG",
)
USED_BY_THE_DAEMON = (
    "dagster:DagsterInstance.get_backfills",
    "dagster:DagsterInstance.get_ref",
    "dagster:DagsterInstance.report_run_canceling",
    "dagster:DefaultRunLauncher._instance",
    "dagster._core.execution.backfill:BulkActionsFilter",
    "dagster._core.execution.backfill:BulkActionStatus.FAILING",
    "dagster._core.launcher.base:LaunchRunContext.job_code_origin",
    "dagster._core.workspace.context:WorkspaceProcessContext.code_location_names",
    "dagster._core.workspace.context:WorkspaceProcessContext.refresh_code_location",
    "dagster._daemon.backfill:execute_backfill_iteration",
    "dagster._daemon.controller:DEFAULT_DAEMON_INTERVAL_SECONDS",
    "dagster._grpc.types:ExecuteRunArgs.get_command_args",
)
USED_BY_THE_WEB_SERVER = (
    *USED_BY_THE_DAEMON,  # since it has a run launcher too
    "dagster._core.definitions.data_version:CachingStaleStatusResolver.get_stale_causes",
    "dagster._core.definitions.data_version:CachingStaleStatusResolver.get_stale_root_causes",
    "dagster._core.definitions.data_version:CachingStaleStatusResolver.get_status",
    "dagster._core.definitions.data_version:StaleCause",
    "dagster._core.definitions.data_version:StaleCauseCategory.DATA",
    "dagster._core.definitions.data_version:StaleStatus",
    "dagster._core.workspace.context:WorkspaceProcessContext.create_request_context",
    "dagster._core.workspace.context:WorkspaceRequestContext.asset_graph",
    "dagster._core.workspace.context:WorkspaceRequestContext.stale_status_loader",
    "dagster._core.workspace.load_target:WorkspaceFileTarget",
    "dagster_webserver.app:create_app_from_workspace_process_context",
)

MODULES_TO_PRELOAD = ("dagster._cli", "dagster._core.storage.sqlite_storage")
"""Each run needs the `dagster` command and its storage. They are slow, so the launcher loads them once, if it can."""


def require(internals: Iterable[str]) -> None:
    """Raise a `CraftlineError` unless the installed Dagster has each of these `module:name`s."""
    for reference in internals:
        try:
            pkgutil.resolve_name(reference)
        except (ImportError, AttributeError) as error:
            raise CraftlineError(
                f"Dagster {dg.__version__} has no {reference.replace(':', '.')}, which Craftline needs. "
                f"Craftline supports Dagster {SUPPORTED_VERSIONS}. Install that: "
                f"pip install 'dagster{SUPPORTED_VERSIONS}' 'dagster-webserver{SUPPORTED_VERSIONS}'"
            ) from error


def report_planned(context: dg.OpExecutionContext, key: dg.AssetKey, partition: str | None) -> None:
    """Say that this run will build a partition, which then shows as materialising, and as failed if it never comes.

    Dagster says so itself only for an asset job, and the whole-graph job is not one.
    """
    from dagster._core.events import AssetMaterializationPlannedData

    planned = AssetMaterializationPlannedData(key, partition)
    event = dg.DagsterEvent.build_asset_materialization_planned_event(context.job_name, str(context.op_handle), planned)
    context.instance.report_dagster_event(event, context.run.run_id)


def planned_partitions(instance: dg.DagsterInstance, run_id: str) -> list[tuple[dg.AssetKey, str | None]]:
    """Return each asset and partition that a run has said it will build.

    For a re-execution, that is only a part of the run's selection.
    """
    planned = []
    for entry in instance.all_logs(run_id, dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED):
        event = entry.get_dagster_event().asset_materialization_planned_data
        planned.append((event.asset_key, event.partition))
    return list(dict.fromkeys(planned))


def withdraw_planned(instance: dg.DagsterInstance, key: dg.AssetKey, partition: str | None) -> None:
    """Take back a run's word that it will build a partition, so that the run's failure won't turn that red.

    Dagster goes by the run of the latest such word, and this one has no run.
    """
    from dagster._core.events import AssetMaterializationPlannedData

    planned = AssetMaterializationPlannedData(key, partition)
    _report_without_run(instance, dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED, planned)


def report_check_skipped(instance: dg.DagsterInstance, check: dg.AssetCheckKey) -> None:
    """Have a check show as not run. Dagster turns red each check that a failed run has planned and not reached."""
    from dagster._core.definitions.asset_checks.asset_check_evaluation import AssetCheckEvaluationPlanned

    planned = AssetCheckEvaluationPlanned(asset_key=check.asset_key, check_name=check.name)
    _report_without_run(instance, dg.DagsterEventType.ASSET_CHECK_EVALUATION_PLANNED, planned)


def _report_without_run(instance: dg.DagsterInstance, event_type: dg.DagsterEventType, content: Any) -> None:
    event = dg.DagsterEvent(event_type.value, job_name=_NO_RUN, event_specific_data=content)
    instance.report_dagster_event(event, _NO_RUN)


def unreached_checks(
    instance: dg.DagsterInstance, run_id: str
) -> dict[dg.AssetCheckKey, dg.AssetCheckEvaluation | None]:
    """Return the checks that still wait for this run, each with the result that it showed before, if it had one."""
    earlier_results = {}
    for entry in instance.all_logs(run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION_PLANNED):
        check = entry.get_dagster_event().asset_check_planned_data.asset_check_key
        executions = instance.event_log_storage.get_asset_check_execution_history(check, limit=2)
        if not executions or executions[0].run_id != run_id or executions[0].status.name != "PLANNED":
            continue
        had_result = len(executions) == 2 and executions[1].status.name != "PLANNED"
        earlier_results[check] = executions[1].evaluation if had_result else None
    return earlier_results


def result_without_materialisations() -> dg.MaterializeResult[None]:
    """Return the result that ends an asset's step, when the step has reported each partition as it was built.

    With any other result, Dagster would report every partition again, and all with one data version.
    """
    from dagster._core.definitions.source_asset import SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION

    return dg.MaterializeResult(metadata={SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION: True})


def check_target(materialisation: dg.EventLogRecord) -> Any:
    """Return what an `AssetCheckEvaluation` takes to point at a materialisation. Dagster doesn't export its class."""
    from dagster._core.definitions.asset_checks.asset_check_evaluation import (
        AssetCheckEvaluationTargetMaterializationData,
    )

    return AssetCheckEvaluationTargetMaterializationData(
        storage_id=materialisation.storage_id, run_id=materialisation.run_id, timestamp=materialisation.timestamp
    )


def no_log_capture_setting() -> dict[str, str]:
    """Return the value of an instance's `compute_logs` that leaves stdout and stderr alone."""
    return {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}


def tag_run(instance: dg.DagsterInstance, run_id: str, tags: dict[str, str]) -> None:
    """Add tags to a run that exists already."""
    instance.add_run_tags(run_id, tags)


def mark_run_failed(instance: dg.DagsterInstance, run: dg.DagsterRun, message: str) -> None:
    """End a run as failed, from outside it."""
    instance.report_run_failed(run, message)


def mark_run_cancelling(instance: dg.DagsterInstance, run: dg.DagsterRun) -> None:
    """Record that a run has been asked to stop."""
    instance.report_run_canceling(run)


def assets_of_backfill(instance: dg.DagsterInstance, backfill_id: str) -> Sequence[dg.AssetKey]:
    """Return the assets that a backfill covers in all its runs, or none if there is no such backfill."""
    backfill = instance.get_backfill(backfill_id)
    if backfill is None:
        return ()
    return backfill.asset_selection or ()


def partitions_of_backfill(context: dg.AssetExecutionContext, backfill_id: str) -> list[tuple[dg.AssetKey, str | None]]:
    """Return each asset and partition that a backfill was asked for, or none if the graph no longer has them."""
    from dagster._core.errors import DagsterDefinitionChangedDeserializationError

    backfill = context.instance.get_backfill(backfill_id)
    if backfill is None:
        return []
    try:
        chosen = backfill.get_asset_backfill_data(context.repository_def.asset_graph).target_subset
    except DagsterDefinitionChangedDeserializationError:
        return []
    return [(entry.asset_key, entry.partition_key) for entry in chosen.iterate_asset_partitions()]


def is_backfill_going(instance: dg.DagsterInstance, backfill_id: str) -> bool:
    """Say whether a backfill may yet start more runs."""
    backfill = instance.get_backfill(backfill_id)
    return backfill is not None and backfill.status.name == "REQUESTED"


def is_backfill_cancelled(instance: dg.DagsterInstance, backfill_id: str) -> bool:
    """Say whether the user has cancelled a backfill."""
    backfill = instance.get_backfill(backfill_id)
    return backfill is not None and backfill.status.name in ("CANCELING", "CANCELED")


def unfinished_backfills(instance: dg.DagsterInstance) -> dict[str, str]:
    """Return the status of each backfill that the daemon still has to see to, by its id."""
    from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus

    statuses = [BulkActionStatus.REQUESTED, BulkActionStatus.CANCELING, BulkActionStatus.FAILING]
    backfills = instance.get_backfills(BulkActionsFilter(statuses=statuses))
    return {backfill.backfill_id: backfill.status.name for backfill in backfills}


def wiped_assets(instance: dg.DagsterInstance, cursor: str | None) -> tuple[list[dg.AssetKey], str]:
    """Return the assets that have been wiped since `cursor`, and the next cursor."""
    found = instance.get_records_for_run(_NO_RUN, cursor, dg.DagsterEventType.ASSET_WIPED)
    keys = [record.event_log_entry.get_dagster_event().asset_wiped_data.asset_key for record in found.records]
    return keys, found.cursor


def unfulfilled_runs(instance: dg.DagsterInstance, key: dg.AssetKey) -> dict[str | None, str]:
    """Return the id of the last run to plan each partition, for those that have not been materialised since.

    The key None stands for an asset without partitions. The public `get_status_by_partition` needs the asset's
    definition, which another experiment's UI may hold.
    """
    planned = instance.get_latest_planned_materialization_info(key)
    if planned is None:
        return {}

    attempts = instance.event_log_storage.get_latest_asset_partition_materialization_attempts_without_materializations
    run_ids: dict[str | None, str] = {partition: run_id for partition, (run_id, _) in attempts(key).items()}
    latest = instance.fetch_materializations(key, limit=1).records
    if not latest or latest[0].storage_id < planned.storage_id:
        run_ids[None] = planned.run_id
    return run_ids


def materialised_partitions(instance: dg.DagsterInstance, key: dg.AssetKey) -> set[str]:
    """Return the asset's partitions that have ever been materialised.

    The public `get_status_by_partition` would leave out one whose latest run failed or is still going.
    """
    return instance.get_materialized_partitions(key)


def code_server_socket(run: dg.DagsterRun) -> str | None:
    """Return the socket of the code server that started a run, if Dagster's own launcher had one start it."""
    from dagster._core.storage.tags import GRPC_INFO_TAG

    return json.loads(run.tags.get(GRPC_INFO_TAG, "{}")).get("socket")


def instance_of(launcher: dg.DefaultRunLauncher) -> dg.DagsterInstance:
    """Return the instance that a run launcher belongs to."""
    return launcher._instance


def arguments_to_execute(launch_context: Any, instance: dg.DagsterInstance) -> Sequence[str]:
    """Return the arguments with which the `dagster` command executes the run that a launcher has been given.

    Every launcher outside Dagster's core gets them in this way.
    """
    from dagster._grpc.types import ExecuteRunArgs

    run_id = launch_context.dagster_run.run_id
    command = ExecuteRunArgs(launch_context.job_code_origin, run_id, instance.get_ref()).get_command_args()
    return command[command.index("api") :]


def call_command(name: str, arguments: Sequence[str]) -> None:
    """Run one of Dagster's commands in this process. It need not be on the PATH."""
    sys.argv[:] = [name, *arguments]
    command = metadata.entry_points(group="console_scripts")[name].load()
    command()


def pace_backfills(is_due: Callable[[Callable[[], None]], bool], seconds_between_looks: float) -> None:
    """Have this process's daemon tick its backfills only when `is_due` says so, and ask that at the given interval.

    `is_due` is given a function that fetches the newest definitions. Dagster has no setting for when it ticks.
    """
    from dagster._daemon import backfill, controller

    tick = backfill.execute_backfill_iteration

    def tick_if_due(workspace: Any, *arguments: Any, **options: Any) -> Iterator[Any]:
        def refresh_definitions() -> None:
            for name in workspace.code_location_names:
                workspace.refresh_code_location(name)

        if is_due(refresh_definitions):
            yield from tick(workspace, *arguments, **options)

    vars(backfill).update(execute_backfill_iteration=tick_if_due)
    vars(controller).update(DEFAULT_DAEMON_INTERVAL_SECONDS=seconds_between_looks)


def run_daemon(instance: dg.DagsterInstance, workspace_file: str) -> None:
    """Run Dagster's daemon on this instance, in this process, until it is stopped."""
    # This hidden option is the only way to give the daemon settings that are not in dagster.yaml.
    instance_option = ["--instance-ref", dg.serialize_value(instance.get_ref())]
    call_command("dagster-daemon", ["run", "--workspace", workspace_file, *instance_option])


class Staleness(Protocol):
    """A `Staleness` answers the UI's questions about what is unsynced, for the length of one request."""

    def stale_reasons(self, key: dg.AssetKey, partition: str | None) -> Sequence[str]:
        """Return why a partition, or with None the whole asset, is stale. The list is empty if it is not."""

    def is_missing(self, key: dg.AssetKey, partition: str | None) -> bool:
        """Say whether a partition that is not stale has yet to be built."""


@contextmanager
def web_app(
    instance: dg.DagsterInstance, workspace_file: str, new_staleness: Callable[[], Staleness], poll_milliseconds: int
) -> Iterator["Starlette"]:
    """Yield Dagster's UI as an app for another server to serve. Each request asks a `new_staleness()` what is unsynced.

    The public way in, `dagster-webserver`, opens a TCP port that no login can guard, and has its own idea of staleness.
    """
    from dagster._core.workspace.context import WorkspaceProcessContext, WorkspaceRequestContext
    from dagster._core.workspace.load_target import WorkspaceFileTarget
    from dagster_webserver.app import create_app_from_workspace_process_context

    resolver_class = _define_stale_status_resolver()

    class Workspace(WorkspaceProcessContext):
        def create_request_context(self, source: object | None = None) -> WorkspaceRequestContext:
            request = super().create_request_context(source)
            request.stale_status_loader = resolver_class(new_staleness(), request)
            return request

    with Workspace(instance, WorkspaceFileTarget([workspace_file]), dg.__version__) as workspace:
        yield create_app_from_workspace_process_context(workspace, live_data_poll_rate=poll_milliseconds)


def _define_stale_status_resolver() -> type:
    """Return a subclass of what the web server asks about staleness, which passes the questions to a `Staleness`."""
    from dagster._core.definitions.data_version import (
        CachingStaleStatusResolver,
        StaleCause,
        StaleCauseCategory,
        StaleStatus,
    )
    from dagster._core.workspace.context import WorkspaceRequestContext

    class Resolver(CachingStaleStatusResolver):
        def __init__(self, staleness: Staleness, request: WorkspaceRequestContext) -> None:
            super().__init__(request.instance, lambda: request.asset_graph, request)
            self._staleness = staleness

        def get_status(self, key: dg.AssetKey, partition_key: str | None = None) -> StaleStatus:
            if self._staleness.stale_reasons(key, partition_key):
                return StaleStatus.STALE
            if self._staleness.is_missing(key, partition_key):
                return StaleStatus.MISSING
            return StaleStatus.FRESH

        def get_stale_causes(self, key: dg.AssetKey, partition_key: str | None = None) -> Sequence[StaleCause]:
            reasons = self._staleness.stale_reasons(key, partition_key)
            return [StaleCause(key, StaleCauseCategory.DATA, reason) for reason in reasons]

        get_stale_root_causes = get_stale_causes

    return Resolver


# Every process that uses Dagster imports this module, and so fails here, before any work.
require(USED_BY_RUNS)
