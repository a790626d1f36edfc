"""Sending each step where it belongs, as soon as its inputs are settled."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter

from assets.build import find_current
from assets.planner.plan import AssetPartition, Step
from assets.planner.run_state import RunState
from assets.registry import place_of
from ops.execution.settings import Place
from pipeline.executors.executor import Event, Executor, LogMessage, StepResult
from pipeline.executors.pending_steps import PendingSteps
from resources.errors import CraftlineError

SECONDS_BETWEEN_SUMMARIES = 30


class Dispatcher:
    def __init__(self, run_state: RunState) -> None:
        self._run_state, self._execution = run_state, run_state.plan.experiment.execution
        self._executors: dict[Place, Executor] = {}
        self._checked: set[str] = set()
        self._held: dict[Place, dict[AssetPartition, Step]] = defaultdict(dict)
        self._broken: dict[Place, CraftlineError] = {}
        self._next_poll: dict[Place, float] = {}

    def check(self, steps: Sequence[Step]) -> None:
        """Raises `BadInput` unless SLURM and Redis would take those of `steps` that go to them."""
        by_place: dict[Place, list[str]] = defaultdict(list)
        for asset in dict.fromkeys(step.asset for step in steps if step.asset not in self._checked):
            by_place[place_of(asset, self._execution)].append(asset)
        by_place.pop("here", None)
        for place, assets in by_place.items():
            self._executor(place).check(assets)
            self._checked.update(assets)

    def run(self, steps: Sequence[Step], run_id: str | None) -> Iterator[Event]:
        """Settles each step once. The caller records it in the `RunState`, building it first if it is left to them."""
        unsettled = {step.node: step for step in steps}
        graph = TopologicalSorter[AssetPartition](dict.fromkeys(unsettled, ()))  # in the plan's order
        for step in steps:
            graph.add(step.node, *(address.node for address in step.inputs if address.node in unsettled))
        graph.prepare()
        upcoming = Counter(step.asset for step in steps)
        for_caller: deque[StepResult] = deque()
        next_summary = time.monotonic() + SECONDS_BETWEEN_SUMMARIES
        while unsettled:
            for step in map(unsettled.__getitem__, graph.get_ready()):
                upcoming -= Counter([step.asset])
                for_caller += self._send(step, run_id)
            for event in self._poll(upcoming):
                if isinstance(event, StepResult):
                    for_caller.append(event)
                else:
                    yield event
            if time.monotonic() >= next_summary:
                next_summary = time.monotonic() + SECONDS_BETWEEN_SUMMARIES
                parts = [f"{len(steps) - len(unsettled)} of {len(steps)} steps done"]
                yield LogMessage("; ".join(filter(None, [*parts, *(e.summary() for e in self._executors.values())])))
            if for_caller:  # one at a time, so that jobs are kept flowing in between
                yield (settled := for_caller.popleft())
                graph.done(unsettled.pop(settled.step.node).node)
            else:
                time.sleep(0.05)

    def close(self) -> None:
        """Cancels the jobs that are left."""
        while self._executors:
            self._executors.popitem()[1].close()

    def _send(self, step: Step, run_id: str | None) -> list[StepResult]:
        """Returns the step if it has gone nowhere."""
        place = place_of(step.asset, self._execution)
        try:
            if place == "here" or self._run_state.blocker_of(step) or find_current(step, self._run_state.home.store):
                return [StepResult(step)]
            if place in self._broken:
                raise self._broken[place]
            self.check([step])
        except CraftlineError as error:
            return [StepResult(step, error=error)]
        PendingSteps(self._run_state.home).add(step, run_id)
        self._executor(place).add(step)
        self._held[place][step.node] = step
        self._next_poll[place] = min(self._next_poll.get(place, 0), time.monotonic() + 1)
        return []

    def _poll(self, upcoming: Counter[str]) -> Iterator[Event]:
        for place, executor in list(self._executors.items()):
            held = self._held[place]
            if held and time.monotonic() >= self._next_poll[place]:
                try:
                    events = executor.poll(upcoming)
                except CraftlineError as error:
                    self._broken[place] = error
                    events = [StepResult(step, error=error) for step in held.values()]
                self._next_poll[place] = time.monotonic() + executor.poll_seconds
                for event in events:
                    if isinstance(event, StepResult):
                        del held[event.step.node]
                    yield event
            is_needed = held or any(place_of(asset, self._execution) == place for asset in upcoming)
            if place in self._broken or not is_needed:  # frees the workers' GPUs for what comes next
                self._executors.pop(place).close()

    def _executor(self, place: Place) -> Executor:
        if place not in self._executors:
            from pipeline.executors.queue import QueueExecutor  # a laptop's run loads neither
            from pipeline.executors.slurm import SlurmExecutor

            kind = QueueExecutor if place == "queue" else SlurmExecutor
            self._executors[place] = kind(self._run_state.plan.experiment, self._run_state.home)
        return self._executors[place]
