"""The home's Dagster instance, which the command line and the UI share."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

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

_UNFINISHED = [status for status in dg.DagsterRunStatus if status.value not in ("SUCCESS", "FAILURE", "CANCELED")]
_SETTINGS = f"""\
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
    """The folder to give Dagster as `DAGSTER_HOME`."""
    if not (settings := home.dagster / "dagster.yaml").exists():
        write_atomically(settings, _SETTINGS.encode())
    return home.url_safe / home.dagster.name


def lease_for_dagster(home: Home) -> WriterLease | None:
    """None if its settings name a database server."""
    return None if {"postgres", "mysql"} & set(_settings(home).get("storage") or ()) else WriterLease(home)


def _settings(home: Home) -> dict[str, Any]:
    return yaml.safe_load((prepare_dagster_home(home) / "dagster.yaml").read_bytes()) or {}


def ui_instance(home: Home, launcher: type) -> dg.DagsterInstance:
    """For the UI's server and daemon. Runs start at once, unless the home's own settings say how they start."""
    overrides: dict[str, Any] = {}
    if "run_launcher" not in (stated := _settings(home)):
        overrides["run_launcher"] = {"module": launcher.__module__, "class": launcher.__name__}
    if not stated.keys() & {"run_coordinator", "run_queue"}:
        queue = {"dequeue_interval_seconds": 1}
        overrides["run_coordinator"] = {"module": "dagster", "class": "QueuedRunCoordinator", "config": queue}
    return dg.DagsterInstance.local_temp(str(prepare_dagster_home(home)), overrides)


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
            close_abandoned_runs(stack.enter_context(instance))
        yield instance


def unfinished_run(instance: dg.DagsterInstance, experiment: str) -> dg.DagsterRun | None:
    """A run of the experiment's whole-graph job, from anywhere, that is queued or going."""
    close_abandoned_runs(instance)
    return next(
        iter(instance.get_runs(dg.RunsFilter(statuses=_UNFINISHED, tags={EXPERIMENT_TAG: experiment}), limit=1)), None
    )


def close_abandoned_runs(instance: dg.DagsterInstance) -> bool:
    """A killed run can't report its own end, and would look busy for ever. Returns whether there was one."""
    statuses = [status for status in _UNFINISHED if status is not dg.DagsterRunStatus.QUEUED]
    abandoned = [run for run in instance.get_runs(dg.RunsFilter(statuses=statuses)) if _is_abandoned(run, instance)]
    for run in abandoned:
        if (now := instance.get_run_by_id(run.run_id)) and not now.is_finished:  # it may have ended just then
            instance.report_run_failed(now, "The process ended before the run did.")
    return bool(abandoned)


def _is_abandoned(run: dg.DagsterRun, instance: dg.DagsterInstance) -> bool:
    # Until a re-execution is launched, it has the tags of the run that it repeats.
    parent = instance.get_run_by_id(run.parent_run_id) if run.parent_run_id else None
    if (process := run.tags.get(PROCESS_TAG)) and not (parent and parent.tags.get(PROCESS_TAG) == process):
        return has_died(process)
    # With Dagster's own launcher it may not have named its process, so the code server that started it must do.
    socket = json.loads(run.tags.get(".dagster/grpc_info", "{}")).get("socket")
    return bool(socket) and not Path(socket).exists()


# Prints the `.env` that points a plain `dagster dev` at the home. `make setup` saves it.


if __name__ == "__main__":
    home = Home.at()
    for name, path in {"CRAFTLINE_HOME": home.root, "DAGSTER_HOME": prepare_dagster_home(home)}.items():
        print(f"{name}={json.dumps(str(path), ensure_ascii=False)}")
