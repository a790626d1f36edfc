"""Steps are built on this machine either one at a time in this process, or side by side in a pool of workers.

Both executors are given steps by a dispatcher, which then polls them for results. A *step* builds one partition of an
asset, and a `RunState` has the *plan* that lists a run's steps in order. A *trial*, such as the *preflight*, loads the
game or the model before the long work starts, so that bad input is refused early.
"""

import functools
import heapq
import importlib
import os
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from assets.build import ensure
from assets.devices import keep_off_unwanted_gpus
from assets.planner.plan import Step
from assets.planner.run_state import PlannedRun, RunState
from assets.registry import KINDS, place_of
from ops.execution.settings import ExecutionSettings
from pipeline.executors.executor import Event, Failure, StepResult, step_id_of
from resources.cluster.worker_pool import POOL_VARIABLE, Requester, WorkerPool, connect_to_pool
from resources.errors import BadInput
from resources.plugins import using_kept_code
from resources.runtime.capacity import Machine, WorkerVariables
from resources.runtime.processes import freeze_imports, this_process
from resources.store.store import ArtifactStore

WORKER_BYTES = 2_500_000_000
"""The memory that a worker needs for JAX, torch, a compiled game and a step's buffers, without a model."""


class Workers(NamedTuple):
    """`Workers` are a run's share of a pool: the environment variables of each worker that it is to have there."""

    pool: WorkerPool
    environments: Sequence[WorkerVariables]


@dataclass(frozen=True)
class _StepBuilder:
    """A `_StepBuilder` holds all that building a step takes beside the step, and can be sent to a worker."""

    store: ArtifactStore
    execution: ExecutionSettings
    dagster_run_id: str

    def build(self, step: Step, should_stop: Callable[[], bool]) -> bool | Failure:
        """Return whether the step had to be built, or how it failed."""
        try:
            with using_kept_code(self.store.kept_code):
                ensured = ensure(
                    step,
                    self.store,
                    self.execution,
                    dagster_run_id=self.dagster_run_id,
                    should_stop=should_stop,
                    is_watched=True,
                )
        except Exception as error:  # noqa: BLE001 - it fails this step, and the others go on
            return Failure.of(error, "The traceback is in the run's log, in `craftline ui`.")
        return ensured.was_built


class _LocalExecutor:
    """A `_LocalExecutor` has what the two executors on this machine share."""

    poll_seconds = 0.0
    is_local = True
    can_wait_for_inputs = False

    def __init__(self, run_state: RunState, dagster_run_id: str) -> None:
        self._builder = _StepBuilder(run_state.home.store, run_state.plan.experiment.execution, dagster_run_id)
        self._position_in_plan = {node: position for position, node in enumerate(run_state.plan.nodes)}

    def check(self, assets: Collection[str]) -> None:
        """Accept every asset. It is the preflight that finds out whether this machine can build them."""

    def summary(self) -> str:
        """Return an empty string, since steps on this machine show their own progress."""
        return ""


class InProcessExecutor(_LocalExecutor):
    """An `InProcessExecutor` builds one step in this process each time that it is polled.

    Steps go in the plan's order, so that each model is loaded as few times as can be.
    """

    def __init__(self, run_state: RunState, dagster_run_id: str) -> None:
        super().__init__(run_state, dagster_run_id)
        self._waiting: list[tuple[int, Step]] = []  # a heap, by position in the plan

    def add(self, step: Step) -> None:
        """Keep the step for a later poll."""
        heapq.heappush(self._waiting, (self._position_in_plan[step.node], step))

    def poll(self, upcoming_assets: Collection[str]) -> list[Event]:
        """Build the waiting step that comes first in the plan, and return its result."""
        _, step = heapq.heappop(self._waiting)
        outcome = self._builder.build(step, should_stop=lambda: False)
        return [_result_of(step, outcome)]

    def close(self) -> None:
        """Drop the steps that are waiting."""
        self._waiting.clear()


class PoolExecutor(_LocalExecutor):
    """A `PoolExecutor` has steps built by a pool of worker processes, which other runs may share.

    An earlier run's steps go first, and a later one's fill the workers that are left.
    """

    def __init__(self, run_state: RunState, dagster_run_id: str, workers: Workers) -> None:
        super().__init__(run_state, dagster_run_id)
        self._pool, self._environments = workers
        self._requester = _new_requester()
        self._started_at = time.time()
        self._steps: dict[str, Step] = {}  # by step id

    def add(self, step: Step) -> None:
        """Submit the step to the pool."""
        step_id = step_id_of(step)
        self._steps[step_id] = step

        # Steps that run a model take longest, and one of them left to the end would have the other workers idle.
        is_quick = not _runs_a_model(step)
        priority = (self._started_at, is_quick, self._position_in_plan[step.node])
        work = functools.partial(self._builder.build, step)
        self._pool.submit(self._requester, step_id, step.name, work, priority, self._environments)

    def poll(self, upcoming_assets: Collection[str]) -> list[Event]:
        """Return the results of the steps that the workers have finished."""
        events: list[Event] = []
        for task in self._pool.collect(self._requester):
            outcome = Failure(message=task.problem) if task.problem else task.value
            result = _result_of(self._steps.pop(task.key), outcome)
            if not task.is_first_requester:  # another run built it, and this one reuses it
                result = result._replace(built_by=None)
            events.append(result)
        return events

    def close(self) -> None:
        """Withdraw this run's steps from the pool. Those that are under way save their progress."""
        self._pool.withdraw(self._requester)


def _result_of(step: Step, outcome: bool | Failure) -> StepResult:
    """Turn what `_StepBuilder.build` returned into an event."""
    if isinstance(outcome, Failure):
        return StepResult(step, error=outcome.as_error())
    was_built = outcome
    return StepResult(step, built_by={} if was_built else None)


def _runs_a_model(step: Step) -> bool:
    recipe = vars(step.recipe)
    return bool(recipe.get("labeller") or recipe.get("llm"))


def _new_requester() -> Requester:
    return Requester(uuid.uuid4().hex, this_process())


@contextmanager
def open_workers(run_states: Sequence[RunState]) -> Iterator[Workers | None]:
    """Join the pool of `craftline ui`, or start one for the block. Yield None if this process is to build the steps."""
    pool_socket = os.environ.get(POOL_VARIABLE)
    environments = workers_for(run_states, is_shared=bool(pool_socket))
    if not environments:
        yield None
    elif pool_socket:
        yield Workers(connect_to_pool(pool_socket), environments)
    else:
        with closing(WorkerPool()) as pool:
            yield Workers(pool, environments)


def warm_up(workers: Workers, steps: Sequence[Step], execution: ExecutionSettings) -> None:
    """Start as many workers as `steps` can keep busy, and have each import their ops. This doesn't wait for them."""
    local_steps = [step for step in steps if place_of(step.asset, execution) == "here"]
    if not local_steps:
        return

    pool, environments = workers
    ops = list(dict.fromkeys(KINDS[step.asset].op for step in local_steps))
    work = functools.partial(_import_ops, ops, execution)
    for _ in range(min(len(environments), _most_steps_at_once(local_steps))):
        requester = _new_requester()
        pool.submit(requester, requester.name, "the imports", work, priority=(0,), environments=environments)


def _import_ops(ops: Sequence[str], execution: ExecutionSettings, should_stop: Callable[[], bool]) -> None:
    """Import ops ahead of their steps. Nobody waits for this, so an op that can't be imported fails at its step."""
    keep_off_unwanted_gpus(execution)
    for op in ops:
        if should_stop():
            return
        importlib.import_module(op)
    freeze_imports()


def start_trial(workers: Workers | None, trial: Callable[[], None], kept_code: Path) -> Callable[[], None]:
    """Start a trial of the game or the model in a worker, which keeps what it loads for the steps to come.

    Return a function that waits for the trial, and raises `BadInput` if it failed. With no workers, that function is
    the trial itself.
    """
    trial = functools.partial(_try_as_planned, trial, kept_code)
    if workers is None:
        return trial

    pool, environments = workers
    requester = _new_requester()
    work = functools.partial(_run_trial, trial)
    pool.submit(requester, requester.name, "the preflight", work, priority=(0,), environments=environments)

    def wait() -> None:
        results = pool.collect(requester)
        while not results:
            time.sleep(0.02)
            results = pool.collect(requester)

        [result] = results
        failure: Failure | None = result.value
        if failure:
            refusal = BadInput(failure.message, file=failure.file, field=failure.field)
            refusal.check = failure.check
            refusal.steps = failure.steps
            raise refusal
        if result.problem:
            message = f"The environment or the model can't be loaded. {result.problem}"
            raise BadInput(message, field="execution.workers")

    return wait


def _try_as_planned(trial: Callable[[], None], kept_code: Path) -> None:
    """Run a trial on the user's code as it was when the steps were planned, which is what they will load."""
    with using_kept_code(kept_code):
        trial()


def _run_trial(trial: Callable[[], None], should_stop: Callable[[], bool]) -> Failure | None:
    try:
        trial()
    except Exception as error:  # noqa: BLE001 - it goes back to the run
        return Failure.of(error)
    return None


def workers_for(run_states: Sequence[RunState | PlannedRun], *, is_shared: bool = False) -> list[WorkerVariables]:
    """Return the environment variables of each worker that these runs should have on this machine.

    With no workers, this process does the work. A pool that `is_shared` between runs always has at least one.

    The number of threads changes rounding. So each worker's share follows from the machine and the whole plan, and
    never from how much of either is left.
    """
    execution = run_states[0].plan.experiment.execution
    machine = Machine.here()
    gpus_each = execution.gpus_for_any_step
    bytes_each = WORKER_BYTES + max(run_state.model_bytes for run_state in run_states)

    most_workers = execution.workers or machine.room_for_workers(bytes_each, gpus_each)
    count = min(most_workers, _most_steps_at_once(_local_steps(run_states)))
    # JAX starts every device or none, once. This process may be a notebook, which wants its GPU afterwards.
    must_hide_gpus = bool(machine.gpus) and gpus_each == 0
    if count <= 1 and not is_shared and not must_hide_gpus:
        return []

    environments = machine.worker_variables(count, gpus_each)
    if execution.workers or is_shared:  # the memory that a shared pool's workers hold is not free, but is theirs to use
        return environments
    fit_in_free_memory = max(1, machine.free_bytes // bytes_each)
    return environments[:fit_in_free_memory]


def _local_steps(run_states: Sequence[RunState | PlannedRun]) -> list[Step]:
    """Return all the planned steps that belong on this machine, whether or not they have been built."""
    steps = []
    for run_state in run_states:
        plan = run_state.plan
        steps += [step for step in plan.steps.values() if place_of(step.asset, plan.experiment.execution) == "here"]
    return steps


def _most_steps_at_once(steps: Sequence[Step]) -> int:
    """Estimate how many steps could be built side by side, as the most that lie at one depth of the graph."""
    depths: dict[str, int] = {}  # by fingerprint
    for step in steps:
        deepest_input = max((depths.get(fingerprint, 0) for _, fingerprint in step.inputs), default=0)
        depths[step.fingerprint] = deepest_input + 1
    return max(Counter(depths.values()).values(), default=1)
