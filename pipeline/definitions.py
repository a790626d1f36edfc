"""Dagster's code location is defined here, for `dagster dev` and `craftline ui` to load.

It shows one *experiment*, which is a YAML file of settings, in one *home*, which is the folder that holds the store and
Dagster's records. A *variant* is one combination of the values that a sweep tries. Each run gets a *session*, which has
the partitions built while Dagster's steps wait for them, and a `RunState`, which says what it has to build. The *lease*
keeps other machines from Dagster's SQLite files.
"""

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
from assets.to_dagster import RESOURCE_KEY, build_assets
from pipeline.experiments import experiment_in_environment, load_experiment
from pipeline.orchestration import dagster_internals
from pipeline.orchestration.asset_runs import materialise_asset
from pipeline.orchestration.dagster_instance import PROCESS_TAG, lease_for_dagster
from pipeline.orchestration.jobs import build_job
from pipeline.orchestration.schedules import Relabelling
from pipeline.orchestration.session import Session, SessionResource
from resources.cluster.worker_pool import POOL_VARIABLE
from resources.errors import BadInput
from resources.home.layout import Home
from resources.runtime.processes import collect_garbage_less_often, this_process
from resources.tracking.writer_lease import WriterLease

_leases: list[WriterLease | None] = []  # held for as long as the location is loaded


@dg.definitions
def definitions() -> dg.Definitions:
    """Return the definitions of the experiment and the home that the environment variables name."""
    # `craftline ui` gives its children a private TMPDIR for their sockets, which no job's node has.
    usual_tmpdir = os.environ.pop("CRAFTLINE_TMPDIR", None)
    if usual_tmpdir:
        os.environ["TMPDIR"] = usual_tmpdir

    home = Home.at()
    _leases.append(lease_for_dagster(home))
    source, overrides = experiment_in_environment()
    return build_definitions(source, home, overrides)


def build_definitions(source: str, home: Home, overrides: Sequence[str] = ()) -> dg.Definitions:
    """Return the assets, job, schedule and sensor of each variant of the experiment that `source` names.

    The file is read again for each run and tick. Only a change to its variants, assets, partitions or schedule needs
    the definitions to be built again.
    """
    experiment = load_experiment(source, overrides)
    assets = []
    jobs = []
    schedules = []
    sensors = []
    for variant in variants_of(experiment):
        variant = with_imports(variant, home)
        assets += build_assets(variant, materialise_asset, has_shared_workers=POOL_VARIABLE in os.environ)
        job = build_job(variant)
        jobs.append(job)

        read_experiment = functools.partial(_read_variant, source, overrides, variant.name)
        name_suffix = job.name.removeprefix("run") if experiment.sweep else ""
        relabelling = Relabelling(read_experiment, home, name_suffix)
        if variant.schedule.cron:
            schedules.append(relabelling.schedule(variant, job))
        if variant.schedule.sensor:
            sensors.append(relabelling.sensor(job))

    return dg.Definitions(
        assets=assets,
        jobs=jobs,
        schedules=schedules,
        sensors=sensors,
        resources={RESOURCE_KEY: _define_resource(source, overrides, home)},
        executor=dg.in_process_executor,
    )


def _define_resource(
    source: str, command_overrides: Sequence[str], home: Home
) -> dg.ConfigurableResource[SessionResource]:
    """Return the resource that gives each run its session. Its fields are what the launchpad offers."""

    class ExperimentResource(dg.ConfigurableResource[SessionResource]):
        """The experiment, as its file has it when the run starts."""

        overrides: list[str] = Field(default=[], description='The same as --set, such as ["awr.beta=5"].')
        assets: list[str] = Field(default=[], description="Build only these assets and what they need.")
        partitions: str | None = Field(default=None, description='Only these, such as "0-9,12".')

        @contextmanager
        def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Any]:
            collect_garbage_less_often()
            if context.instance and context.run:
                dagster_internals.tag_run(context.instance, context.run.run_id, {PROCESS_TAG: this_process()})

            with ExitStack() as run_states, closing(Session(home)) as session:

                def plan_variant(name: str) -> RunState:
                    variant = _read_variant(source, [*command_overrides, *self.overrides], name)
                    run_state = RunState(variant, home, selection=Selection(self.assets, self.partitions))
                    return run_states.enter_context(closing(run_state))

                yield SessionResource(session, plan_variant)

    return ExperimentResource()


def _read_variant(source: str, overrides: Sequence[str], name: str) -> Experiment:
    """Return the experiment as its file now has it or, of a sweep, the variant with this name."""
    experiment = load_experiment(source, overrides)
    for variant in variants_of(experiment):
        if not experiment.sweep or variant.name == name:
            # The run's assets have that name in their keys, even if the file has been given another since.
            return variant.model_copy(update={"name": name})
    raise BadInput(f"The sweep no longer has {name}. Reload the definitions.", field="sweep")
