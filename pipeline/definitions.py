"""Dagster's code location is defined here, for `dagster dev` and `craftline ui` to load.

It shows one *experiment*, which is a YAML file of settings, in one *home*, which is the folder that holds the store and
Dagster's records. A *variant* is one combination of the values that a sweep tries. Each run gets a *session*, which has
the partitions built while Dagster's steps wait for them, and a `RunState`, which says what it has to build. The *lease*
keeps other machines from Dagster's SQLite files.
"""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import dagster as dg
from pydantic import Field

from assets.experiment.sweeps import variants_of
from assets.planner.keeping import keep_run
from assets.planner.run_state import PlannedRun, RunState, plan_run
from assets.planner.selection import Selection
from assets.planner.sources import with_imports
from assets.to_dagster import RESOURCE_KEY, build_assets
from pipeline.experiments import experiment_in_environment, load_experiment
from pipeline.orchestration import backfills, dagster_internals
from pipeline.orchestration.asset_runs import materialise_asset
from pipeline.orchestration.backfills import KeptVariant
from pipeline.orchestration.corrections import forget_lost_builds, withdraw_unreached
from pipeline.orchestration.dagster_instance import PROCESS_TAG, lease_for_dagster
from pipeline.orchestration.experiment_file import ExperimentFile, variant_called
from pipeline.orchestration.jobs import build_job
from pipeline.orchestration.schedules import Relabelling
from pipeline.orchestration.session import Session, SessionResource
from resources.cluster.worker_pool import POOL_VARIABLE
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
    backfill_id = os.environ.get(backfills.BACKFILL_VARIABLE)
    kept_variants = backfills.kept_variants(home, backfill_id) if backfill_id else {}
    if kept_variants:
        return _definitions_of_backfill(kept_variants, source, home, overrides)
    return build_definitions(source, home, overrides)


def _definitions_of_backfill(
    variants: Mapping[str, KeptVariant], source: str, home: Home, overrides: Sequence[str]
) -> dg.Definitions:
    """Return the assets as they were when a backfill began, for one of its later runs. The file is not read."""
    assets = []
    for variant in variants.values():
        assets += build_assets(with_imports(variant.shown, home), materialise_asset, has_shared_workers=True)
    resource = _define_resource(ExperimentFile(source, overrides, home))
    return dg.Definitions(assets=assets, resources={RESOURCE_KEY: resource}, executor=dg.in_process_executor)


def build_definitions(source: str, home: Home, overrides: Sequence[str] = ()) -> dg.Definitions:
    """Return the assets, job, schedule and sensor of each variant of the experiment that `source` names.

    The file is read again for each run and tick. Only a change to its variants, assets, partitions or schedule needs
    the definitions to be built again.
    """
    experiment = load_experiment(source, overrides, home=home.root)
    file = ExperimentFile(source, overrides, home, has_sweep=bool(experiment.sweep))
    assets = []
    jobs = []
    schedules = []
    sensors = []
    for variant in variants_of(experiment):
        variant = with_imports(variant, home)
        assets += build_assets(variant, materialise_asset, has_shared_workers=POOL_VARIABLE in os.environ)
        job = build_job(variant)
        jobs.append(job)

        read_experiment = functools.partial(file.read_variant, variant.name)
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
        resources={RESOURCE_KEY: _define_resource(file)},
        executor=dg.in_process_executor,
    )


def _define_resource(file: ExperimentFile) -> dg.ConfigurableResource[SessionResource]:
    """Return the resource that gives each run its session. Its fields are what the launchpad offers."""
    home = file.home

    class ExperimentResource(dg.ConfigurableResource[SessionResource]):
        """The experiment, as its file has it when the run or its backfill starts."""

        overrides: list[str] = Field(default=[], description='The same as --set, such as ["awr.beta=5"].')
        assets: list[str] = Field(default=[], description="Build only these assets and what they need.")
        partitions: str | None = Field(default=None, description='Only these, such as "0-9,12".')

        @contextmanager
        def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Any]:
            instance, run = context.instance, context.run
            assert instance
            assert run
            collect_garbage_less_often()
            dagster_internals.tag_run(instance, run.run_id, {PROCESS_TAG: this_process()})

            def plan_anew(name: str) -> PlannedRun:
                experiment = file.read(name, self.overrides)
                selection = Selection(self.assets, self.partitions)
                planned = plan_run(variant_called(name, experiment), home, selection=selection)
                keep_run(experiment, home, [planned.plan])  # now, while the files are those that were planned
                return planned

            @functools.cache
            def variants_of_backfill() -> Mapping[str, KeptVariant]:
                if backfills.BACKFILL_TAG not in run.tags:
                    return {}
                return backfills.variants_for(
                    run, instance, home, lambda name: KeptVariant.of(file.read_variant(name), plan_anew(name), home)
                )

            with ExitStack() as run_states, closing(Session(home)) as session:

                def plan_variant(name: str) -> RunState:
                    kept = variants_of_backfill().get(name)
                    planned = kept.planned(home) if kept else plan_anew(name)
                    forget_lost_builds(instance, home, name)
                    run_state = RunState(planned.plan.experiment, home, planned=planned)
                    return run_states.enter_context(closing(run_state))

                try:
                    yield SessionResource(session, plan_variant)
                finally:
                    withdraw_unreached(instance, run.run_id, session.reached_partitions)

    return ExperimentResource()
