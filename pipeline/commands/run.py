"""Running an experiment, and asking what a run would do."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any, Self

from assets.experiment.sweeps import value_at, variants_of
from assets.games import GameCheck, games_played_by
from assets.planner.needs import Durations, Needs, estimate_needs
from assets.planner.plan import make_plan
from assets.planner.run_state import RunState
from assets.planner.selection import Selection
from assets.planner.sources import with_imports
from assets.planner.status import AssetState, PlanStatus, status_of
from assets.registry import GRAPH, place_of
from assets.settings import Experiment
from ops.report.settings import SUMMARY
from pipeline.experiments import PRESET_MODEL_SIZES
from resources.errors import BadInput, CraftlineError
from resources.home.garbage import IRREPLACEABLE, frozen_claims
from resources.home.layout import Home
from resources.models.revisions import ModelResolver, NotOnHub
from resources.plugins import is_pinned
from resources.runtime.progress import console, say
from resources.store.artifact import Artifact

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageOutcome:
    """What one stage of `--until-decided` had, and what it found."""

    number: int
    arms: Sequence[str]
    seeds: int
    episodes: int
    verdict: str
    largest_gain: float | None
    line: str  # the same, in words


@dataclass(frozen=True)
class Decision:
    """How a run with `--until-decided` went."""

    is_definite: bool
    ending: str  # why it stopped
    stages: Sequence[StageOutcome]
    overrides: Sequence[str]  # with these, the experiment is its last stage


@dataclass(frozen=True)
class Result:
    assets: tuple[AssetState, ...]
    report: Path | None  # the report's folder, if it is up to date
    variants: Mapping[str, "Result"] = field(default_factory=dict)  # of a sweep, by name
    pooled: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # a sweep's verdicts over `seed`, by name
    decision: Decision | None = None

    @classmethod
    def of(cls, states: Iterable[AssetState]) -> Self:
        assets = tuple(states)
        reports = [a.path for a in assets if GRAPH[a.asset].is_report and a.state in ("fresh", "built", "reused")]
        return cls(assets, reports[0] if reports else None)

    @classmethod
    def of_sweep(cls, experiment: Experiment, variants: Mapping[str, "Result"]) -> "Result":
        """An artifact that variants share is listed once."""
        if not experiment.sweep:
            return variants[experiment.name]
        distinct: dict[tuple[str, str | None], AssetState] = {}
        for state in (state for result in variants.values() for state in result.assets):
            if (key := (state.name, state.fingerprint)) not in distinct or state.state == "built":
                distinct[key] = state
        return cls(tuple(distinct.values()), None, variants, _pooled(experiment, variants))

    @property
    def summary(self) -> dict[str, Any] | None:
        """The report's `summary.json`."""
        return Artifact.open(self.report).read_json(SUMMARY) if self.report else None

    def path(self, asset: str, partition: str | int | None = None) -> Path:
        """An artifact's folder, as in `result.path("awr_policy", "real/0")`."""
        if self.variants:
            raise KeyError(f"Ask one of this sweep's variants, as in result.variants[{next(iter(self.variants))!r}].")
        wanted = (asset, None if partition is None else str(partition))
        for state in self.assets:
            if (state.asset, state.partition) == wanted and state.path:
                return state.path
        raise KeyError(f"There is no artifact for {wanted}.")


def _pooled(experiment: Experiment, results: Mapping[str, Result]) -> dict[str, dict[str, Any]]:
    if "seed" not in experiment.sweep:
        return {}
    variants = [variant for variant in variants_of(experiment) if variant.study == "main"]
    reported = [variant for variant in variants if results[variant.name].report]
    if len(reported) < 2:
        return {}
    # These import Polars and SciPy, which `status` can usually do without.
    from ops.report.sweep import pooled_verdicts
    from pipeline.commands.entries import entry_of, mixes_in

    entries = {variant.name: entry_of(variant, results[variant.name].assets) for variant in reported}
    return pooled_verdicts(mixes_in(experiment, entries))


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
    """What is fresh, missing or stale, and on SLURM what is queued, running or failed. It writes nothing."""
    place = Home.at(home)
    statuses = {variant.name: status_of(variant, place) for variant in variants_of(experiment)}
    states = {name: list(plan_status.states.values()) for name, plan_status in statuses.items()}
    is_unfinished = any(state.state != "fresh" for own in states.values() for state in own)
    if experiment.execution.executor == "slurm" and is_unfinished and place.jobs.is_dir():
        from pipeline.executors.slurm import JobStates

        jobs = JobStates(experiment, place)
        states = {name: list(map(jobs.applied_to, own)) for name, own in states.items()}
    return Result.of_sweep(experiment, {name: Result.of(own) for name, own in states.items()})


def dry_run(
    experiment: Experiment,
    home: Path | str | None = None,
    *,
    until: str | None = None,
    selection: Selection | None = None,
    rebuild: Sequence[str] = (),
) -> tuple[Result, Needs]:
    """As `status`, but after asking the hub for the model's revision, and with what a run would need.

    It also tries out a user's game, template and learner, and refuses what a run would.
    """
    place = Home.at(home)
    results = {}
    needs, durations = [], Durations(place.store)
    counted: set[str] = set()
    statuses = []
    for variant in variants_of(experiment):
        plan_status, sized = _foresee(with_imports(variant, place), place, until, selection, rebuild)
        statuses.append(plan_status)
        results[variant.name] = Result.of(plan_status.states.values())
        needs.append(astuple(estimate_needs(sized, durations, counted)))
        counted |= {step.fingerprint for step in sized.plan.steps.values()}
    result = Result.of_sweep(experiment, results)
    assets = [name for name in dict.fromkeys(state.asset for state in result.assets) if name not in IRREPLACEABLE]
    if unknown := next((asset for asset in rebuild if asset not in assets), None):
        raise BadInput(f"--rebuild: this run can't make {unknown}. It makes {', '.join(assets)}.", field="rebuild")
    _try_users_code(statuses, place)
    return result, Needs(*map(sum, zip(*needs, strict=True)))


def _try_users_code(statuses: Sequence[PlanStatus], place: Home) -> None:
    GameCheck.of_plans(statuses)()
    trials = []
    for plan_status in statuses:
        plan = plan_status.plan
        to_build_here = [
            step
            for node, step in plan.steps.items()
            if plan_status.states[node].state != "fresh" and place_of(step.asset, plan.experiment.execution) == "here"
        ]
        if any(games_played_by(step) or any(map(is_pinned, step.locations)) for step in to_build_here):
            from assets.preflight import Preflight  # slow to import

            trial = Preflight.of(plan, to_build_here, place.store).without_models()
            if trial not in trials:
                trials.append(trial)
                trial()


def _foresee(
    experiment: Experiment, place: Home, until: str | None, selection: Selection | None, rebuild: Sequence[str]
) -> tuple[PlanStatus, PlanStatus]:
    """The second has the model's size, even where its revision is unknown."""
    try:
        plan = sized = make_plan(experiment, ModelResolver(place.models, online=True), until, selection)
    except NotOnHub as error:
        wanted = value_at(experiment, (error.field or "labeller.model").removesuffix(".model"))
        if wanted.model not in PRESET_MODEL_SIZES:
            raise
        log.warning("The hub gave no answer for %s. This uses its published size; a run needs the model.", wanted.model)
        offline = ModelResolver(place.models, online=False)
        plan = make_plan(experiment, offline, until, selection)
        offline.assume(wanted.model, wanted.revision, PRESET_MODEL_SIZES[wanted.model])
        sized = make_plan(experiment, offline, until, selection)
    plan_status = PlanStatus(plan, place, rebuild)
    return plan_status, plan_status if sized is plan else PlanStatus(sized, place, rebuild)


def materialize(
    experiment: Experiment,
    home: Path | str | None = None,
    *,
    until: str | None = None,
    assets: Sequence[str] = (),
    partitions: str | None = None,
    rebuild: Sequence[str] = (),
) -> Result:
    """Build what is missing or stale, wherever `execution` says. Raises `RunFailed` if a step fails.

    `until` stops at an asset. `assets` and `partitions`, such as `"0-9"`, choose as `craftline backfill` does.
    The assets in `rebuild` are set aside and made again, past the label cache.
    """
    if rebuild:
        foreseen, _ = dry_run(experiment, home, until=until, selection=Selection(assets, partitions), rebuild=rebuild)
        _set_aside([state for state in foreseen.assets if state.asset in rebuild], Home.at(home))
    with ExitStack() as stack:
        with console.status("Planning"):
            runs = {
                variant.name: stack.enter_context(
                    closing(RunState(variant, Home.at(home), until, Selection(assets, partitions)))
                )
                for variant in variants_of(experiment)
            }
        if finished := [run.status for run in runs.values() if not run.pending]:  # a session checks the others
            GameCheck.of_plans(finished)()
        if unfinished := [run for run in runs.values() if run.pending]:
            to_build = {step.fingerprint for run in unfinished for step in run.to_build}
            planned = {step.fingerprint for run in runs.values() for step in run.plan.steps.values()}
            say(f"{experiment.name}: {len(to_build)} of {len(planned)} artifacts to build, in {Home.at(home).root}")
            from pipeline.orchestration.jobs import run_in_process  # Dagster and MLflow take seconds to import

            run_in_process(unfinished)
    result = Result.of_sweep(
        experiment, {name: Result.of(run.states[node] for node in run.plan.nodes) for name, run in runs.items()}
    )
    if errors := {node.name: error for run in runs.values() for node, error in run.errors.items()}:
        raise RunFailed(result, next(iter(errors.values())), {name: error.log for name, error in errors.items()})
    return result


def _set_aside(states: Sequence[AssetState], home: Home) -> None:
    if not (keys := [(state.asset, state.fingerprint) for state in states if state.fingerprint]):
        return
    home.require_writable()
    with frozen_claims(home) as claimed:
        if used := next((asset for asset, fingerprint in keys if (asset, fingerprint) in claimed), None):
            raise BadInput(f"--rebuild: a running command is using {used}. Wait for it, or stop it.", field="rebuild")
        for key in keys:
            home.store.prepare_rebuild(*key)
