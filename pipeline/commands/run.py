"""`materialize` runs an experiment, and `status` and `dry_run` say what a run would do.

The command line and the Python API both call them. A *step* builds one partition of an asset. Its output in the store
is an *artifact*, which is identified by a hash called its *fingerprint*. A step is *fresh* if that is up to date, and
otherwise *stale* or *missing*. A *plan* lists an experiment's steps, and a sweep has a plan for each *variant*, or
combination of its values. The *home* is the folder that holds the store. A *verdict* is a report's answer to its
study's question.
"""

import logging
import pkgutil
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from assets.experiment.sweeps import value_at, variants_of
from assets.games import GameCheck, games_played_by
from assets.planner.keeping import keep_run
from assets.planner.needs import Durations, Needs, combined_needs, estimate_needs
from assets.planner.plan import Step, make_plan
from assets.planner.run_state import RunState
from assets.planner.selection import Selection
from assets.planner.sources import with_imports
from assets.planner.status import AssetState, PlanStatus, statuses_of
from assets.registry import GRAPH, STUDIES, place_of
from assets.settings import Experiment
from ops.envs.hosting import hosting_games
from ops.report.settings import PAGE, SUMMARY
from pipeline.experiments import PRESET_MODEL_SIZES, ExperimentLike, as_experiment
from resources.errors import BadInput, CraftlineError
from resources.home.garbage import IRREPLACEABLE, frozen_claims
from resources.home.layout import Home
from resources.models.revisions import ModelResolver, NotOnHub
from resources.plugins import is_pinned
from resources.runtime.progress import console, say
from resources.store.artifact import Artifact

if TYPE_CHECKING:  # it is slow to import, and `status` must be quick
    from ops.report.sweep import PooledVerdict

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageOutcome:
    """A `StageOutcome` says how large one stage of `--until-decided` was, and what it found."""

    number: int
    arms: Sequence[str]
    seeds: int
    episodes: int
    verdict: str
    largest_gain: float | None
    line: str  # the same, in words


@dataclass(frozen=True)
class Decision:
    """A `Decision` says how a run with `--until-decided` went, stage by stage."""

    is_definite: bool
    ending: str  # why it stopped
    stages: Sequence[StageOutcome]
    overrides: Sequence[str]  # with these, the experiment is its last stage


@dataclass(frozen=True)
class Result:
    """A `Result` has the state of each of an experiment's steps, after a run or as `status` finds them."""

    assets: tuple[AssetState, ...]
    report: Path | None  # the report's folder, if it is up to date
    variants: Mapping[str, "Result"] = field(default_factory=dict)  # of a sweep, by name
    pooled: Mapping[str, "PooledVerdict"] = field(default_factory=dict)  # a sweep's verdicts over `seed`, by name
    decision: Decision | None = None
    run: str | None = None  # the name that the home keeps this run under

    @classmethod
    def of(cls, states: Iterable[AssetState]) -> Self:
        """Return the result of one experiment, or of one variant of a sweep, from its steps' states."""
        assets = tuple(states)
        for state in assets:
            if GRAPH[state.asset].is_report and state.state in ("fresh", "built", "reused"):
                return cls(assets, report=state.path)
        return cls(assets, report=None)

    @classmethod
    def of_sweep(cls, experiment: Experiment, variants: Mapping[str, "Result"]) -> "Result":
        """Combine the results of an experiment's variants. An artifact that several of them share is listed once."""
        if not experiment.sweep:
            return variants[experiment.name]

        distinct: dict[tuple[str, str | None], AssetState] = {}
        for result in variants.values():
            for state in result.assets:
                key = (state.name, state.fingerprint)
                if key not in distinct or state.state == "built":
                    distinct[key] = state
        return cls(tuple(distinct.values()), None, variants, _pool_over_seeds(experiment, variants))

    @property
    def summary(self) -> dict[str, Any] | None:
        """The summary is the content of the report's `summary.json`, or None without an up-to-date report."""
        return Artifact.open(self.report).read_json(SUMMARY) if self.report else None

    @property
    def state_counts(self) -> str:
        """The counts say how many partitions are in each state, as in "12 built, 3 reused."."""
        counts = Counter(state.state for state in self.assets)
        return ", ".join(f"{count} {state_name}" for state_name, count in counts.items()) + "."

    def __repr__(self) -> str:
        """Sum the result up, since its steps may number thousands."""
        summary = self.summary or {}
        shown = {"run": self.run, "verdict": summary.get("verdict"), "variants": len(self.variants)}
        details = "".join(f" {name}: {value}." for name, value in shown.items() if value)
        return f"<Result {self.state_counts}{details}>"

    def _repr_html_(self) -> str:
        """Show the findings in a notebook, with the report's page under them."""
        from ops.display.pages import render_page  # these are slow to import
        from ops.report.table import pooled_table

        texts = []
        for name, result in (self.variants or {"": self}).items():
            summary = result.summary
            if summary:
                texts.append(f"{name}\n{results_table(summary)}".strip())
        texts += [pooled_table(name, verdict) for name, verdict in self.pooled.items()]
        return render_page(
            "display/notebook.html.jinja",
            heading=f"{self.run}: {self.state_counts}" if self.run else self.state_counts,
            texts=texts,
            page=Artifact.open(self.report).read_bytes(PAGE).decode() if self.report else None,
        )

    def path(self, asset: str, partition: str | int | None = None) -> Path:
        """Return an artifact's folder, as in `result.path("awr_policy", "real/0")`."""
        if self.variants:
            raise KeyError(f"Ask one of this sweep's variants, as in result.variants[{next(iter(self.variants))!r}].")

        wanted = (asset, None if partition is None else str(partition))
        for state in self.assets:
            if (state.asset, state.partition) == wanted and state.path:
                return state.path
        raise KeyError(f"There is no artifact for {wanted}.")


def results_table(summary: Mapping[str, Any]) -> str:
    """Show any study's `summary.json` as text, by the function that the study names for that."""
    study = STUDIES[summary.get("study", "main")]
    return pkgutil.resolve_name(study.results_table)(summary)


def _pool_over_seeds(experiment: Experiment, results: Mapping[str, Result]) -> dict[str, "PooledVerdict"]:
    """Return the verdicts of variants that differ only in `seed`, taken together, by name."""
    if "seed" not in experiment.sweep:
        return {}
    with_reports = [
        variant for variant in variants_of(experiment) if variant.study == "main" and results[variant.name].report
    ]
    if len(with_reports) < 2:
        return {}

    # These import Polars and SciPy, which `status` can usually do without.
    from ops.report.sweep import pooled_verdicts
    from pipeline.commands.entries import entry_of, seed_groups_in

    entries = {variant.name: entry_of(variant, results[variant.name].assets) for variant in with_reports}
    return pooled_verdicts(seed_groups_in(experiment, entries))


class RunFailed(CraftlineError):
    """Some steps failed. `result` says which, and what was built all the same. `logs` has each one's log, by name."""

    def __init__(self, result: Result, first: CraftlineError, logs: Mapping[str, str | None] | None = None) -> None:
        names_by_reason: dict[str | None, list[str]] = {}
        for state in result.assets:
            if state.state == "failed":
                names_by_reason.setdefault(state.reason, []).append(state.name)

        lines = [f"{', '.join(names)} failed: {reason}" for reason, names in names_by_reason.items()]
        super().__init__("\n".join(lines), file=first.file, field=first.field)
        self.result = result
        self.logs = logs or {}


def materialize(
    experiment: ExperimentLike,
    home: Path | str | None = None,
    *,
    until: str | None = None,
    assets: Sequence[str] = (),
    partitions: str | None = None,
    rebuild: Sequence[str] = (),
) -> Result:
    """Build what is missing or stale, wherever `execution` says. Raise `RunFailed` if a step fails.

    `until` stops at an asset. `assets` and `partitions`, such as `"0-9"`, choose as `craftline backfill` does.
    The assets in `rebuild` are set aside and made again, past the label cache.
    """
    experiment = as_experiment(experiment, home)
    opened_home = Home.at(home)
    selection = Selection(assets, partitions)
    if rebuild:
        foreseen, _ = dry_run(experiment, home, until=until, selection=selection, rebuild=rebuild)
        _set_aside([state for state in foreseen.assets if state.asset in rebuild], opened_home)
    return build_selection(experiment, opened_home, until, selection, is_kept=True)


def build_selection(
    experiment: Experiment, home: Home, until: str | None, selection: Selection, *, is_kept: bool
) -> Result:
    """Build the chosen part of an experiment. Unless it `is_kept`, it gets no name in the home's list of runs."""
    run_states: dict[str, RunState] = {}  # by variant
    with ExitStack() as stack:
        with console.status("Planning"):
            for variant in variants_of(experiment):
                run_state = RunState(variant, home, until, selection)
                run_states[variant.name] = stack.enter_context(closing(run_state))
        run_name = None
        if is_kept:
            run_name = keep_run(experiment, home, [run_state.plan for run_state in run_states.values()]).name
        _build_pending(run_name or experiment.name, list(run_states.values()))

    results = {}
    errors: dict[str, CraftlineError] = {}  # by step name
    for name, run_state in run_states.items():
        results[name] = Result.of(run_state.states[node] for node in run_state.plan.nodes)
        errors.update({node.name: error for node, error in run_state.errors.items()})
    result = replace(Result.of_sweep(experiment, results), run=run_name)

    if errors:
        first_error = next(iter(errors.values()))
        raise RunFailed(result, first_error, logs={name: error.log for name, error in errors.items()})
    return result


def _build_pending(experiment_name: str, run_states: Sequence[RunState]) -> None:
    """Run the variants that have something to build or report. If none has, Dagster is not even imported."""
    finished = [run_state for run_state in run_states if not run_state.pending]
    unfinished = [run_state for run_state in run_states if run_state.pending]
    if finished:  # the others' games are checked as their run begins
        check_games = GameCheck.of_plans([run_state.status for run_state in finished])
        check_games()
    if not unfinished:
        return

    to_build = {step.fingerprint for run_state in unfinished for step in run_state.to_build}
    planned = {step.fingerprint for run_state in run_states for step in run_state.plan.steps.values()}
    say(f"{experiment_name}: {len(to_build)} of {len(planned)} artifacts to build, in {unfinished[0].home.root}")

    from pipeline.executors.local import open_workers, warm_up  # slow to import

    with open_workers(unfinished) as workers:
        if workers:
            steps = [step for run_state in unfinished for step in run_state.to_build]
            warm_up(workers, steps, unfinished[0].plan.experiment.execution)

        from pipeline.orchestration.jobs import run_in_process  # Dagster takes seconds, in which the workers start

        run_in_process(unfinished, workers)


def _set_aside(states: Sequence[AssetState], home: Home) -> None:
    """Move these steps' artifacts out of the store, so that they are built again, unless a command is using one."""
    addresses = [(state.asset, state.fingerprint) for state in states if state.fingerprint]
    if not addresses:
        return

    home.require_writable()
    with frozen_claims(home) as in_use:
        for asset, fingerprint in addresses:
            if (asset, fingerprint) in in_use:
                raise BadInput(
                    f"--rebuild: a running command is using {asset}. Wait for it, or stop it.", field="rebuild"
                )
        for asset, fingerprint in addresses:
            home.store.prepare_rebuild(asset, fingerprint)


def status(experiment: ExperimentLike, home: Path | str | None = None) -> Result:
    """Say what is fresh, missing or stale, and on SLURM what is queued, running or failed. Nothing is written."""
    experiment = as_experiment(experiment, home)
    opened_home = Home.at(home)
    states_by_variant = {}
    for plan_status in statuses_of(variants_of(experiment), opened_home):
        states_by_variant[plan_status.plan.experiment.name] = list(plan_status.states.values())

    is_unfinished = any(state.state != "fresh" for states in states_by_variant.values() for state in states)
    if experiment.execution.executor == "slurm" and is_unfinished and opened_home.jobs.is_dir():
        from pipeline.executors.slurm import JobStatus  # slow to import

        job_status = JobStatus(experiment, opened_home)
        for name, states in states_by_variant.items():
            states_by_variant[name] = [job_status.applied_to(state) for state in states]

    return Result.of_sweep(experiment, {name: Result.of(states) for name, states in states_by_variant.items()})


def dry_run(
    experiment: Experiment,
    home: Path | str | None = None,
    *,
    until: str | None = None,
    selection: Selection | None = None,
    rebuild: Sequence[str] = (),
) -> tuple[Result, Needs]:
    """Say what a run would build, and what labels, disk, GPU memory and time it would need. Nothing is built.

    Unlike `status`, this asks the hub for the model's revision. It also tries out a user's game, template and learner,
    and refuses what a run would.
    """
    opened_home = Home.at(home)
    durations = Durations(opened_home.store)
    statuses = {}
    needs_by_variant = []
    counted_fingerprints: set[str] = set()  # so that a step that variants share is counted once
    for variant in variants_of(experiment):
        foreseen = _foresee(with_imports(variant, opened_home), opened_home, until, selection, rebuild)
        statuses[variant.name] = foreseen.status
        needs_by_variant.append(_needs_of(foreseen.status_for_sizing, opened_home, durations, counted_fingerprints))
        counted_fingerprints |= {step.fingerprint for step in foreseen.status_for_sizing.plan.steps.values()}

    results = {name: Result.of(plan_status.states.values()) for name, plan_status in statuses.items()}
    result = Result.of_sweep(experiment, results)
    _require_rebuildable(rebuild, result)
    _try_users_code(list(statuses.values()), opened_home)
    return result, combined_needs(needs_by_variant)


class _Foreseen(NamedTuple):
    status: PlanStatus
    status_for_sizing: PlanStatus  # it also has the steps that need a model whose revision is unknown


def _foresee(
    experiment: Experiment, home: Home, until: str | None, selection: Selection | None, rebuild: Sequence[str]
) -> _Foreseen:
    """Plan a run. If the hub can't be reached for a preset's model, the run is sized by that model's published size."""
    try:
        plan = make_plan(experiment, ModelResolver(home.models, online=True), until, selection)
    except NotOnHub as error:
        section = (error.field or "labeller.model").removesuffix(".model")
        settings = value_at(experiment, section)
        if settings.model not in PRESET_MODEL_SIZES:
            raise
        log.warning(
            "The hub gave no answer for %s. This uses its published size; a run needs the model.", settings.model
        )

        offline = ModelResolver(home.models, online=False)
        plan = make_plan(experiment, offline, until, selection)
        offline.assume(settings.model, settings.revision, PRESET_MODEL_SIZES[settings.model])
        plan_for_sizing = make_plan(experiment, offline, until, selection)
        return _Foreseen(PlanStatus(plan, home, rebuild), PlanStatus(plan_for_sizing, home, rebuild))

    plan_status = PlanStatus(plan, home, rebuild)
    return _Foreseen(plan_status, plan_status)


def _needs_of(plan_status: PlanStatus, home: Home, durations: Durations, counted: Collection[str]) -> Needs:
    needs = estimate_needs(plan_status, durations, counted)
    if not plan_status.plan.experiment.labeller.has_writer:
        return needs

    from pipeline.commands.paid_calls import estimate_writer_needs  # it imports JAX, to play for a sample of prompts

    with hosting_games():
        dataset, play = estimate_writer_needs(plan_status, home.store, counted)
    return replace(
        needs,
        writer_calls=dataset.calls + play.calls,
        writer_tokens=dataset.tokens + play.tokens,
        writer_calls_in_play=play.calls,
        writer_tokens_in_play=play.tokens,
    )


def _require_rebuildable(rebuild: Sequence[str], foreseen: Result) -> None:
    planned_assets = dict.fromkeys(state.asset for state in foreseen.assets)
    rebuildable = [asset for asset in planned_assets if asset not in IRREPLACEABLE]
    for asset in rebuild:
        if asset and asset not in rebuildable:  # an empty name rebuilds nothing
            message = f"--rebuild: this run can't make {asset}. It makes {', '.join(rebuildable)}."
            raise BadInput(message, field="rebuild")


def _try_users_code(statuses: Sequence[PlanStatus], home: Home) -> None:
    """Run the parts of a run's preflight that use the user's own game, template or learner. No model is loaded."""
    check_games = GameCheck.of_plans(statuses)
    check_games()

    tried = []
    for plan_status in statuses:
        plan = plan_status.plan
        to_build_here = [
            step
            for node, step in plan.steps.items()
            if plan_status.states[node].state != "fresh" and place_of(step.asset, plan.experiment.execution) == "here"
        ]
        if not any(_runs_users_code(step) for step in to_build_here):
            continue

        from assets.preflight import Preflight  # slow to import

        preflight = Preflight.of(plan, to_build_here, home.store).without_models()
        if preflight not in tried:
            tried.append(preflight)
            preflight()


def _runs_users_code(step: Step) -> bool:
    return bool(games_played_by(step)) or any(is_pinned(name) for name in step.locations)
