"""Steps as SLURM jobs: submitted as there is room, picked up if they are live already, and replaced if cut short."""

from collections import Counter
from collections.abc import Collection, Iterator

from assets.planner.plan import Step
from assets.settings import Experiment
from pipeline.executors.executor import Event, LogMessage, StepResult, is_published
from pipeline.executors.failures import Failure
from pipeline.executors.job_folder import Task
from pipeline.executors.job_tracker import JobTracker, TrackedJob
from pipeline.executors.pending_steps import ticket_of
from pipeline.executors.sbatch import connect_to_slurm, require_accepted, steps_per_job
from resources.cluster.outage import Outage, ServiceUnavailable
from resources.home.layout import Home
from resources.runtime.processes import this_process


class SlurmExecutor:
    def __init__(self, experiment: Experiment, home: Home) -> None:
        self._experiment = experiment
        self._home = home
        self._settings = experiment.execution.slurm
        self.poll_seconds = self._settings.poll_seconds
        self._outage = Outage(self._settings.outage_seconds)
        self._slurm = connect_to_slurm(self._settings)
        self._tracker = JobTracker(self._slurm, home, experiment)
        self._waiting: dict[str, Step] = {}  # by ticket
        self._running: dict[TrackedJob, dict[str, Step]] = {}
        self._cut_short: Counter[str] = Counter()

    def check(self, assets: Collection[str]) -> None:
        require_accepted(self._slurm, self._settings, self._home, assets)

    def add(self, step: Step) -> None:
        self._waiting[ticket_of(step)] = step

    def poll(self, upcoming: Collection[str]) -> list[Event]:
        events: list[Event] = []
        with self._outage.tolerated(), self._tracker.refreshed():
            for job in self._tracker.followed():
                events += [LogMessage(f"{job}:\n{text}", is_log=True)] if (text := job.new_log()) else []
                events += [] if job.state.is_live else self._settle(job)
            events += self._pick_up()
            events += self._submit(upcoming)
        return events

    def summary(self) -> str:
        return f"jobs: {tally}" if (tally := self._tracker.tally()) else ""

    def close(self) -> None:
        self._tracker.cancel_own()

    def _settle(self, job: TrackedJob) -> Iterator[Event]:
        steps = self._running.pop(job)
        failures = job.folder.read_outcome().failures
        self._tracker.forget(job)
        usage, unfinished = self._slurm.usage(job.state.id), []
        for ticket in filter(steps.__contains__, job.task.tickets):
            if is_published(steps[ticket], self._home.store):
                about = {"slurm_attempts": self._cut_short[ticket] + 1, "slurm_log": job.folder.log}
                yield StepResult(steps[ticket], built_by=usage | about)
            elif ticket in failures:
                yield StepResult(steps[ticket], error=failures[ticket].as_error())
            else:
                unfinished.append(ticket)
        if not unfinished:
            return
        step = steps[begun := unfinished[0]]  # those behind it never had their turn
        self._cut_short[begun] += 1
        if (attempts := self._cut_short[begun]) > self._settings.resubmissions:
            advice = (
                "Its progress is kept. Check the job's time_limit and memory, or raise execution.slurm.resubmissions."
            )
            failure = Failure(message=f"Attempt {attempts} was the last: {job.ending()}.", log=str(job.folder.log))
            yield StepResult(step, error=failure.as_error(advice))
            unfinished.remove(begun)
        else:
            yield LogMessage(f"again   {step.name}: {job.ending()}")
        self._waiting = {ticket: steps[ticket] for ticket in unfinished} | self._waiting

    def _pick_up(self) -> Iterator[Event]:
        for job in self._tracker.live():
            if steps := {ticket: self._waiting.pop(ticket) for ticket in job.task.tickets if ticket in self._waiting}:
                job.is_followed = True
                self._running.setdefault(job, {}).update(steps)
                yield LogMessage(f"found   {_names(steps)} in {job}")

    def _submit(self, upcoming: Collection[str]) -> Iterator[Event]:
        for asset in dict.fromkeys(step.asset for step in self._waiting.values()):
            tickets = [ticket for ticket, step in self._waiting.items() if step.asset == asset]
            size = steps_per_job(self._settings, asset)
            for share in (tickets[start : start + size] for start in range(0, len(tickets), size)):
                if self._tracker.room() <= 0 or (len(share) < size and asset in upcoming):
                    break
                # Another run's job may have ended while these waited.
                for ticket in [t for t in share if is_published(self._waiting[t], self._home.store)]:
                    yield StepResult(self._waiting.pop(ticket))
                try:
                    yield from self._launch(asset, [ticket for ticket in share if ticket in self._waiting])
                except ServiceUnavailable:
                    if not self._running:
                        raise
                    return  # most likely a limit on submitted jobs, which lifts as ours end

    def _launch(self, asset: str, tickets: list[str]) -> Iterator[Event]:
        if tickets:
            task = Task(kind=asset, experiment=self._experiment, owner=this_process(), tickets=tuple(tickets))
            job = self._tracker.launch(task)
            self._running[job] = {ticket: self._waiting.pop(ticket) for ticket in tickets}
            yield LogMessage(f"sent    {_names(self._running[job])} as {job}")


def _names(steps: dict[str, Step]) -> str:
    first, *others = steps.values()
    return first.name + (f" and {len(others)} more" if others else "")
