"""Following a run's steps on SLURM, which orders and requeues them. What it gives up on is submitted again."""

import functools
import logging
import re
import shutil
import sys
import time
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from filelock import FileLock
from pydantic import BaseModel, BeforeValidator, SerializeAsAny, ValidationError

from assets.planner.plan import Step
from assets.planner.status import AssetState, State
from assets.registry import GRAPH, FullExperiment
from assets.settings import Experiment
from ops.execution.settings import JobSettings, SlurmSettings
from pipeline.executors.executor import (
    Event,
    Failure,
    LogMessage,
    StepResult,
    input_tickets,
    is_published,
    out_of_attempts,
    ticket_of,
)
from resources.cluster.launcher import LOG, JobRequest, JobState, Launcher
from resources.cluster.outage import Outage, ServiceUnavailable
from resources.cluster.slurm import LocalShell, QueueFull, Shell, Slurm
from resources.cluster.time_limits import seconds_in
from resources.errors import BadInput, CraftlineError
from resources.files import list_folder, revalidate, write_json
from resources.home.layout import Home
from resources.runtime.processes import has_died, this_process

# From settings to SLURM: the connection, and what each kind of job asks sbatch for.


def job_settings(settings: SlurmSettings, kind: str) -> JobSettings:
    return settings.for_job(kind, GRAPH[kind].runs_like if kind in GRAPH else None)


def sbatch_options(settings: SlurmSettings, kind: str) -> list[str]:
    job = job_settings(settings, kind)
    limit = seconds_in(job.time_limit) if job.time_limit else None
    values = {
        "partition": job.partition,
        "account": job.account,
        "qos": job.qos,
        "gres": f"gpu:{job.gpus}" if job.gpus and int(job.gpus.rpartition(":")[2]) else None,
        "cpus-per-task": job.cpus,
        "mem": job.memory and job.memory.upper().removesuffix("B"),
        "time": limit and -(-limit // 60),
        "signal": f"USR1@{warning_seconds(settings, kind)}",
    }
    return [*(f"--{name}={value}" for name, value in values.items() if value), *(job.options or ())]


def warning_seconds(settings: SlurmSettings, kind: str) -> int:
    """How long before its time limit such a job is warned."""
    limit = seconds_in(job_settings(settings, kind).time_limit or "")
    return min(settings.warning_seconds, limit // 2) if limit else settings.warning_seconds


def asks_for_a_gpu(options: Iterable[str]) -> bool:
    return any(re.match(r"--gres=(.*,)?gpu|--gpus", option) for option in options)


def tasks_for(settings: SlurmSettings, asset: str, steps: int) -> int:
    """The size of its array, where the site has room. A chain's steps can only be built one after another."""
    return 1 if GRAPH[asset].is_chained else -(-steps // (job_settings(settings, asset).partitions_per_job or 1))


def connect_to_slurm(settings: SlurmSettings) -> Slurm:
    shell: Shell = LocalShell()
    if settings.host:
        from resources.cluster.ssh import SshShell  # it imports Dagster

        shell = SshShell(settings.host, settings.user, settings.port, settings.key_file, settings.known_hosts)
    return Slurm(shell, settings.python or sys.executable, settings.setup)


def require_accepted(slurm: Slurm, settings: SlurmSettings, home: Home, kinds: Iterable[str]) -> None:
    """Refuse now a job that sbatch would refuse in the middle of the night."""
    try:
        slurm.require_shared(home.jobs)
        for options, kind in {tuple(sbatch_options(settings, kind)): kind for kind in kinds}.items():
            if cause := slurm.rejection_of(options):
                field = f"execution.slurm.jobs.{kind}" if kind in settings.jobs else "execution.slurm"
                raise BadInput(
                    f"sbatch rejects the job for {kind} ({cause}). It asked for {' '.join(options)}. Check {field}.",
                    field=field,
                )
    except ServiceUnavailable as error:
        raise BadInput(error.message, field=error.field) from None


# A job's folder in the home: what it is to do, its log, and what it says of how that went.


class Task(BaseModel):
    kind: str  # an asset, `worker` or `serve`
    experiment: SerializeAsAny[Annotated[Experiment, BeforeValidator(FullExperiment.model_validate)]]
    owner: str | None = None  # the process that cancels it when done; None leaves it running
    tickets: tuple[str, ...] = ()
    shares: int = 1  # the tasks of its array, which the tickets are dealt to in turn
    listen_on: tuple[str | None, int] = (None, 0)  # a server's host and port


class Outcome(BaseModel):
    """Only ever an explanation. Whether a step succeeded is for the store to say."""

    job_id: int | None = None
    ending: Literal["finished", "warned"] | None = None
    attempts: Counter[str] = Counter()  # by ticket, over all the times that the job was requeued
    built: list[str] = []
    failures: dict[str, Failure] = {}  # by ticket, or by kind for a worker or a server


@dataclass(frozen=True)
class JobFolder:
    path: Path
    index: int | None = None  # in an array, where each task has a log and an outcome of its own

    @classmethod
    def create(cls, home: Home, task: Task) -> Self:
        folder = cls(home.jobs / f"{task.kind}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}")
        write_json(folder.path / "task.json", task.model_dump(mode="json"))
        return folder

    @property
    def home(self) -> Home:
        return Home(self.path.parents[1])

    @property
    def log(self) -> Path:
        return self.path / f"{LOG}{self._suffix}"

    def of_task(self, index: int, task: Task) -> Self:
        return replace(self, index=index if task.shares > 1 else None)

    def tickets_in(self, task: Task) -> tuple[str, ...]:
        return task.tickets[self.index :: task.shares]

    def read_task(self) -> Task:
        return Task.model_validate_json((self.path / "task.json").read_bytes())

    def read_outcome(self) -> Outcome:
        revalidate(self.path)
        try:
            return Outcome.model_validate_json((self.path / f"outcome{self._suffix}.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return Outcome()

    def write_outcome(self, outcome: Outcome) -> None:
        write_json(self.path / f"outcome{self._suffix}.json", outcome.model_dump(mode="json"))

    @property
    def _suffix(self) -> str:
        return "" if self.index is None else f".{self.index}"


# The home's live jobs, whoever started them.
# A job's folder is written before it is submitted, and the job is named after it. So asking SLURM for names finds every
# job again, at whatever moment the command that submitted it was killed.


log = logging.getLogger(__name__)

ENTRY_POINT = ("-P", "-u", "-m", "pipeline.remote")
SECONDS_BETWEEN_LOG_READS = 60
MAX_LOG_BYTES = 20_000


@dataclass(eq=False)
class TrackedJob:
    """A job, or one task of an array."""

    folder: JobFolder
    task: Task
    state: JobState
    is_followed: bool = False  # this run waits for it
    _read_up_to: int = 0
    _next_read: float = 0

    def __str__(self) -> str:
        return f"job {self.state.id}"

    @property
    def key(self) -> tuple[str, int]:
        return self.folder.path.name, self.folder.index or 0

    @property
    def tickets(self) -> tuple[str, ...]:
        return self.folder.tickets_in(self.task)

    def new_log(self) -> str:
        """What the job has printed since it was last asked, which is not often while it runs."""
        if self.state.state == "PENDING" or (self.state.is_live and time.monotonic() < self._next_read):
            return ""
        text, self._read_up_to = self._log_from(self._read_up_to)
        self._next_read = time.monotonic() + SECONDS_BETWEEN_LOG_READS * bool(text)
        return text

    def ending(self) -> str:
        """Why the job stopped before its work was done."""
        if self.folder.read_outcome().ending == "warned" and self.state.state != "CANCELLED":
            return f"{self} saved its progress, on a warning of pre-emption or of its time limit"
        lines = [line for line in self._log_from(0)[0].splitlines() if not line.startswith("srun: ")]
        last_words = f", after {lines[-1].strip()[:200]!r}" if lines and self.state.state in ("FAILED", "GONE") else ""
        return f"{self} ended as {self.state.state}{last_words}"

    def _log_from(self, start: int) -> tuple[str, int]:
        try:
            with self.folder.log.open("rb") as file:
                file.seek(max(start, self.folder.log.stat().st_size - MAX_LOG_BYTES))
                return file.read().decode(errors="replace").strip(), file.tell()
        except FileNotFoundError:
            return "", start


class JobTracker:
    def __init__(self, launcher: Launcher, home: Home, experiment: Experiment) -> None:
        self._launcher, self._home, self._experiment = launcher, home, experiment
        self._jobs: dict[tuple[str, int], TrackedJob] = {}
        self._launched: set[str] = set()

    @contextmanager
    def refreshed(self) -> Iterator[None]:
        """Until the block ends, no other run in this home submits a job."""
        self._home.jobs.mkdir(parents=True, exist_ok=True)
        with FileLock(self._home.jobs / ".lock"):
            self.refresh()
            yield

    def live(self, kind: str | None = None) -> list[TrackedJob]:
        """Of any experiment, since experiments share artifacts. With `kind`, this experiment's of that kind."""
        jobs = [job for job in self._jobs.values() if job.state.is_live]
        return [job for job in jobs if kind is None or (job.task.kind == kind and self.is_ours(job))]

    def followed(self) -> list[TrackedJob]:
        return [job for job in self._jobs.values() if job.is_followed]

    def forget(self, job: TrackedJob) -> None:
        del self._jobs[job.key]

    def launch(self, task: Task, after: Sequence[str] = ()) -> list[TrackedJob]:
        """One for each of its shares. They start once the jobs `after` have ended."""
        execution = task.experiment.execution
        options = sbatch_options(execution.slurm, task.kind)
        if execution.executor == "slurm" and execution.device == "auto" and asks_for_a_gpu(options):
            on_gpu = {"execution": execution.model_copy(update={"device": "cuda"})}  # or it could fall back in silence
            task = task.model_copy(update={"experiment": task.experiment.model_copy(update=on_gpu)})
        folder = JobFolder.create(self._home, task)
        self._launched.add(folder.path.name)  # first, in case Ctrl-C comes while sbatch runs
        # Each step counts its own attempts. This bounds a job that dies before it can.
        requeues = (execution.slurm.resubmissions + 1) * -(-len(task.tickets) // task.shares)
        arguments = [*ENTRY_POINT, str(folder.path)]
        request = JobRequest(folder.path, arguments, options, task.shares, execution.slurm.max_jobs, after, requeues)
        try:
            states = self._launcher.submit(request)
        except CraftlineError:
            shutil.rmtree(folder.path)  # if the job got in after all, it finds nothing to do
            raise
        jobs = [TrackedJob(folder.of_task(n, task), task, state, is_followed=True) for n, state in enumerate(states)]
        self._jobs |= {job.key: job for job in jobs}
        return jobs

    def cancel_own(self) -> None:
        """Cancels the jobs that this run submitted, and those that it took over from a dead one."""
        if not self._launched and not self.followed():
            return
        try:
            self.refresh()
            own = [
                job
                for job in self.live()
                if job.folder.path.name in self._launched or (job.is_followed and has_died(job.task.owner or ""))
            ]
            self.cancel(own)
        except CraftlineError as error:
            log.warning("The run's jobs could not be cancelled. The next run picks them up. %s", error.message)

    def cancel(self, jobs: Sequence[TrackedJob]) -> None:
        if jobs:
            # The last first, or it could start once those that it waits for are gone.
            self._launcher.cancel(sorted({job.state.array_id for job in jobs}, key=int, reverse=True))
        for job in jobs:
            self.forget(job)

    def tally(self) -> str:
        """As in `3 running, 2 pending (Priority)`."""
        states = [job.state for job in self.followed()]
        counts = Counter(f"{s.state.lower()} {s.where * (s.state == 'PENDING')}".strip() for s in states)
        return ", ".join(f"{count} {state}" for state, count in counts.items())

    def is_ours(self, job: TrackedJob) -> bool:
        return job.task.experiment.family == self._experiment.family

    def refresh(self) -> None:
        states = self._launcher.states()
        for key, job in list(self._jobs.items()):
            gone = job.state._replace(state="GONE", is_live=False) if job.state.is_live else job.state
            job.state = states.get(key, gone)
            if not job.state.is_live and not job.is_followed:
                self.forget(job)
        read_task = functools.cache(JobFolder.read_task)
        for (name, index), state in states.items():
            if state.is_live and (name, index) not in self._jobs and re.fullmatch(r"\w[\w-]+", name):
                with suppress(OSError, ValidationError):  # the user's other jobs have no folder here
                    task = read_task(folder := JobFolder(self._home.jobs / name))
                    self._jobs[name, index] = TrackedJob(folder.of_task(index, task), task, state)


# Steps as job arrays: one for each asset, which SLURM starts once the arrays of its inputs have ended.


class Array(NamedTuple):
    experiment: Experiment  # for its `execution` settings
    steps: Sequence[Step]  # of one asset, inputs first

    @property
    def asset(self) -> str:
        return self.steps[0].asset


def fit(arrays: Sequence[Array], slurm: Slurm) -> list[int]:
    """How many tasks each gets. Where the site has no room for all, a task takes more steps, and the last get none."""
    wanted = [tasks_for(own.experiment.execution.slurm, own.asset, len(own.steps)) for own in arrays]
    widest = arrays[wanted.index(max(wanted))]
    room = slurm.room(sbatch_options(widest.experiment.execution.slurm, widest.asset), sum(wanted), len(arrays))
    if room < len(arrays):
        return [int(number < room) for number in range(len(arrays))]
    width = next(most for most in range(max(wanted), 0, -1) if sum(min(own, most) for own in wanted) <= room)
    return [min(own, width) for own in wanted]


def submit(
    arrays: Sequence[Array], sizes: Sequence[int], tracker: JobTracker, owner: str | None
) -> Iterator[tuple[Array, list[TrackedJob]]]:
    """In order, as far as they have tasks. Each also waits for any live job that builds one of its inputs."""
    builders = {ticket: job.state.array_id for job in tracker.live() for ticket in job.tickets}
    for array, size in zip(arrays, sizes, strict=True):
        if size:
            tickets = tuple(map(ticket_of, array.steps))
            after = {builders[own] for step in array.steps for own in input_tickets(step) if own in builders}
            task = Task(kind=array.asset, experiment=array.experiment, owner=owner, tickets=tickets, shares=size)
            jobs = tracker.launch(task, sorted(after))
            builders |= dict.fromkeys(tickets, jobs[0].state.array_id)
            yield array, jobs


# What SLURM is doing about the steps that the store lacks, or why their last job did not build them.


News = tuple[str, tuple[State, str]]
"""A ticket, with its state and the reason."""


class JobStates:
    def __init__(self, experiment: Experiment, home: Home) -> None:
        tracker = JobTracker(connect_to_slurm(experiment.execution.slurm), home, experiment)
        try:
            tracker.refresh()
        except CraftlineError as error:
            log.warning("Queued and running steps are not shown. %s", error.message)
        self._news: dict[str, tuple[State, str] | None] = {}
        for task in sorted(list_folder(home.jobs, "*/task.json"), key=lambda path: path.stat().st_mtime_ns):
            with suppress(OSError, ValidationError):
                self._add_failures(JobFolder(task.parent))
        for job in tracker.live():
            self._news.update(_of_live(job))

    def applied_to(self, state: AssetState) -> AssetState:
        news = state.state != "fresh" and self._news.get(f"{state.asset}/{state.fingerprint}")
        return replace(state, state=news[0], reason=news[1]) if news else state

    def _add_failures(self, folder: JobFolder) -> None:
        self._news |= dict.fromkeys((task := folder.read_task()).tickets)  # only a step's last job counts
        for index in range(task.shares):
            failures = folder.of_task(index, task).read_outcome().failures
            self._news |= {ticket: ("failed", failure.as_error().message) for ticket, failure in failures.items()}


def _of_live(job: TrackedJob) -> Iterator[News]:
    name, is_running = f"job {job.state.array_id}", job.state.state != "PENDING"
    outcome = job.folder.read_outcome() if is_running else None
    left = [ticket for ticket in job.tickets if not outcome or ticket not in (*outcome.built, *outcome.failures)]
    begun = [ticket for ticket in left if outcome and outcome.attempts[ticket]][-1:] or left[:1]
    for ticket in left:
        if outcome and ticket in begun:
            yield ticket, ("running", f"{name}, on {job.state.where}")
        else:
            yield ticket, ("queued", f"{name}, after its earlier steps" if outcome else f"{name} {job.state.where}")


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
        for ticket in gone:
            del self._steps[ticket]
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
