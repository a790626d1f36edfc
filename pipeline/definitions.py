"""The code location that `dagster dev` and `craftline ui` load."""

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import dagster as dg
from pydantic import Field

from assets.experiment.sweeps import variants_of
from assets.planner.run_state import RunState
from assets.planner.selection import Selection
from assets.planner.sources import with_imports
from assets.settings import Experiment
from assets.to_dagster import SESSION, build_assets
from pipeline.experiments import experiment_in_environment, load_experiment
from pipeline.orchestration.dagster_instance import PROCESS_TAG, lease_for_dagster
from pipeline.orchestration.jobs import Run, build_job
from pipeline.orchestration.schedules import Relabelling
from pipeline.orchestration.session import Session
from resources.cluster.worker_pool import POOL_VARIABLE
from resources.errors import BadInput
from resources.home.layout import Home
from resources.runtime.processes import spare_the_collector, this_process
from resources.tracking.writer_lease import WriterLease

# Dagster's definitions for one experiment and one home.


def build_definitions(source: str, home: Home, overrides: Sequence[str] = ()) -> dg.Definitions:
    """The file is read again for each run and tick. Only a change to `shape_of` it needs a reload."""

    def read(name: str, more: Sequence[str] = ()) -> Experiment:
        """The experiment as the file now has it, or the variant with this name."""
        current = load_experiment(source, [*overrides, *more])
        for variant in variants_of(current):
            if not current.sweep or variant.name == name:
                return variant.model_copy(update={"name": name})  # the run's assets have that one
        raise BadInput(f"The sweep no longer has {name}. Reload the definitions.", field="sweep")

    class ExperimentResource(dg.ConfigurableResource[Run]):
        """The experiment, as its file has it when the run starts."""

        overrides: list[str] = Field(default=[], description='The same as --set, such as ["awr.beta=5"].')
        assets: list[str] = Field(default=[], description="Build only these assets and what they need.")
        partitions: str | None = Field(default=None, description='Only these, such as "0-9,12".')

        @contextmanager
        def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Any]:
            def plan(name: str) -> RunState:
                selection = Selection(self.assets, self.partitions)
                return plans.enter_context(closing(RunState(read(name, self.overrides), home, selection=selection)))

            spare_the_collector()
            if context.instance and context.run:
                context.instance.add_run_tags(context.run.run_id, {PROCESS_TAG: this_process()})
            with ExitStack() as plans, closing(Session(home)) as session:
                yield Run(session, plan)

    assets, jobs, schedules, sensors = [], [], [], []
    experiment = load_experiment(source, overrides)
    for variant in (with_imports(variant, home) for variant in variants_of(experiment)):
        assets += build_assets(variant, has_shared_workers=POOL_VARIABLE in os.environ)
        jobs.append(job := build_job(variant))
        suffix = job.name.removeprefix("run") if experiment.sweep else ""
        relabelling = Relabelling(functools.partial(read, variant.name), home, suffix)
        schedules += [relabelling.schedule(variant, job)] if variant.schedule.cron else []
        sensors += [relabelling.sensor(job)] if variant.schedule.sensor else []
    return dg.Definitions(
        assets=assets,
        jobs=jobs,
        schedules=schedules,
        sensors=sensors,
        resources={SESSION: ExperimentResource()},
        executor=dg.in_process_executor,
    )


_leases: list[WriterLease | None] = []  # held for as long as the location is loaded


@dg.definitions
def definitions() -> dg.Definitions:
    if usual := os.environ.pop("CRAFTLINE_TMPDIR", None):  # the private one is for sockets, and no job's node has it
        os.environ["TMPDIR"] = usual
    _leases.append(lease_for_dagster(Home.at()))
    source, overrides = experiment_in_environment()
    return build_definitions(source, Home.at(), overrides)
