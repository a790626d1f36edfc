"""The home's Dagster instance, which the command line and the UI share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dagster as dg
import yaml
from filelock import FileLock

from resources.files import write_atomically
from resources.home.layout import Home
from resources.runtime.processes import has_died
from resources.tracking.writer_lease import WriterLease

PROCESS_TAG = "craftline/process"
EXPERIMENT_TAG = "craftline/experiment"
RELABEL_TAG = "craftline/relabel"
THIS_MACHINE = "this_machine"
"""The pool of assets that are built by their run's own process."""

_SETTINGS = f"""\
# Written once by Craftline. Your edits are kept.
telemetry:
  enabled: false
nux:
  enabled: false
concurrency:
  # One step already uses the whole machine. Assets that run as jobs are in no pool.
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
    """The folder to give Dagster as `DAGSTER_HOME`."""
    if not (settings := home.dagster / "dagster.yaml").exists():
        write_atomically(settings, _SETTINGS.encode())
    return home.url_safe / home.dagster.name


def lease_for_dagster(home: Home) -> WriterLease | None:
    """None if its settings name a database server."""
    settings = yaml.safe_load((prepare_dagster_home(home) / "dagster.yaml").read_bytes()) or {}
    return None if {"postgres", "mysql"} & set(settings.get("storage") or ()) else WriterLease(home)


@contextmanager
def open_instance(home: Home) -> Iterator[dg.DagsterInstance]:
    """For a run in this process. Output is not captured, since that would take the terminal from progress bars."""
    with dg.DagsterInstance.ephemeral() as ephemeral:  # it captures nothing, by a class that Dagster doesn't export
        log_manager = type(ephemeral.compute_log_manager)
    no_capture = {"module": log_manager.__module__, "class": log_manager.__name__}
    folder = prepare_dagster_home(home)
    with ExitStack() as stack:
        if lease := lease_for_dagster(home):
            stack.callback(lease.close)
        with FileLock(folder / "lock"):  # processes race to create the databases
            instance = dg.DagsterInstance.local_temp(str(folder), overrides={"compute_logs": no_capture})
            _close_abandoned_runs(stack.enter_context(instance))
        yield instance


def unfinished_run(instance: dg.DagsterInstance, experiment: str) -> dg.DagsterRun | None:
    """A run of the experiment's whole-graph job, from anywhere, that is queued or going."""
    _close_abandoned_runs(instance)
    statuses = [status for status in dg.DagsterRunStatus if status.value not in ("SUCCESS", "FAILURE", "CANCELED")]
    return next(
        iter(instance.get_runs(dg.RunsFilter(statuses=statuses, tags={EXPERIMENT_TAG: experiment}), limit=1)), None
    )


def _close_abandoned_runs(instance: dg.DagsterInstance) -> None:
    """A killed run can't report its own end, and would look busy for ever."""
    unfinished = [dg.DagsterRunStatus.NOT_STARTED, dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]
    for run in instance.get_runs(dg.RunsFilter(statuses=unfinished)):
        if has_died(run.tags.get(PROCESS_TAG, "")):
            instance.report_run_failed(run, "The process ended before the run did.")
