"""Running the whole-graph job in this process, on the home's Dagster instance."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager

import dagster as dg
import sqlalchemy.exc

from assets.planner.run_state import RunState
from pipeline.orchestration.jobs import build_job
from pipeline.orchestration.session import Session
from resources.errors import CraftlineError, DiskFull, is_disk_full, one_line
from resources.runtime.processes import this_process
from resources.runtime.progress import say
from resources.tracking.dagster_instance import PROCESS_TAG, open_instance

NEARLY_FULL_BYTES = 1 << 20
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def run_in_process(run_state: RunState) -> None:
    """Outcomes are recorded in `run_state`."""
    plan, home = run_state.plan, run_state.home
    say(f"{plan.experiment.name}: {len(run_state.to_build)} of {len(plan.nodes)} artifacts to build, in {home.root}")
    with _explaining_the_database(run_state), closing(Session(run_state)) as session:
        session.prepare(run_state.to_build)  # before the run, so that bad input leaves no failed run behind
        job = build_job(session.experiment, dg.ResourceDefinition.hardcoded_resource(lambda _: session))
        with open_instance(run_state.home) as instance:
            try:
                job.execute_in_process(run_config=_QUIET, instance=instance, tags={PROCESS_TAG: this_process()})
            except dg.DagsterExecutionInterruptedError:
                raise KeyboardInterrupt from None
            except dg.Failure:
                if not run_state.errors:
                    raise


@contextmanager
def _explaining_the_database(run_state: RunState) -> Iterator[None]:
    try:
        yield
    except sqlalchemy.exc.DatabaseError as error:
        # SQLite often says only "disk I/O error".
        if is_disk_full(error) or shutil.disk_usage(run_state.home.root).free < NEARLY_FULL_BYTES:
            raise DiskFull from error
        problem = f"Dagster's database can't be used ({one_line(error)}). Run `craftline reindex --fresh`."
        raise CraftlineError(problem, file=run_state.home.dagster) from error
