"""The home's Dagster instance, which the command line and the UI share."""

from pathlib import Path

import dagster as dg
from filelock import FileLock

from resources.files import write_atomically
from resources.home import Home
from resources.processes import has_died

PROCESS_TAG = "craftline/process"

_SETTINGS = """\
# Written once by Craftline. Your edits are kept.
telemetry:
  enabled: false
nux:
  enabled: false
concurrency:
  runs:
    # One step already uses the whole machine.
    tag_concurrency_limits:
      - {key: dagster/backfill, limit: 1}
"""


def prepare_dagster_home(home: Home) -> Path:
    """The folder to give Dagster as `DAGSTER_HOME`."""
    if not (settings := home.dagster / "dagster.yaml").exists():
        write_atomically(settings, _SETTINGS.encode())
    return home.dagster


def open_instance(home: Home) -> dg.DagsterInstance:
    """For a run in this process. Output is not captured, since that would take the terminal from progress bars."""
    no_capture = {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}
    folder = prepare_dagster_home(home)
    with FileLock(folder / "lock"):  # processes race to create the databases
        instance = dg.DagsterInstance.local_temp(str(folder), overrides={"compute_logs": no_capture})
        _close_abandoned_runs(instance)
    return instance


def _close_abandoned_runs(instance: dg.DagsterInstance) -> None:
    """A killed run can't report its own end, and would look busy for ever."""
    unfinished = [dg.DagsterRunStatus.NOT_STARTED, dg.DagsterRunStatus.STARTED]
    for run in instance.get_runs(dg.RunsFilter(statuses=unfinished)):
        if has_died(run.tags.get(PROCESS_TAG, "")):
            instance.report_run_failed(run, "The process ended before the run did.")
