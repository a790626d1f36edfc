"""Dagster's definitions for one experiment and one home."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import dagster as dg

from assets.main_graph import build_assets
from assets.session import SESSION, Session
from ops.plan.agenda import Agenda
from ops.plan.selection import Selection
from pipeline.experiments import load_experiment
from pipeline.jobs import build_job
from pipeline.relabelling import Relabelling
from resources.errors import CraftlineError
from resources.home import Home

_LAUNCHPAD = {
    "overrides": dg.Field([str], default_value=[], description='The same as --set, such as ["awr.beta=5"].'),
    "assets": dg.Field([str], default_value=[], description="Build only these assets and what they need."),
    "partitions": dg.Field(dg.Noneable(str), default_value=None, description='Only these, such as "0-9,12".'),
}


def build_definitions(source: str, home: Home, overrides: Sequence[str] = ()) -> dg.Definitions:
    """The file is read again for each run and tick. Only a change to `shape_of` it needs a reload."""

    @dg.resource(config_schema=_LAUNCHPAD, description=f"The experiment {source}.")
    def session(context: dg.InitResourceContext) -> Iterator[Session]:
        config = context.resource_config
        try:
            current = load_experiment(source, [*overrides, *config["overrides"]])
            agenda = Agenda(current, home, selection=Selection(config["assets"], config["partitions"]))
        except CraftlineError as error:
            raise dg.Failure(error.message) from None
        with closing(Session(agenda)) as opened:
            yield opened

    experiment = load_experiment(source, overrides)
    job = build_job(experiment, session)
    relabelling = Relabelling(lambda: load_experiment(source, overrides), home)
    return dg.Definitions(
        assets=build_assets(experiment),
        jobs=[job],
        schedules=[relabelling.schedule(experiment, job)] if experiment.schedule.cron else [],
        sensors=[relabelling.sensor(job)] if experiment.schedule.sensor else [],
        resources={SESSION: session, "io_manager": dg.mem_io_manager},
        executor=dg.in_process_executor,
    )
