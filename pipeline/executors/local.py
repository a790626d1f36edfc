"""Steps on this machine: one at a time in this process, or side by side in a pool of workers."""

import functools
import heapq
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from assets.build import ensure
from assets.planner.plan import Step
from assets.planner.run_state import RunState
from assets.registry import place_of
from ops.execution.settings import ExecutionSettings
from pipeline.executors.executor import Event, Failure, StepResult, ticket_of
from resources.cluster.worker_pool import Owner, WorkerPool
from resources.errors import BadInput
from resources.plugins import as_planned
from resources.runtime.capacity import Environment, Machine
from resources.runtime.processes import this_process
from resources.store.store import ArtifactStore

WORKER_BYTES = 2_500_000_000  # JAX, torch, a compiled game and a step's buffers, without a model


class InProcessExecutor:
    """Steps go in the plan's order, so that each model is loaded as few times as can be."""

    poll_seconds = 0.0

    def __init__(self, run_state: RunState, run_id: str) -> None:
        self._build = functools.partial(_build, run_state.home.store, run_state.plan.experiment.execution, run_id)
        self._places = {node: place for place, node in enumerate(run_state.plan.nodes)}
        self._waiting: list[tuple[int, Step]] = []

    def check(self, assets: Collection[str]) -> None:
        pass

    def add(self, step: Step) -> None:
        heapq.heappush(self._waiting, (self._places[step.node], step))

    def poll(self, upcoming: Collection[str]) -> list[Event]:
        _, step = heapq.heappop(self._waiting)
        return [_result(step, self._build(step, lambda: False))]

    def summary(self) -> str:
        return ""

    def close(self) -> None:
        self._waiting.clear()


class PoolExecutor(InProcessExecutor):
    """An earlier run's steps go first, and a later one's fill the workers that are left."""

    def __init__(self, run_state: RunState, run_id: str, pool: WorkerPool) -> None:
        super().__init__(run_state, run_id)
        self._pool, self._owner, self._began = pool, _new_owner(), time.time()
        self._steps: dict[str, Step] = {}  # by ticket

    def add(self, step: Step) -> None:
        self._steps[ticket := ticket_of(step)] = step
        # Steps that run a model take longest, and one of them left to the end would have the other workers idle.
        is_quick = not any(map(vars(step.recipe).get, ("labeller", "llm")))
        priority = (self._began, is_quick, self._places[step.node])
        self._pool.submit(self._owner, ticket, step.name, functools.partial(self._build, step), priority)

    def poll(self, upcoming: Collection[str]) -> list[Event]:
        events: list[Event] = []
        for ticket, is_own, outcome, problem in self._pool.collect(self._owner):
            result = _result(self._steps.pop(ticket), Failure(message=problem) if problem else outcome)
            events.append(result if is_own else result._replace(built_by=None))
        return events

    def close(self) -> None:
        self._pool.withdraw(self._owner)


def _build(
    store: ArtifactStore, execution: ExecutionSettings, run_id: str, step: Step, should_stop: Callable[[], bool]
) -> bool | Failure:
    """Whether it had to be built."""
    try:
        with as_planned(store.code):
            made = ensure(step, store, execution, dagster_run_id=run_id, should_stop=should_stop, is_watched=True)
    except Exception as error:  # noqa: BLE001 - it fails this step, and the others go on
        return Failure.of(error, "The traceback is in the run's log, in `craftline ui`.")
    return made.was_built


def _result(step: Step, outcome: bool | Failure) -> StepResult:
    if isinstance(outcome, Failure):
        return StepResult(step, error=outcome.as_error())
    return StepResult(step, built_by={} if outcome else None)


def start_trial(pool: WorkerPool, trial: Callable[[], None]) -> Callable[[], None]:
    """A worker keeps what it loads for the trial. Returns a way to wait for it, which raises `BadInput` as it did."""
    owner = _new_owner()
    pool.submit(owner, owner.name, "the preflight", functools.partial(_try, trial), (0,))

    def wait() -> None:
        while not (finished := pool.collect(owner)):
            time.sleep(0.02)
        [(_, _, failure, problem)] = finished
        if failure:
            raise BadInput(failure.message, file=failure.file, field=failure.field)
        if problem:
            raise BadInput(f"The environment or the model can't be loaded. {problem}", field="execution.workers")

    return wait


def _try(trial: Callable[[], None], _: Any) -> Failure | None:
    try:
        trial()
    except Exception as error:  # noqa: BLE001 - it goes back to the run
        return Failure.of(error)
    return None


def _new_owner() -> Owner:
    return Owner(uuid.uuid4().hex, this_process())


def workers_for(run_states: Sequence[RunState], *, is_shared: bool = False) -> list[Environment]:
    """Each worker's variables. With none, this process does the work. A pool that `is_shared` always has one.

    Threads change rounding. So they follow from the machine and the plan, and never from how much of either is left.
    """
    execution = run_states[0].plan.experiment.execution
    machine = Machine.here(with_gpus=execution.device != "cpu")
    gpus_each = max(execution.tensor_parallel, execution.ppo_devices or 1)
    bytes_each = WORKER_BYTES + max(run_state.model_bytes for run_state in run_states)
    steps = [
        step
        for run_state in run_states
        for step in run_state.plan.steps.values()
        if place_of(step.asset, run_state.plan.experiment.execution) == "here"
    ]
    count = min(execution.workers or machine.room_for_workers(bytes_each, gpus_each), _width(steps))
    shares = machine.shares(count, gpus_each) if count > 1 or is_shared else []
    # What a shared pool's own workers hold is not free, but is theirs to use.
    return shares if execution.workers or is_shared else shares[: max(1, machine.free_bytes // bytes_each)]


def _width(steps: Sequence[Step]) -> int:
    """About the most that could be built at once: the most that are equally far from the start."""
    depths: dict[str, int] = {}
    for step in steps:
        depths[step.fingerprint] = 1 + max((depths.get(own, 0) for _, own in step.inputs), default=0)
    return max(Counter(depths.values()).values(), default=1)
