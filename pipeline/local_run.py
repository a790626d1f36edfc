"""Running the whole-graph job in this process, on the home's Dagster instance."""

from contextlib import closing

import dagster as dg

from assets.session import Session
from ops.plan.agenda import Agenda
from pipeline.jobs import build_job
from resources.dagster_instance import PROCESS_TAG, open_instance
from resources.processes import this_process
from resources.progress import say

_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def run_in_process(agenda: Agenda) -> None:
    """Outcomes are recorded in `agenda`."""
    name = agenda.plan.experiment.name
    say(f"{name}: {len(agenda.to_build)} of {len(agenda.plan.slots)} artifacts to build, in {agenda.home.root}")
    with closing(Session(agenda)) as session:
        session.prepare(agenda.to_build)  # before the run, so that bad input leaves no failed run behind
        job = build_job(session.experiment, dg.ResourceDefinition.hardcoded_resource(lambda _: session))
        with open_instance(agenda.home) as instance:
            try:
                job.execute_in_process(run_config=_QUIET, instance=instance, tags={PROCESS_TAG: this_process()})
            except dg.DagsterExecutionInterruptedError:
                raise KeyboardInterrupt from None
            except dg.Failure:
                if not agenda.errors:
                    raise
