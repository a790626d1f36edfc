"""Running an experiment, and asking what a run would do."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ops.plan.agenda import Agenda
from ops.plan.experiment import Experiment
from ops.plan.needs import Needs, estimate_needs
from ops.plan.planner import make_plan
from ops.plan.selection import Selection
from ops.plan.status import AssetState, Survey
from ops.report.settings import SUMMARY
from pipeline.experiments import PRESET_MODEL_SIZES
from resources.errors import CraftlineError
from resources.home import Home
from resources.models.revisions import ModelResolver, NotOnHub
from resources.store.artifact import Artifact

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    assets: tuple[AssetState, ...]
    report: Path | None  # the report's folder, if it is up to date

    @classmethod
    def of(cls, states: Iterable[AssetState]) -> Self:
        assets = tuple(states)
        reports = [a.path for a in assets if a.asset == "report" and a.state in ("fresh", "built", "reused")]
        return cls(assets, reports[0] if reports else None)

    @property
    def summary(self) -> dict[str, Any] | None:
        """The report's `summary.json`."""
        return Artifact.open(self.report).read_json(SUMMARY) if self.report else None

    def path(self, asset: str, partition: str | int | None = None) -> Path:
        """An artifact's folder, as in `result.path("awr_policy", "real/0")`."""
        wanted = (asset, None if partition is None else str(partition))
        for state in self.assets:
            if (state.asset, state.partition) == wanted and state.path:
                return state.path
        raise KeyError(f"There is no artifact for {wanted}.")


class RunFailed(CraftlineError):
    """Some steps failed. `result` says which, and what was built all the same; `logs`, by name, where to look."""

    def __init__(self, result: Result, first: CraftlineError, logs: Mapping[str, str | None] | None = None) -> None:
        by_reason: dict[str | None, list[str]] = {}
        for state in result.assets:
            if state.state == "failed":
                by_reason.setdefault(state.reason, []).append(state.name)
        lines = [f"{', '.join(names)} failed: {reason}" for reason, names in by_reason.items()]
        super().__init__("\n".join(lines), file=first.file, field=first.field)
        self.result, self.logs = result, logs or {}


def status(experiment: Experiment, home: Path | str | None = None) -> Result:
    """What is fresh, missing or stale. It works offline, and writes nothing."""
    place = Home.at(home)
    return Result.of(Survey(make_plan(experiment, ModelResolver(place.models, online=False)), place).states.values())


def dry_run(
    experiment: Experiment,
    home: Path | str | None = None,
    *,
    until: str | None = None,
    selection: Selection | None = None,
) -> tuple[Result, Needs]:
    """As `status`, but after asking the hub for the model's revision, and with what a run would need."""
    place, labeller = Home.at(home), experiment.labeller
    try:
        plan = sized = make_plan(experiment, ModelResolver(place.models, online=True), until, selection)
    except NotOnHub:
        if labeller.model not in PRESET_MODEL_SIZES:
            raise
        log.warning(
            "The hub gave no answer for %s. This uses its published size; a run needs the model.", labeller.model
        )
        offline = ModelResolver(place.models, online=False)
        plan = make_plan(experiment, offline, until, selection)
        offline.assume(labeller.model, labeller.revision, PRESET_MODEL_SIZES[labeller.model])
        sized = make_plan(experiment, offline, until, selection)
    survey = Survey(plan, place)
    return Result.of(survey.states.values()), estimate_needs(sized, survey if sized is plan else Survey(sized, place))


def materialize(
    experiment: Experiment,
    home: Path | str | None = None,
    *,
    until: str | None = None,
    assets: Sequence[str] = (),
    partitions: str | None = None,
) -> Result:
    """Build what is missing or stale, wherever `execution` says. Raises `RunFailed` if a step fails.

    `until` stops at an asset. `assets` and `partitions`, such as `"0-9"`, choose as `craftline backfill` does.
    """
    agenda = Agenda(experiment, Home.at(home), until, Selection(assets, partitions))
    if agenda.pending:
        from pipeline.local_run import run_in_process  # Dagster and MLflow take seconds to import

        run_in_process(agenda)
    result = Result.of(agenda.states[slot] for slot in agenda.plan.slots)
    if agenda.errors:
        raise RunFailed(
            result, next(iter(agenda.errors.values())), {slot.name: error.log for slot, error in agenda.errors.items()}
        )
    return result
