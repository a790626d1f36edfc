"""The dispatcher sends each step to its executor once its inputs are ready, and blocks the steps behind a failure.

A *step* builds one partition of an asset, which is its *node* in the graph. The steps *behind* it are those downstream.
A *place* is where steps are built (this machine, SLURM or a Redis queue), and each has an *executor*, which takes steps
and is polled for their results. `pipeline.orchestration.session` drives the dispatcher.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from assets.build import find_current
from assets.planner.plan import AssetPartition, Step
from assets.planner.run_state import RunState, dependants_among
from assets.registry import place_of
from ops.execution.settings import Place
from pipeline.executors.executor import Event, Executor, LogMessage, StepResult
from resources.errors import CraftlineError

SECONDS_BETWEEN_SUMMARIES = 30


class Dispatcher:
    """A `Dispatcher` sees one run's steps through their executors, a little further each time `advance` is called.

    It records failed and blocked steps in the `RunState`. Those that succeed are for its caller to record.

    Args:
        run_state: The run that the steps belong to.
        steps: What to build, inputs first. An input that is not among them must be in the store.
        open_executor: Returns the executor of a place. It is called when the place is first needed.
        on_sent: Is called with each step, just before an executor gets it.
    """

    def __init__(
        self,
        run_state: RunState,
        steps: Sequence[Step],
        open_executor: Callable[[Place], Executor],
        on_sent: Callable[[Step], None],
    ) -> None:
        self._run_state = run_state
        self._store = run_state.home.store
        self._open_executor = open_executor
        self._on_sent = on_sent

        # A step waits for its inputs, is then ready, is then sent to an executor, and then ends.
        self._steps = {step.node: step for step in steps}
        self._dependants = dependants_among(steps)
        self._awaited_inputs = {step.node: self._inputs_in_this_run(step) for step in steps}
        self._ready = deque(step for step in steps if not self._awaited_inputs[step.node])
        self._unsent_by_asset = Counter(step.asset for step in steps)
        self._sent: dict[Place, dict[AssetPartition, Step]] = defaultdict(dict)
        self._ended_count = 0

        self._executors: dict[Place, Executor] = {}
        self._executor_errors: dict[Place, CraftlineError] = {}  # of those that have given up
        self._checked_assets: set[str] = set()
        self._next_poll: dict[Place, float] = {}
        self._next_summary = time.monotonic() + SECONDS_BETWEEN_SUMMARIES

    def check(self, steps: Sequence[Step]) -> None:
        """Raise `BadInput` unless each of these steps would be accepted by its executor."""
        assets_by_place: dict[Place, list[str]] = defaultdict(list)
        for asset in dict.fromkeys(step.asset for step in steps):
            if asset not in self._checked_assets:
                assets_by_place[self._place_of(asset)].append(asset)

        for place, assets in assets_by_place.items():
            self._executor(place).check(assets)
            self._checked_assets.update(assets)

    def advance(self) -> list[Event]:
        """Send the steps that are ready, poll the executors, and return what has happened.

        It never waits for work that is done in other processes.
        """
        events: list[Event] = []
        while self._ready:
            result = self._send(self._ready.popleft())
            if result:
                self._record(result)
                events.append(result)

        # A poll may build a step in this process, which can take hours. What has happened should be heard of first.
        if not events:
            events.extend(self._poll_executors())

        if time.monotonic() >= self._next_summary:
            self._next_summary = time.monotonic() + SECONDS_BETWEEN_SUMMARIES
            summary = self._summary()
            if summary:
                events.append(LogMessage(summary))
        return events

    def close(self) -> None:
        """Cancel the work that is left."""
        while self._executors:
            _, executor = self._executors.popitem()
            executor.close()

    def _send(self, step: Step) -> StepResult | None:
        """Give a step to its executor. Return its result instead if it is in the store already, or can't be sent."""
        self._count_off_unsent(step)
        place = self._place_of(step.asset)
        are_inputs_built = not any(node in self._sent[place] for node, _ in step.inputs)
        try:
            if are_inputs_built and find_current(step, self._store):
                return StepResult(step)
            if place in self._executor_errors:
                return StepResult(step, error=self._executor_errors[place])
            self.check([step])
        except CraftlineError as error:
            return StepResult(step, error=error)

        executor = self._executor(place)
        self._on_sent(step)
        executor.add(step)
        self._sent[place][step.node] = step
        self._next_poll[place] = min(self._next_poll.get(place, 0), time.monotonic() + 1)

        if executor.can_wait_for_inputs:
            readers = self._dependants.readers_of(step.node)
            self._stop_awaiting(step, [node for node in readers if self._can_be_sent_early(self._steps[node], place)])
        return None

    def _can_be_sent_early(self, step: Step, place: Place) -> bool:
        """Say whether a step can go to `place` while an input of it is still being built there."""
        # A step that is in the store waits, since it needs no job if its inputs come back the same.
        is_stored = self._store.path(step.asset, step.fingerprint).is_dir()
        return self._place_of(step.asset) == place and not is_stored

    def _poll_executors(self) -> Iterator[Event]:
        # This machine comes last, so that jobs are on their way before it is busy.
        for place, executor in sorted(self._executors.items(), key=lambda item: item[1].is_local):
            if self._sent[place] and time.monotonic() >= self._next_poll[place]:
                yield from self._poll(place, executor)

            if place in self._executor_errors or not self._is_needed(place):
                del self._executors[place]
                executor.close()  # which frees the GPUs of its workers for what comes next

    def _poll(self, place: Place, executor: Executor) -> Iterator[Event]:
        """Poll one executor, and record the steps that have ended. If it raises, all its steps fail."""
        sent = self._sent[place]
        try:
            events = executor.poll(self._unsent_by_asset)
        except CraftlineError as error:
            self._executor_errors[place] = error
            events = [StepResult(step, error=error) for step in sent.values()]
        self._next_poll[place] = time.monotonic() + executor.poll_seconds

        for event in events:
            if isinstance(event, StepResult):
                if event.step.node not in sent:  # an earlier event has blocked it
                    continue
                del sent[event.step.node]
                self._record(event)
            yield event

    def _record(self, result: StepResult) -> None:
        """Let the steps that read an ended step go ahead or, if it failed, block them."""
        self._ended_count += 1
        if result.error:
            self._run_state.mark_failed(result.step, result.error)
            self._block_steps_behind(result.step)
        else:
            self._stop_awaiting(result.step, self._dependants.readers_of(result.step.node))

    def _stop_awaiting(self, source: Step, readers: Iterable[AssetPartition]) -> None:
        """Have `readers` no longer wait for `source`. Those that wait for nothing else become ready."""
        for node in readers:
            awaited = self._awaited_inputs[node]
            if source.node in awaited:
                awaited.remove(source.node)
                if not awaited and self._has_not_ended(node):
                    self._ready.append(self._steps[node])

    def _block_steps_behind(self, failed: Step) -> None:
        for node in self._dependants.behind([failed.node], only=self._has_not_ended):
            step = self._steps[node]
            self._run_state.mark_blocked(step, f"{failed.name} failed")

            sent = self._sent[self._place_of(step.asset)]
            if node in sent:  # it was sent early
                del sent[node]
            else:
                self._count_off_unsent(step)

    def _summary(self) -> str:
        """Describe the run's progress, or return an empty string if no executor has anything to say."""
        summaries = [executor.summary() for executor in self._executors.values()]
        summaries = [summary for summary in summaries if summary]
        if not summaries:
            return ""
        return "; ".join([f"{self._ended_count} of {len(self._steps)} steps done", *summaries])

    def _executor(self, place: Place) -> Executor:
        if place not in self._executors:
            self._executors[place] = self._open_executor(place)
        return self._executors[place]

    def _is_needed(self, place: Place) -> bool:
        return bool(self._sent[place]) or any(self._place_of(asset) == place for asset in self._unsent_by_asset)

    def _count_off_unsent(self, step: Step) -> None:
        self._unsent_by_asset -= Counter([step.asset])  # which drops an asset whose count reaches zero

    def _inputs_in_this_run(self, step: Step) -> set[AssetPartition]:
        return {node for node, _ in step.inputs if node in self._steps}

    def _has_not_ended(self, node: AssetPartition) -> bool:
        return node not in self._run_state.states

    def _place_of(self, asset: str) -> Place:
        return place_of(asset, self._run_state.plan.experiment.execution)
