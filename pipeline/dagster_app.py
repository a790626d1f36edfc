"""Dagster's definitions for one experiment and one home."""

from collections.abc import Sequence

import dagster as dg

from assets.main_graph import build_assets
from assets.session import SESSION, Session
from ops.plan.agenda import Agenda
from pipeline.experiments import load_experiment
from pipeline.jobs import build_job
from resources.errors import CraftlineError
from resources.home import Home


def build_definitions(source: str, home: Home, overrides: Sequence[str] = ()) -> dg.Definitions:
    """The file is read again for each run, so only a change to the partitions needs a reload."""
    launchpad = dg.Field([str], default_value=[], description='The same as --set, such as ["awr.beta=5"].')

    @dg.resource(config_schema={"overrides": launchpad}, description=f"The experiment {source}.")
    def session(context: dg.InitResourceContext) -> Session:
        try:
            return Session(Agenda(load_experiment(source, [*overrides, *context.resource_config["overrides"]]), home))
        except CraftlineError as error:
            raise dg.Failure(error.message) from None

    experiment = load_experiment(source, overrides)
    return dg.Definitions(
        assets=build_assets(experiment),
        jobs=[build_job(experiment, session)],
        resources={SESSION: session, "io_manager": dg.mem_io_manager},
        executor=dg.in_process_executor,
    )
