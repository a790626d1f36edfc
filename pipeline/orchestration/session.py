"""A session does the work of one command, or of one run from the UI, behind Dagster's steps.

The planner's steps are built as soon as their inputs are there, whichever of Dagster's steps has its turn. That
Dagster step waits for its own partitions, reports whatever ends meanwhile, and fails if one of its own did.

A `Step` builds one partition of an asset, which is its *node*, and a `RunState` says which steps a run has to build. A
*variant* is one combination of the values that a sweep tries. Each variant has a *dispatcher*, which sends its steps to
the executor of their *place* (this machine, SLURM or a queue), and a *reporter*, which tells Dagster and MLflow of
them. A *trial*, such as the *preflight*, tries out the game or the model, so that bad input is refused early.
"""

import functools
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import dagster as dg

from assets.games import GameCheck
from assets.planner.plan import AssetPartition, Step
from assets.planner.run_state import RunState
from assets.preflight import Preflight
from assets.registry import place_of
from assets.settings import VARIANT_MARK
from assets.to_dagster import asset_key, partition_key
from assets.tracking import is_tracked
from ops.execution.settings import Place
from pipeline.executors.dispatcher import Dispatcher
from pipeline.executors.executor import Event, Executor, StepResult
from pipeline.executors.local import InProcessExecutor, PoolExecutor, Workers, open_workers, start_trial
from pipeline.orchestration.reporter import Reporter
from pipeline.orchestration.watcher import Watcher
from resources.errors import CraftlineError
from resources.home.layout import Home
from resources.runtime.processes import freeze_imports

if TYPE_CHECKING:
    from resources.tracking.mlflow_tracker import Tracker

_MOST_FAILURES_NAMED = 10

# A session asks less and less often for news of a long step, since each asking takes time from the workers.
_SHORTEST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.2
_PAUSE_GROWTH = 1.02

PlanVariant = Callable[[str], RunState]
"""A function that plans the experiment, or the variant of its sweep, that has this name."""


class BuildRequest(NamedTuple):
    """A `BuildRequest` is what one Dagster run asks of one experiment, or of one variant of a sweep."""

    run_state: RunState
    steps: Sequence[Step]  # to build or, if they are in the store, to report
    dagster_run_id: str
    later_steps: Sequence[Step] = ()  # those that a backfill's other runs will build, to try out now
    chosen_assets: Collection[str] = ()  # in a run of assets, those that have a Dagster step
    needs_trials: bool = True  # false if an earlier run of its backfill has passed them for this very plan


@dataclass
class VariantRun:
    """A `VariantRun` is the work under way for one `BuildRequest`."""

    run_state: RunState
    steps: Sequence[Step]
    chosen_assets: Collection[str]
    dispatcher: Dispatcher
    reporter: Reporter
    unreported: deque[Event] = field(default_factory=deque)
    preflight: Preflight | None = None

    @property
    def is_all_local(self) -> bool:
        """All of the variant's steps are built on this machine, with no queue."""
        execution = self.run_state.plan.experiment.execution
        return execution.executor == "local" and not execution.queue.enabled

    def failure_among(self, nodes: Collection[AssetPartition]) -> dg.Failure | None:
        """Return the error for a Dagster step to raise if any of these ended steps failed or was blocked."""
        lines = []
        for node in nodes:
            state = self.run_state.states[node]
            if state.state == "failed":
                lines.append(f"{state.name} failed: {state.reason}")
            elif state.state == "blocked":
                lines.append(f"{state.name} is blocked: {state.reason}")
        if not lines:
            return None

        named = lines[:_MOST_FAILURES_NAMED]
        if len(lines) > len(named):
            named.append(f"And {len(lines) - len(named)} more.")
        return dg.Failure("\n".join(named))


class Session:
    """A `Session` has steps built and reported, for all the variants that share its workers.

    Call `begin` once, then `build` from each Dagster step, then `close`. Without `workers`, it finds its own.
    """

    def __init__(self, home: Home, workers: Workers | None = None) -> None:
        self.variants: dict[str, VariantRun] = {}  # by name
        self.crash: Exception | None = None  # an error that is no step's failure. Dagster keeps only its text
        self._home = home
        self._cleanups = ExitStack()
        self._workers = workers

    def begin(self, requests: Sequence[BuildRequest]) -> None:
        """Start the workers and the first steps, and raise now for whatever would fail after hours."""
        if self._workers is None:
            self._workers = self._cleanups.enter_context(open_workers([request.run_state for request in requests]))

        # No step may start before this ends, or it could add to the store from a game that has changed.
        untried = [request.run_state.status for request in requests if request.needs_trials]
        game_check = GameCheck.of_plans(untried) if untried else None
        if game_check:
            wait_for_game_check = self._start_trial(game_check)
            wait_for_game_check()

        self._watcher = Watcher(self._home.store)
        preflights: list[Preflight] = []
        try:
            for request in requests:
                variant = self._add_variant(request)
                to_build = request.run_state.to_build_among([*request.steps, *request.later_steps])
                variant.dispatcher.check(to_build)
                if request.needs_trials:
                    variant.preflight = self._preflight_for(request.run_state, to_build)
                if variant.preflight and variant.preflight not in preflights:
                    preflights.append(variant.preflight)
        finally:
            self._cleanups.callback(self._watcher.close)  # it is added last, so that it stops first

        waits = [self._start_trial(preflight) for preflight in preflights]
        if any(is_tracked(step.asset) for request in requests for step in request.steps):
            _ = self._tracker  # which raises if MLflow can't be used
        freeze_imports()
        self._advance()  # the workers that have no trial needn't wait
        for preflight, wait in zip(preflights, waits, strict=True):
            try:
                wait()
            except CraftlineError as error:
                self._mark_refused(preflight, error)
                raise

    def report_refused(self, context: dg.OpExecutionContext) -> Iterator[dg.AssetCheckEvaluation]:
        """After `begin` has raised, have the steps that are at fault turn red, and yield the checks that they fail."""
        for variant in self.variants.values():
            run_state = variant.run_state
            for node, error in run_state.errors.items():
                variant.reporter.show_as_failed(context, run_state.plan.steps[node], error)
            yield from variant.reporter.check_evaluations(context.instance, run_state.errors)

    def build(
        self,
        context: dg.OpExecutionContext,
        variant: VariantRun,
        nodes: Collection[AssetPartition],
        nodes_behind: Collection[AssetPartition],
    ) -> Iterator[dg.AssetMaterialization]:
        """Keep the work going until all of `nodes` have ended, and yield every materialisation that comes meanwhile.

        If one of them fails, Dagster won't start the steps of `nodes_behind`. So this then waits for those too.
        """
        if self.crash:  # it may have lost a step, which would be waited for in vain
            raise self.crash

        variant.reporter.context = context
        try:
            yield from self._wait_for(variant, nodes)
            if variant.failure_among(nodes):
                yield from self._wait_for(variant, nodes_behind)
        except Exception as error:
            self.crash = error
            raise

    @property
    def reached_partitions(self) -> set[tuple[dg.AssetKey, str | None]]:
        """Dagster has been told that these partitions are built, or that they have failed."""
        reached = set()
        for name, variant in self.variants.items():
            nodes = {*variant.run_state.errors, *(step.node for step in variant.steps)}
            for node in nodes & variant.run_state.states.keys():
                if variant.run_state.states[node].state != "blocked":
                    reached.add((asset_key(name, node.asset), partition_key(*node)))
        return reached

    def close(self) -> None:
        """Cancel the jobs that are left, and stop the workers, which save their progress."""
        self._cleanups.close()
        was_tracker_opened = "_tracker" in vars(self)
        if was_tracker_opened:
            self._tracker.close()

    @functools.cached_property
    def _tracker(self) -> "Tracker":
        from resources.tracking.mlflow_tracker import Tracker  # slow to import, and labelling doesn't need it

        return Tracker(self._home)

    def _start_trial(self, trial: Callable[[], None]) -> Callable[[], None]:
        return start_trial(self._workers, trial, self._home.store.kept_code)

    def _mark_refused(self, preflight: Preflight, error: CraftlineError) -> None:
        """Mark as failed the steps that a preflight's error names, in each variant that has that preflight."""
        names = set(error.steps)
        for variant in self.variants.values():
            if variant.preflight != preflight:
                continue
            for step in variant.run_state.to_build:
                if step.name in names:
                    variant.run_state.mark_failed(step, error)

    def _preflight_for(self, run_state: RunState, steps: Sequence[Step]) -> Preflight | None:
        """Return a trial of what those of `steps` that are built on this machine will load."""
        execution = run_state.plan.experiment.execution
        local_steps = [step for step in steps if place_of(step.asset, execution) == "here"]
        return Preflight.of(run_state.plan, local_steps, self._home.store) if local_steps else None

    def _add_variant(self, request: BuildRequest) -> VariantRun:
        run_state = request.run_state
        name = run_state.plan.experiment.name
        steps_to_send = [step for step in request.steps if step.node not in run_state.errors]
        for step in steps_to_send:
            run_state.states.pop(step.node, None)  # a step that was reused is to be reported again

        reporter = Reporter(run_state, request.dagster_run_id, lambda: self._tracker)
        self._cleanups.callback(reporter.close)

        def watch(step: Step) -> None:
            variant_suffix = name.partition(VARIANT_MARK)[2]
            title = f"{step.name} {variant_suffix}".strip()
            self._watcher.watch(step, title, functools.partial(reporter.report_progress, step))

        dispatcher = Dispatcher(run_state, steps_to_send, self._executor_opener(request), on_sent=watch)
        self._cleanups.callback(dispatcher.close)

        self.variants[name] = VariantRun(run_state, request.steps, request.chosen_assets, dispatcher, reporter)
        return self.variants[name]

    def _executor_opener(self, request: BuildRequest) -> Callable[[Place], Executor]:
        """Return a function that gives the executor of each place, for this request."""
        run_state = request.run_state
        local: Executor
        if self._workers:
            local = PoolExecutor(run_state, request.dagster_run_id, self._workers)
        else:
            local = InProcessExecutor(run_state, request.dagster_run_id)

        def open_executor(place: Place) -> Executor:
            if place == "here":
                return local

            from pipeline.executors.queue import QueueExecutor  # a laptop's run loads neither of these
            from pipeline.executors.slurm import SlurmExecutor

            executor_class = QueueExecutor if place == "queue" else SlurmExecutor
            return executor_class(run_state.plan.experiment, run_state.home, request.dagster_run_id)

        return open_executor

    def _wait_for(self, variant: VariantRun, nodes: Collection[AssetPartition]) -> Iterator[dg.AssetMaterialization]:
        awaited = list(nodes)
        pause = _SHORTEST_PAUSE_SECONDS
        while True:
            while variant.unreported:
                pause = _SHORTEST_PAUSE_SECONDS
                yield from variant.reporter.report(variant.unreported.popleft())
                if self._workers:  # its workers must not wait for the reporting
                    self._advance(variant)

            # Only the end of the list is looked at, since there may be thousands of steps, and this runs often.
            while awaited and awaited[-1] in variant.run_state.states:
                awaited.pop()
            if not awaited:
                return

            self._advance(variant)
            if not variant.unreported:
                time.sleep(pause)
                pause = min(pause * _PAUSE_GROWTH, _LONGEST_PAUSE_SECONDS)

    def _advance(self, current: VariantRun | None = None) -> None:
        """Move the current variant's work along, and give the workers that it leaves idle the other variants' steps."""
        for variant in self.variants.values():
            if variant is current or (self._workers and variant.is_all_local):
                for event in variant.dispatcher.advance():
                    variant.unreported.append(event)
                    if isinstance(event, StepResult):
                        self._watcher.forget(event.step)


class SessionResource:
    """A `SessionResource` is the Dagster resource through which every op and asset reaches the run's session.

    The command line begins its session before the run. A run from the UI gives `plan_variant` instead, and its session
    is begun by its first Dagster step, which knows what was selected.
    """

    def __init__(self, session: Session, plan_variant: PlanVariant | None = None) -> None:
        self._session = session
        self._plan_variant = plan_variant  # until the session has been begun
        self._refusal: Exception | None = None

    def begun_session(
        self, context: dg.OpExecutionContext, make_requests: Callable[[PlanVariant], list[BuildRequest]]
    ) -> Generator[dg.AssetCheckEvaluation, None, Session]:
        """Return the session, after beginning it with `make_requests` if nobody has yet.

        If it is refused, this yields the checks that the refusal fails, and then raises.
        """
        plan_variant = self._plan_variant
        if plan_variant:
            self._plan_variant = None
            try:
                with errors_as_dagster_failures():
                    self._session.begin(make_requests(plan_variant))
            except Exception as error:  # noqa: BLE001 - it is raised below
                self._refusal = error
                yield from self._session.report_refused(context)

        # What is refused once is refused to every step, or the next would go on without its preflight.
        if self._refusal:
            raise self._refusal
        return self._session


@contextmanager
def errors_as_dagster_failures() -> Iterator[None]:
    """Have a user's mistake fail the Dagster step or tick with the message that the command line would give."""
    try:
        yield
    except CraftlineError as error:
        raise dg.Failure(error.message) from None
