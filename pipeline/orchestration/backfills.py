"""A backfill from the UI is many runs, and they all follow the plan that the first of them made.

The plan has each template's text, each model's revision and each module's digest, and the home keeps a copy of the
modules. So no edit reaches a backfill that has begun.

A *plan* lists an experiment's *steps*, each of which builds one partition of an asset. A *variant* is one combination
of the values that a sweep tries. The *home* is Craftline's data folder.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import dagster as dg
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from assets.planner.plan import Plan
from assets.planner.run_state import PlannedRun
from assets.planner.sources import with_imports
from assets.registry import FullExperiment
from assets.settings import Experiment, ExperimentSource
from pipeline.executors.executor import StoredStep
from pipeline.orchestration import dagster_internals
from resources.files import list_folder, write_atomically
from resources.home.layout import Home
from resources.plugins import keep_code

BACKFILL_TAG = "dagster/backfill"
"""Dagster's tag for the backfill that a run belongs to."""
BACKFILL_VARIABLE = "CRAFTLINE_BACKFILL"
"""In a run's process, this names the backfill whose definitions are to be loaded."""

_AUTOMATIC_RETRY_TAG = "dagster/retry_number"


class KeptVariant(BaseModel):
    """A `KeptVariant` is an experiment, or one variant of a sweep, as it was when a backfill began."""

    shown_settings: dict[str, Any]  # what Dagster's definitions were built from
    settings: dict[str, Any]  # those, with the launchpad's overrides
    source: ExperimentSource
    steps: list[StoredStep]
    revisions: dict[str, str]
    model_bytes: int

    @classmethod
    def of(cls, shown: Experiment, planned: PlannedRun, home: Home) -> Self:
        """Describe a variant and its plan, and have the home keep the user's code that the plan names."""
        plan = planned.plan
        one_step_by_asset = {step.asset: step for step in plan.steps.values()}
        for step in one_step_by_asset.values():
            keep_code(step.locations, home.store.kept_code)
        return cls(
            shown_settings=shown.model_dump(mode="json"),
            settings=plan.experiment.model_dump(mode="json"),
            source=plan.experiment.source,
            steps=[StoredStep.of(step) for step in plan.steps.values()],
            revisions=plan.revisions,
            model_bytes=planned.model_bytes,
        )

    @property
    def shown(self) -> Experiment:
        """Dagster showed the assets and partitions of this experiment."""
        return FullExperiment.model_validate(self.shown_settings)

    def planned(self, home: Home) -> PlannedRun:
        """Return the plan, without reading any of the user's files."""
        experiment = with_imports(FullExperiment.model_validate(self.settings).with_source(self.source), home)
        steps = {stored.node: stored.as_step(stored.node.asset) for stored in self.steps}
        return PlannedRun(Plan(experiment, tuple(steps), steps, revisions=self.revisions), self.model_bytes)


class _BackfillFile(BaseModel):
    variants: dict[str, KeptVariant]


def continued_by(run: dg.DagsterRun) -> str | None:
    """Return the id of the backfill whose plan a run is to follow, if there is one.

    A run that the user re-executes follows none, since it is meant to see what they have mended.
    """
    is_reexecuted_by_user = run.parent_run_id is not None and _AUTOMATIC_RETRY_TAG not in run.tags
    return None if is_reexecuted_by_user else run.tags.get(BACKFILL_TAG)


def kept_variants(home: Home, backfill_id: str) -> Mapping[str, KeptVariant]:
    """Return a backfill's variants by name. There are none until one of its runs has been planned."""
    try:
        return _BackfillFile.model_validate_json(_file_of(home, backfill_id).read_bytes()).variants
    except (FileNotFoundError, ValidationError):  # a file that is damaged is planned and written again
        return {}


def variants_for(
    run: dg.DagsterRun, instance: dg.DagsterInstance, home: Home, plan_anew: Callable[[str], KeptVariant]
) -> Mapping[str, KeptVariant]:
    """Return the variants that a backfill's run is to follow, by name.

    The first run has them all made by `plan_anew`. So does one that the user re-executes, for the runs still to come.
    """
    backfill_id = run.tags[BACKFILL_TAG]
    file = _file_of(home, backfill_id)
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.parent / "lock"):  # a backfill may start several runs at once
        variants = kept_variants(home, backfill_id) if continued_by(run) else {}
        if variants:
            return variants

        for other_file in list_folder(file.parent, "*.json"):
            if not dagster_internals.is_backfill_going(instance, other_file.stem):
                other_file.unlink()

        names = {key.path[0] for key in dagster_internals.assets_of_backfill(instance, backfill_id)}
        variants = {name: plan_anew(name) for name in sorted(names)}
        write_atomically(file, _BackfillFile(variants=variants).model_dump_json().encode())
        return variants


def _file_of(home: Home, backfill_id: str) -> Path:
    return home.dagster / "backfills" / f"{backfill_id}.json"
