"""Following a run's steps on SLURM, which orders and requeues them. What it gives up on is submitted again."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from assets.planner.plan import Step
from assets.registry import GRAPH
from assets.settings import Experiment
from pipeline.executors.arrays import Array, fit, submit
from pipeline.executors.executor import Event, LogMessage, StepResult, is_published
from pipeline.executors.failures import Failure, out_of_attempts
from pipeline.executors.job_tracker import JobTracker, TrackedJob
from pipeline.executors.pending_steps import input_tickets, ticket_of
from pipeline.executors.sbatch import connect_to_slurm, require_accepted
from resources.cluster.outage import Outage
from resources.cluster.slurm import QueueFull
from resources.home.layout import Home
from resources.runtime.processes import this_process

NFS_SECONDS = 90  # after which even NFS must show what another machine has published


class SlurmExecutor:
    def __init__(self, experiment: Experiment, home: Home) -> None:
        self._experiment, self._home, self._settings = experiment, home, experiment.execution.slurm
        self.poll_seconds = self._settings.poll_seconds
        self._outage = Outage(self._settings.outage_seconds)
        self._slurm = connect_to_slurm(self._settings)
        self._tracker = JobTracker(self._slurm, home, experiment)
        self._steps: dict[str, Step] = {}  # those that have not ended, by ticket, inputs first
        self._jobs: dict[str, TrackedJob] = {}  # of those that have one
        self._attempts: Counter[str] = Counter()
        self._ended_at: dict[TrackedJob, float] = {}

    def check(self, assets: Collection[str]) -> None:
        require_accepted(self._slurm, self._settings, self._home, assets)

    def add(self, step: Step) -> None:
        self._steps[ticket_of(step)] = step

    def poll(self, upcoming: Collection[str]) -> list[Event]:
        events: list[Event] = []
        with self._outage.tolerated(), self._tracker.refreshed(), suppress(QueueFull):  # that lifts as jobs end
            for job in self._tracker.followed():
                events += [LogMessage(f"{job}:\n{text}", is_log=True)] if (text := job.new_log()) else []
                events += [] if job.state.is_live else self._settle(job)
            events += self._pick_up()
            events += self._submit(upcoming)
        return events

    def summary(self) -> str:
        if tally := self._tracker.tally():
            return f"jobs: {tally}"
        return "SLURM has no room for more of your jobs yet" * bool(self._steps)

    def close(self) -> None:
        self._tracker.cancel_own()

    def _settle(self, job: TrackedJob) -> Iterator[Event]:
        outcome = job.folder.read_outcome()
        tickets = [ticket for ticket in job.tickets if self._jobs.get(ticket) is job and ticket in self._steps]
        published = {ticket for ticket in tickets if is_published(self._steps[ticket], self._home.store)}
        is_recent = time.monotonic() - self._ended_at.setdefault(job, time.monotonic()) < NFS_SECONDS
        if is_recent and set(outcome.built).intersection(tickets) - published:
            return
        self._tracker.forget(job)
        usage = self._slurm.usage(job.state.id, outcome.job_id) if published and outcome.job_id else {}
        had_its_turn = True
        for ticket in filter(self._steps.__contains__, tickets):
            del self._jobs[ticket]
            step, tries = self._steps[ticket], self._attempts[ticket] + max(outcome.attempts[ticket], 1)
            if ticket in published:
                about = usage | {"slurm_attempts": tries, "slurm_log": job.folder.log}
                yield StepResult(self._steps.pop(ticket), built_by=about if ticket in outcome.built else None)
            elif ticket in outcome.failures:
                yield self._fail(step, outcome.failures[ticket])
            elif had_its_turn and self._steps.keys().isdisjoint(input_tickets(step)):
                self._attempts[ticket], had_its_turn = tries, False
                if tries > self._settings.resubmissions:
                    yield self._fail(step, out_of_attempts(tries, job.ending(), job.folder.log))
                else:
                    yield LogMessage(f"again   {step.name}: {job.ending()}")

    def _fail(self, step: Step, failure: Failure) -> StepResult:
        """The steps behind it go too. The dispatcher calls them blocked."""
        gone = {ticket_of(step)}
        for ticket, later in self._steps.items():
            gone |= set() if gone.isdisjoint(input_tickets(later)) else {ticket}
        self._steps = {ticket: own for ticket, own in self._steps.items() if ticket not in gone}
        return StepResult(step, error=failure.as_error())

    def _pick_up(self) -> Iterator[Event]:
        for job in self._tracker.live():
            if tickets := [ticket for ticket in job.tickets if ticket in self._steps and ticket not in self._jobs]:
                job.is_followed = True
                self._jobs |= dict.fromkeys(tickets, job)
                yield LogMessage(f"found   {_names([self._steps[ticket] for ticket in tickets])} in {job}")

    def _submit(self, upcoming: Collection[str]) -> Iterator[Event]:
        waiting = [step for ticket, step in self._steps.items() if ticket not in self._jobs]
        arrays, held_back = [], set[str]()
        for asset in GRAPH:
            steps = [step for step in waiting if step.asset == asset]
            if asset in upcoming or any(node.asset in held_back for step in steps for node, _ in step.inputs):
                held_back |= {asset} if steps else set()  # so that all of its steps share an array
                continue
            for step in steps:  # another run's job may have ended while these waited
                if is_published(step, self._home.store):
                    yield StepResult(self._steps.pop(ticket_of(step)))
            if steps := [step for step in steps if ticket_of(step) in self._steps]:
                arrays.append(Array(self._experiment, steps))
        for array, jobs in submit(arrays, fit(arrays, self._slurm), self._tracker, this_process()) if arrays else ():
            self._jobs |= {ticket: job for job in jobs for ticket in job.tickets}
            yield LogMessage(f"sent    {_names(array.steps)} as job {jobs[0].state.array_id}")


def _names(steps: Sequence[Step]) -> str:
    return steps[0].name + (f" and {len(steps) - 1} more" if steps[1:] else "")
