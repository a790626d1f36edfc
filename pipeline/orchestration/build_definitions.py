"""Dagster's definitions for one experiment and one home."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing

import dagster as dg

from assets.experiment.sweeps import variants_of
from assets.planner.run_state import RunState
from assets.planner.selection import Selection
from assets.planner.sources import with_imports
from assets.settings import Experiment
from assets.to_dagster import SESSION, build_assets
from pipeline.experiments import load_experiment
from pipeline.orchestration.jobs import build_job
from pipeline.orchestration.schedules import Relabelling
from pipeline.orchestration.session import Session
from resources.errors import BadInput, CraftlineError
from resources.home.layout import Home

_LAUNCHPAD = {
    "overrides": dg.Field([str], default_value=[], description='The same as --set, such as ["awr.beta=5"].'),
    "assets": dg.Field([str], default_value=[], description="Build only these assets and what they need."),
    "partitions": dg.Field(dg.Noneable(str), default_value=None, description='Only these, such as "0-9,12".'),
}


def build_definitions(source: str, home: Home, overrides: Sequence[str] = ()) -> dg.Definitions:
    """The file is read again for each run and tick. Only a change to `shape_of` it needs a reload."""

    def read(name: str, more: Sequence[str] = ()) -> Experiment:
        """The experiment as the file now has it, or the variant with this name."""
        current = load_experiment(source, [*overrides, *more])
        for variant in variants_of(current):
            if not current.sweep or variant.name == name:
                return variant
        raise BadInput(f"The sweep no longer has {name}. Reload the definitions.", field="sweep")

    @dg.resource(config_schema=_LAUNCHPAD, description=f"The experiment {source}.")
    def sessions(context: dg.InitResourceContext) -> Iterator[Callable[[str], Session]]:
        config = context.resource_config
        selection = Selection(config["assets"], config["partitions"])

        @functools.cache
        def session(name: str) -> Session:
            try:
                run_state = RunState(read(name, config["overrides"]), home, selection=selection)
            except CraftlineError as error:
                raise dg.Failure(error.message) from None
            return opened.enter_context(closing(Session(run_state)))

        with ExitStack() as opened:
            yield session

    assets, jobs, schedules, sensors = [], [], [], []
    experiment = load_experiment(source, overrides)
    for variant in variants_of(experiment):
        assets += build_assets(with_imports(variant, home))
        jobs.append(job := build_job(variant, sessions))
        suffix = job.name.removeprefix("run") if experiment.sweep else ""
        relabelling = Relabelling(functools.partial(read, variant.name), home, suffix)
        schedules += [relabelling.schedule(variant, job)] if variant.schedule.cron else []
        sensors += [relabelling.sensor(job)] if variant.schedule.sensor else []
    return dg.Definitions(
        assets=assets,
        jobs=jobs,
        schedules=schedules,
        sensors=sensors,
        resources={SESSION: sessions, "io_manager": dg.mem_io_manager},
        executor=dg.in_process_executor,
    )
