"""Sending each step where it belongs, once its inputs are in the store. SLURM can wait for its own jobs itself."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence

from assets.build import find_current
from assets.planner.plan import AssetPartition, Step
from assets.planner.run_state import RunState
from assets.registry import place_of
from ops.execution.settings import Place
from pipeline.executors.executor import Event, Executor, LogMessage, PendingSteps, StepResult
from resources.errors import CraftlineError

SECONDS_BETWEEN_SUMMARIES = 30


class Dispatcher:
    """Failed and blocked steps are recorded in the `RunState`. The others are for the caller to record."""

    def __init__(
        self, run_state: RunState, steps: Sequence[Step], run_id: str, here: Executor, on_sent: Callable[[Step], None]
    ) -> None:
        self._run_state, self._execution = run_state, run_state.plan.experiment.execution
        self._run_id, self._here, self._on_sent = run_id, here, on_sent
        self._steps = {step.node: step for step in steps}
        self._inputs_left = {step.node: {node for node, _ in step.inputs if node in self._steps} for step in steps}
        self._dependants: dict[AssetPartition, list[Step]] = defaultdict(list)
        for step in steps:
            for node, _ in step.inputs:
                self._dependants[node].append(step)
        self._ready = deque(step for step in steps if not self._inputs_left[step.node])
        self._upcoming = Counter(step.asset for step in steps)  # not sent yet
        self._settled = 0
        self._executors: dict[Place, Executor] = {}
        self._checked: set[str] = set()
        self._held: dict[Place, dict[AssetPartition, Step]] = defaultdict(dict)
        self._broken: dict[Place, CraftlineError] = {}
        self._next_poll: dict[Place, float] = {}
        self._next_summary = time.monotonic() + SECONDS_BETWEEN_SUMMARIES

    def check(self, steps: Sequence[Step]) -> None:
        """Raises `BadInput` unless SLURM and Redis would take those of `steps` that go to them."""
        by_place: dict[Place, list[str]] = defaultdict(list)
        for asset in dict.fromkeys(step.asset for step in steps if step.asset not in self._checked):
            by_place[place_of(asset, self._execution)].append(asset)
        for place, assets in by_place.items():
            self._executor(place).check(assets)
            self._checked.update(assets)

    def advance(self) -> list[Event]:
        """Moves the work along, without waiting for any that is done elsewhere."""
        events: list[Event] = []
        while self._ready:
            events += self._settling(self._send(self._ready.popleft()))
        if not events:  # a step that is built here may take hours, and these should be heard of first
            events += self._settling(self._poll())
        if time.monotonic() >= self._next_summary:
            self._next_summary = time.monotonic() + SECONDS_BETWEEN_SUMMARIES
            if parts := [summary for executor in self._executors.values() if (summary := executor.summary())]:
                events.append(LogMessage("; ".join([f"{self._settled} of {len(self._steps)} steps done", *parts])))
        return events

    def close(self) -> None:
        """Cancels the work that is left."""
        while self._executors:
            self._executors.popitem()[1].close()

    def _send(self, step: Step) -> Iterator[StepResult]:
        """Yields the step if it has gone nowhere."""
        self._upcoming -= Counter([step.asset])
        place, store = place_of(step.asset, self._execution), self._run_state.home.store
        try:
            if not any(node in self._held["slurm"] for node, _ in step.inputs) and find_current(step, store):
                yield StepResult(step)
                return
            if place in self._broken:
                raise self._broken[place]
            self.check([step])
        except CraftlineError as error:
            yield StepResult(step, error=error)
            return
        if place != "here":
            PendingSteps(self._run_state.home).add(step, self._run_id)
        self._on_sent(step)
        self._executor(place).add(step)
        self._held[place][step.node] = step
        self._next_poll[place] = min(self._next_poll.get(place, 0), time.monotonic() + 1)
        if place == "slurm":
            self._release([later for later in self._dependants[step.node] if self._can_wait_on_slurm(later)], step)

    def _can_wait_on_slurm(self, step: Step) -> bool:
        """One that is in the store waits here, since it needs no job if its inputs come back the same."""
        is_stored = self._run_state.home.store.path(step.asset, step.fingerprint).is_dir()
        return place_of(step.asset, self._execution) == "slurm" and not is_stored

    def _settling(self, events: Iterator[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, StepResult):
                self._settled += 1
                if event.error:
                    self._run_state.mark_failed(event.step, event.error)
                    self._block_after(event.step)
                else:
                    self._release(self._dependants[event.step.node], event.step)
            yield event

    def _release(self, dependants: Sequence[Step], source: Step) -> None:
        for dependant in dependants:
            if source.node in (left := self._inputs_left[dependant.node]):
                left.remove(source.node)
                if not left and dependant.node not in self._run_state.states:
                    self._ready.append(dependant)

    def _block_after(self, failed: Step) -> None:
        behind = list(self._dependants[failed.node])
        while behind:
            if (step := behind.pop()).node not in self._run_state.states:
                self._run_state.mark_blocked(step, f"{failed.name} failed")
                if not self._held["slurm"].pop(step.node, None):
                    self._upcoming -= Counter([step.asset])
                behind += self._dependants[step.node]

    def _poll(self) -> Iterator[Event]:
        # This machine comes last, so that jobs are on their way before it is busy.
        for place, executor in sorted(self._executors.items(), key=lambda pair: pair[0] == "here"):
            held = self._held[place]
            if held and time.monotonic() >= self._next_poll[place]:
                try:
                    events = executor.poll(self._upcoming)
                except CraftlineError as error:
                    self._broken[place] = error
                    events = [StepResult(step, error=error) for step in held.values()]
                self._next_poll[place] = time.monotonic() + executor.poll_seconds
                for event in events:
                    if isinstance(event, StepResult):
                        if event.step.node not in held:  # it has just been blocked
                            continue
                        del held[event.step.node]
                    yield event
            is_needed = held or any(place_of(asset, self._execution) == place for asset in self._upcoming)
            if place in self._broken or not is_needed:  # frees the workers' GPUs for what comes next
                self._executors.pop(place).close()

    def _executor(self, place: Place) -> Executor:
        if place == "here":
            return self._executors.setdefault(place, self._here)
        if place not in self._executors:
            from pipeline.executors.queue import QueueExecutor  # a laptop's run loads neither
            from pipeline.executors.slurm import SlurmExecutor

            kind = QueueExecutor if place == "queue" else SlurmExecutor
            self._executors[place] = kind(self._run_state.plan.experiment, self._run_state.home)
        return self._executors[place]
