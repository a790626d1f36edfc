"""A home has one Dagster instance, which holds the history that the command line and the UI share.

Run as a script, this prints the `.env` that points a plain `dagster dev` at the home. `make setup` saves that.

The *home* is Craftline's data folder. The *whole-graph job* is the Dagster job that builds all that an experiment
lacks.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dagster as dg
import yaml
from filelock import FileLock

from pipeline.orchestration import dagster_internals
from resources.files import write_atomically
from resources.home.layout import Home
from resources.runtime.processes import has_died
from resources.tracking.writer_lease import WriterLease

PROCESS_TAG = "craftline/process"
"""The tag that names the process of a run, as `pid@host`."""
EXPERIMENT_TAG = "craftline/experiment"
"""The tag that names the experiment of a run of the whole-graph job."""
RELABEL_TAG = "craftline/relabel"
"""The tag of runs that the schedule or the sensor started. An experiment has one such run at a time."""

_FINISHED = (dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED)
UNFINISHED = [status for status in dg.DagsterRunStatus if status not in _FINISHED]
"""The statuses of a run that is queued or going."""
_DEFAULT_SETTINGS = f"""\
# Written once by Craftline. Your edits are kept.
telemetry:
  enabled: false
nux:
  enabled: false
concurrency:
  # For a plain `dagster dev`, where each run has workers of its own, which fill the machine.
  pools:
    granularity: run
    default_limit: 1
  runs:
    max_concurrent_runs: 16
    tag_concurrency_limits:
      - key: {RELABEL_TAG}
        value:
          applyLimitPerUniqueValue: true
        limit: 1
"""


def prepare_dagster_home(home: Home) -> Path:
    """Return the folder to give Dagster as `DAGSTER_HOME`, after writing its `dagster.yaml` if it has none."""
    settings_file = home.dagster / "dagster.yaml"
    if not settings_file.exists():
        write_atomically(settings_file, _DEFAULT_SETTINGS.encode())
    return home.url_safe_root / home.dagster.name


def _read_settings(home: Home) -> dict[str, Any]:
    return yaml.safe_load((prepare_dagster_home(home) / "dagster.yaml").read_bytes()) or {}


def lease_for_dagster(home: Home) -> WriterLease | None:
    """Take the lease that keeps other machines from Dagster's SQLite files. A database server needs none."""
    storage = _read_settings(home).get("storage") or ()
    if "postgres" in storage or "mysql" in storage:
        return None
    return WriterLease(home)


@contextmanager
def open_instance(home: Home) -> Iterator[dg.DagsterInstance]:
    """Open the home's instance for use in this process, and mark the runs whose process has died as failed."""
    folder = prepare_dagster_home(home)
    # Capturing a run's output would take the terminal from its progress bars.
    overrides = {"compute_logs": dagster_internals.no_log_capture_setting()}
    with ExitStack() as stack:
        lease = lease_for_dagster(home)
        if lease:
            stack.callback(lease.close)

        with FileLock(folder / "lock"):  # processes race to create the databases
            instance = stack.enter_context(dg.DagsterInstance.local_temp(str(folder), overrides=overrides))
            close_abandoned_runs(instance)
        yield instance


def ui_instance(home: Home, launcher: type) -> dg.DagsterInstance:
    """Return the home's instance for the UI's server and daemon.

    Its runs are started by `launcher` within a second, unless the home's own settings say how they start.
    """
    settings = _read_settings(home)
    overrides: dict[str, Any] = {}
    if "run_launcher" not in settings:
        overrides["run_launcher"] = {"module": launcher.__module__, "class": launcher.__name__}
    if "run_coordinator" not in settings and "run_queue" not in settings:
        config = {"dequeue_interval_seconds": 1}
        overrides["run_coordinator"] = {"module": "dagster", "class": "QueuedRunCoordinator", "config": config}
    if "backfills" not in settings:  # with threads, a tick is dropped if it comes while the last is still going
        overrides["backfills"] = {"use_threads": False}
    if "freshness" not in settings:  # no asset has a freshness policy, and the daemon would store that for each one
        overrides["freshness"] = {"enabled": False}
    return dg.DagsterInstance.local_temp(str(prepare_dagster_home(home)), overrides)


def latest_run(instance: dg.DagsterInstance, runs_filter: dg.RunsFilter) -> dg.DagsterRun | None:
    """Return the newest run that matches the filter, if there is one."""
    records = instance.get_run_records(runs_filter, limit=1)
    return records[0].dagster_run if records else None


def find_runs(instance: dg.DagsterInstance, runs_filter: dg.RunsFilter) -> list[dg.DagsterRun]:
    """Return every run that matches the filter, the newest first."""
    return [record.dagster_run for record in instance.get_run_records(runs_filter)]


def unfinished_run(instance: dg.DagsterInstance, experiment: str) -> dg.DagsterRun | None:
    """Return a run of the experiment's whole-graph job that is queued or going, wherever it was started."""
    close_abandoned_runs(instance)
    return latest_run(instance, dg.RunsFilter(statuses=UNFINISHED, tags={EXPERIMENT_TAG: experiment}))


def close_abandoned_runs(instance: dg.DagsterInstance) -> bool:
    """Mark the runs whose process has died as failed, and say whether there were any.

    A killed run can't report its own end, and would look busy for ever.
    """
    statuses = [status for status in UNFINISHED if status is not dg.DagsterRunStatus.QUEUED]
    runs = find_runs(instance, dg.RunsFilter(statuses=statuses))
    abandoned = [run for run in runs if _is_abandoned(run, instance)]

    for run in abandoned:
        reread = instance.get_run_by_id(run.run_id)  # it may have ended just then
        if reread and not reread.is_finished:
            dagster_internals.mark_run_failed(instance, reread, "The process ended before the run did.")
    return bool(abandoned)


def _is_abandoned(run: dg.DagsterRun, instance: dg.DagsterInstance) -> bool:
    process = run.tags.get(PROCESS_TAG)
    # Until a re-execution is launched, it has the tags of the run that it repeats.
    parent = instance.get_run_by_id(run.parent_run_id) if run.parent_run_id else None
    is_parents_process = parent is not None and parent.tags.get(PROCESS_TAG) == process
    if process and not is_parents_process:
        return has_died(process)

    # With Dagster's own launcher it may not have named its process, so the code server that started it must do.
    socket = dagster_internals.code_server_socket(run)
    if not socket:
        return False
    return not Path(socket).exists()


def _print_dot_env() -> None:
    home = Home.at()
    for name, path in {"CRAFTLINE_HOME": home.root, "DAGSTER_HOME": prepare_dagster_home(home)}.items():
        print(f"{name}={json.dumps(str(path), ensure_ascii=False)}")


if __name__ == "__main__":
    _print_dot_env()
