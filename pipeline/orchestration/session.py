"""The work of one command, or of one run from the UI.

Steps are built as soon as their inputs are there, whichever of Dagster's steps has its turn. That one waits for its
own partitions, reports whatever ends meanwhile, and fails if one of its own did.
"""

import functools
import os
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import dagster as dg

from assets.games import GameCheck
from assets.planner.plan import AssetPartition, Step
from assets.planner.run_state import RunState
from assets.preflight import Preflight
from assets.registry import place_of
from assets.settings import VARIANT_MARK
from assets.tracking import is_tracked
from pipeline.executors.dispatcher import Dispatcher
from pipeline.executors.executor import Event, StepResult
from pipeline.executors.local import InProcessExecutor, PoolExecutor, start_trial, workers_for
from pipeline.orchestration.reporter import Reporter
from pipeline.orchestration.watcher import Watcher
from resources.cluster.worker_pool import POOL_VARIABLE, WorkerPool, shared_pool
from resources.home.layout import Home

if TYPE_CHECKING:
    from resources.tracking.mlflow_tracker import Tracker

MOST_NAMED = 10


class Request(NamedTuple):
    run_state: RunState
    steps: Sequence[Step]  # to build or, if they are in the store, to report
    run_id: str
    later: Sequence[Step] = ()  # those that a backfill's other runs will build, to try out now


@dataclass
class Variant:
    """An experiment, or one variant of a sweep, on its way."""

    run_state: RunState
    steps: Sequence[Step]
    dispatcher: Dispatcher
    reporter: Reporter
    unreported: deque[Event] = field(default_factory=deque)


class Session:
    def __init__(self, home: Home) -> None:
        self._home, self._stack = home, ExitStack()
        self.variants: dict[str, Variant] = {}
        self.crash: Exception | None = None  # which is no step's failure. Dagster keeps only its text
        self._pool: WorkerPool | None = None

    @functools.cached_property
    def tracker(self) -> "Tracker":
        from resources.tracking.mlflow_tracker import Tracker  # slow to import, and labelling doesn't need it

        return Tracker(self._home)

    def begin(self, requests: Sequence[Request]) -> None:
        """Refuses now what would fail after hours."""
        self._start_workers(requests)
        self._check_games(requests)
        self._watcher = Watcher(self._home.store)
        trials: list[Preflight] = []
        try:
            for request in requests:
                if (trial := self._add(request)) and trial not in trials:
                    trials.append(trial)
        finally:
            self._stack.callback(self._watcher.close)  # so that it stops first
        waits = [start_trial(self._pool, trial) if self._pool else trial for trial in trials]
        if any(is_tracked(step.asset) for request in requests for step in request.steps):
            _ = self.tracker
        self._advance()  # the workers that have no trial needn't wait
        for wait in waits:
            wait()

    def build(
        self,
        context: dg.OpExecutionContext,
        name: str,
        own: Collection[AssetPartition],
        after: Collection[AssetPartition],
    ) -> Iterator[dg.AssetMaterialization]:
        """Until all of `own` have ended. If one fails, Dagster won't start the steps `after`, so it sees to those."""
        if self.crash:  # it may have lost a step, which would be waited for in vain
            raise self.crash
        variant = self.variants[name]
        variant.reporter.context = context
        try:
            yield from self._wait_for(variant, own)
            if self.failure_of(name, own):
                yield from self._wait_for(variant, after)
        except Exception as error:
            self.crash = error
            raise

    def failure_of(self, name: str, nodes: Collection[AssetPartition]) -> dg.Failure | None:
        states = map(self.variants[name].run_state.states.__getitem__, nodes)
        lines = [
            f"{state.name} {'failed' if state.state == 'failed' else 'is blocked'}: {state.reason}"
            for state in states
            if state.state in ("failed", "blocked")
        ]
        more = [f"And {len(lines) - MOST_NAMED} more."] * (len(lines) > MOST_NAMED)
        return dg.Failure("\n".join([*lines[:MOST_NAMED], *more])) if lines else None

    def close(self) -> None:
        """Cancels the jobs that are left, and stops the workers, which save their progress."""
        self._stack.close()
        if "tracker" in vars(self):
            self.tracker.close()

    def _start_workers(self, requests: Sequence[Request]) -> None:
        socket = os.environ.get(POOL_VARIABLE)
        if workers := workers_for([request.run_state for request in requests], is_shared=bool(socket)):
            self._pool = shared_pool(socket) if socket else self._stack.enter_context(closing(WorkerPool()))
            self._pool.resize(workers)

    def _check_games(self, requests: Sequence[Request]) -> None:
        """No step may start before this ends, or it could add to the store from a game that has changed."""
        check = GameCheck.of_plans([request.run_state.status for request in requests])
        if check:
            wait = start_trial(self._pool, check) if self._pool else check
            wait()

    def _add(self, request: Request) -> Preflight | None:
        run_state, steps, run_id, later = request
        experiment = run_state.plan.experiment
        for step in (step for step in steps if step.node not in run_state.errors):
            run_state.states.pop(step.node, None)  # it is to be reported again
        reporter = self._stack.enter_context(closing(Reporter(run_state, run_id, lambda: self.tracker)))

        def watch(step: Step) -> None:
            title = f"{step.name} {experiment.name.partition(VARIANT_MARK)[2]}".strip()
            self._watcher.watch(step, title, functools.partial(reporter.progress, step))

        here = PoolExecutor(run_state, run_id, self._pool) if self._pool else InProcessExecutor(run_state, run_id)
        unsettled = [step for step in steps if step.node not in run_state.errors]
        dispatcher = self._stack.enter_context(closing(Dispatcher(run_state, unsettled, run_id, here, watch)))
        self.variants[experiment.name] = Variant(run_state, steps, dispatcher, reporter)
        dispatcher.check(to_build := run_state.to_build_among([*steps, *later]))
        local = [step for step in to_build if place_of(step.asset, experiment.execution) == "here"]
        return Preflight.of(run_state.plan, local, self._home.store) if local else None

    def _wait_for(self, variant: Variant, nodes: Collection[AssetPartition]) -> Iterator[dg.AssetMaterialization]:
        left, states = list(nodes), variant.run_state.states
        while True:
            while variant.unreported:
                yield from variant.reporter.report(variant.unreported.popleft())
                if self._pool:  # its workers must not wait for the reporting
                    self._advance(variant)
            while left and left[-1] in states:
                left.pop()
            if not left:
                return
            self._advance(variant)
            if not variant.unreported:
                time.sleep(0.02)

    def _advance(self, current: Variant | None = None) -> None:
        """Workers that one variant leaves idle are given the others' steps."""
        for variant in self.variants.values():
            execution = variant.run_state.plan.experiment.execution
            is_local = execution.executor == "local" and not execution.queue.enabled
            if variant is current or (self._pool and is_local):
                for event in variant.dispatcher.advance():
                    variant.unreported.append(event)
                    if isinstance(event, StepResult):
                        self._watcher.forget(event.step)
