"""Running the whole-graph job in this process, on the home's Dagster instance."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import dagster as dg
import sqlalchemy.exc

from assets.planner.run_state import RunState
from assets.to_dagster import SESSION
from pipeline.orchestration.jobs import build_job
from pipeline.orchestration.launcher import obeying_terminate
from pipeline.orchestration.runs import Run, steps_of_job
from pipeline.orchestration.session import Request, Session
from resources.errors import CraftlineError, DiskFull, is_disk_full, one_line
from resources.home.layout import Home
from resources.runtime.processes import this_process
from resources.runtime.progress import say
from resources.tracking.dagster_instance import PROCESS_TAG, open_instance

NEARLY_FULL_BYTES = 1 << 20
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def run_in_process(run_states: Sequence[RunState]) -> None:
    """A run for each variant. Outcomes are recorded in its `RunState`."""
    home = run_states[0].home
    requests = [Request(run_state, steps_of_job(run_state), str(uuid.uuid4())) for run_state in run_states]
    with _explaining_the_database(home), closing(Session(home)) as session:
        session.begin(requests)  # before the runs, so that bad input leaves no failed run behind
        with open_instance(home) as instance:
            for request in requests:
                if len(requests) > 1:
                    say(f"{request.run_state.plan.experiment.name}:")
                with obeying_terminate(instance, request.run_id):
                    _execute(request, session, instance)


def _execute(request: Request, session: Session, instance: dg.DagsterInstance) -> None:
    resource = dg.ResourceDefinition.hardcoded_resource(Run(session))
    job, tags = build_job(request.run_state.plan.experiment, {SESSION: resource}), {PROCESS_TAG: this_process()}
    try:
        # Raising on an error would also stop the steps that don't depend on it.
        result = job.execute_in_process(_QUIET, instance, raise_on_error=False, run_id=request.run_id, tags=tags)
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None
    errors = [error for event in result.all_events if (error := getattr(event.event_specific_data, "error", None))]
    if session.crash:
        raise session.crash
    if result.dagster_run.status is dg.DagsterRunStatus.CANCELED or any("Interrupt" in e.cls_name for e in errors):
        raise KeyboardInterrupt
    if unexpected := [error for error in errors if error.cls_name != dg.Failure.__name__]:
        message = unexpected[0].to_string()
        raise DiskFull() if is_disk_full(Exception(message)) else CraftlineError(f"Dagster's run broke off. {message}")


@contextmanager
def _explaining_the_database(home: Home) -> Iterator[None]:
    try:
        yield
    except sqlalchemy.exc.DatabaseError as error:
        # SQLite often says only "disk I/O error".
        if is_disk_full(error) or shutil.disk_usage(home.root).free < NEARLY_FULL_BYTES:
            raise DiskFull from error
        problem = f"Dagster's database can't be used ({one_line(error)}). Run `craftline reindex --fresh`."
        raise CraftlineError(problem, file=home.dagster) from error
