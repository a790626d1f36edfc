"""Steps are built on a cluster as SLURM job arrays, which SLURM itself orders and requeues.

A *step* builds one partition of an asset, and is *published* once its output is in the store. The steps *behind* it are
those downstream. The *home* is the folder that holds the store and the jobs' folders, and all nodes share it. A
*launcher* submits and lists jobs, and is either SLURM or a stand-in that starts local processes.

In order, this file has:

- `SlurmExecutor`, which follows one run's steps, and submits again what SLURM gives up on.
- `JobArray`, the steps of one asset, and how arrays are sized and submitted.
- `JobTracker`, which knows the home's live jobs, whoever started them. The queue's workers are such jobs too.
- `JobFolder`, where a job reads what it is to do, and writes its log and its outcome. `pipeline.remote` runs there.
- How SLURM is reached, and asked whether it would take the jobs. `job_requests.py` says what they ask for.
- `JobStatus`, which tells `craftline status` what is queued, running or failed.
"""

from __future__ import annotations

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
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SerializeAsAny, ValidationError

from assets.planner.plan import Step
from assets.planner.run_state import Dependants
from assets.planner.status import AssetState, StepState
from assets.registry import GRAPH, FullExperiment
from assets.settings import Experiment
from ops.execution.settings import SlurmSettings
from pipeline.executors.executor import (
    Event,
    Failure,
    LogMessage,
    PendingSteps,
    StepResult,
    input_ids_of,
    is_published,
    step_id_of,
)
from pipeline.executors.job_requests import array_size, asks_for_a_gpu, job_request, sbatch_options
from resources.cluster.launcher import LOG, JobState, Launcher, TaskKey
from resources.cluster.outage import Outage, ServiceUnavailable
from resources.cluster.slurm import LocalShell, Shell, Slurm, SubmitLimitReached
from resources.errors import BadInput, CraftlineError
from resources.files import list_folder, revalidate, write_json
from resources.home.layout import Home
from resources.runtime.processes import has_died, this_process

log = logging.getLogger(__name__)

_NFS_SECONDS = 90  # after which even NFS must show what another machine has published
_SECONDS_BETWEEN_LOG_READS = 60
_MAX_LOG_BYTES = 20_000


class SlurmExecutor:
    """A `SlurmExecutor` has a run's steps built by jobs, which it submits or finds already going.

    It takes steps before their inputs exist, since SLURM can hold a job until the jobs that it needs have ended.

    Args:
        experiment: Its `execution.slurm` says how to reach SLURM, and what each kind of job asks for.
        home: The cluster's nodes must see it at the same path.
        dagster_run_id: The run that the artifacts' manifests will name.
    """

    is_local = False
    can_wait_for_inputs = True

    def __init__(self, experiment: Experiment, home: Home, dagster_run_id: str) -> None:
        self._experiment = experiment
        self._home = home
        self._dagster_run_id = dagster_run_id
        self._settings = experiment.execution.slurm
        self.poll_seconds = self._settings.poll_seconds

        self._slurm = connect_to_slurm(self._settings)
        self._tracker = JobTracker(self._slurm, home, experiment)
        self._outage = Outage(self._settings.outage_seconds)

        # These know each step by its id.
        self._unfinished: dict[str, Step] = {}  # inputs first
        self._dependants = Dependants[str]()
        self._job_of: dict[str, TrackedJob] = {}
        self._earlier_attempts: Counter[str] = Counter()  # in jobs that have ended

        self._first_seen_ended: dict[TrackedJob, float] = {}

    def check(self, assets: Collection[str]) -> None:
        """Raise `BadInput` unless the cluster can be reached, and sbatch would accept a job for each asset."""
        require_accepted(self._slurm, self._settings, self._home, assets)

    def add(self, step: Step) -> None:
        """Write the step to the home, where its job will read it. A later poll submits the job."""
        PendingSteps(self._home).add(step, self._dagster_run_id)
        self._unfinished[step_id_of(step)] = step
        self._dependants.add(step_id_of(step), input_ids_of(step))

    def poll(self, upcoming_assets: Collection[str]) -> list[Event]:
        """Ask SLURM about the jobs, settle those that have ended, and find or submit a job for each step without."""
        events: list[Event] = []
        # The submit limit lifts as jobs end, so a later poll submits the rest.
        with self._outage.tolerated(), self._tracker.refreshed(), suppress(SubmitLimitReached):
            for job in self._tracker.followed():
                output = job.read_new_output()
                if output:
                    events.append(LogMessage(f"{job}:\n{output}", is_job_output=True))
                if not job.state.is_live:
                    events.extend(self._settle_job(job))
            events.extend(self._adopt_live_jobs())
            events.extend(self._submit_waiting_steps(upcoming_assets))
        return events

    def summary(self) -> str:
        """Count the run's jobs by state."""
        tally = self._tracker.tally()
        if tally:
            return f"jobs: {tally}"
        if self._unfinished:
            return "SLURM has no room for more of your jobs yet"
        return ""

    def close(self) -> None:
        """Cancel the jobs that this run submitted, and those that it adopted from a command that has died."""
        self._tracker.cancel_submitted_and_orphaned()

    def _settle_job(self, job: TrackedJob) -> Iterator[Event]:
        """Report each step of an ended job as built or as failed, or leave it to be submitted again."""
        outcome = job.folder.read_outcome()
        step_ids = [
            step_id for step_id in job.step_ids if step_id in self._unfinished and self._job_of.get(step_id) is job
        ]
        published = {step_id for step_id in step_ids if is_published(self._unfinished[step_id], self._home.store)}

        # NFS can be slow to show this machine what the job has built, so such a job is left for a later poll.
        ended_at = self._first_seen_ended.setdefault(job, time.monotonic())
        built_but_unseen = set(outcome.built).intersection(step_ids) - published
        if built_but_unseen and time.monotonic() - ended_at < _NFS_SECONDS:
            return

        self._tracker.forget(job)
        usage = {}
        if published and outcome.job_id:
            usage = self._slurm.usage(job.state.id, outcome.job_id)

        # Only one step is blamed for the job's early end: the first that was left undone though it had its inputs.
        is_blame_placed = False
        for step_id in step_ids:
            step = self._unfinished.get(step_id)
            if step is None:  # it is behind an earlier step of this job, which has just failed
                continue
            del self._job_of[step_id]
            attempts = self._earlier_attempts[step_id] + max(outcome.attempts[step_id], 1)

            if step_id in published:
                del self._unfinished[step_id]
                job_metadata = {**usage, "slurm_attempts": attempts, "slurm_log": job.folder.log}
                yield StepResult(step, built_by=job_metadata if step_id in outcome.built else None)
            elif step_id in outcome.failures:
                yield self._fail(step, outcome.failures[step_id])
            elif not is_blame_placed and self._unfinished.keys().isdisjoint(input_ids_of(step)):
                is_blame_placed = True
                yield self._retry_or_fail(step, job, attempts)

    def _retry_or_fail(self, step: Step, job: TrackedJob, attempts: int) -> Event:
        """Leave a step that was cut short to be submitted again, unless it has had all its attempts."""
        self._earlier_attempts[step_id_of(step)] = attempts
        if attempts > self._settings.resubmissions:
            return self._fail(step, out_of_attempts(attempts, job.describe_ending(), job.folder.log))
        return LogMessage(f"again   {step.name}: {job.describe_ending()}")

    def _fail(self, step: Step, failure: Failure) -> StepResult:
        """Give up on a step, and on those behind it so that none is submitted. The dispatcher calls those blocked."""
        failed_id = step_id_of(step)
        blocked_ids = self._dependants.behind([failed_id], only=lambda step_id: step_id in self._unfinished)
        for step_id in (failed_id, *blocked_ids):
            del self._unfinished[step_id]
        return StepResult(step, error=failure.as_error())

    def _lacks_a_job(self, step_id: str) -> bool:
        return step_id in self._unfinished and step_id not in self._job_of

    def _adopt_live_jobs(self) -> Iterator[Event]:
        """Follow the jobs that another command has submitted for steps that this run needs."""
        for job in self._tracker.live():
            step_ids = [step_id for step_id in job.step_ids if self._lacks_a_job(step_id)]
            if step_ids:
                job.is_followed = True
                self._job_of.update(dict.fromkeys(step_ids, job))
                steps = [self._unfinished[step_id] for step_id in step_ids]
                yield LogMessage(f"found   {_name_steps(steps)} in {job}")

    def _submit_waiting_steps(self, upcoming_assets: Collection[str]) -> Iterator[Event]:
        """Submit an array for each asset that has steps without a job, as far as SLURM has room."""
        arrays = []
        for steps in self._steps_to_submit(upcoming_assets):
            unbuilt = []
            for step in steps:
                if is_published(step, self._home.store):  # another run's job may have ended while it waited
                    del self._unfinished[step_id_of(step)]
                    yield StepResult(step)
                else:
                    unbuilt.append(step)
            if unbuilt:
                arrays.append(JobArray(self._experiment, unbuilt))
        if not arrays:
            return

        sizes = fit_array_sizes(arrays, self._slurm)
        for array, jobs in submit_arrays(arrays, sizes, self._tracker, owner=this_process()):
            for job in jobs:
                self._job_of.update(dict.fromkeys(job.step_ids, job))
            yield LogMessage(f"sent    {_name_steps(array.steps)} as job {jobs[0].state.array_id}")

    def _steps_to_submit(self, upcoming_assets: Collection[str]) -> list[list[Step]]:
        """Group the steps that lack a job by asset, inputs first.

        An asset with more steps to come is held back, so that all its steps share an array. So are those that read it.
        """
        waiting = [step for step_id, step in self._unfinished.items() if self._lacks_a_job(step_id)]
        groups = []
        held_back: set[str] = set()
        for asset in GRAPH:
            steps = [step for step in waiting if step.asset == asset]
            if not steps:
                continue
            input_assets = {node.asset for step in steps for node, _ in step.inputs}
            if asset in upcoming_assets or input_assets & held_back:
                held_back.add(asset)
            else:
                groups.append(steps)
        return groups


def _name_steps(steps: Sequence[Step]) -> str:
    if len(steps) == 1:
        return steps[0].name
    return f"{steps[0].name} and {len(steps) - 1} more"


def out_of_attempts(attempts: int, ending: str, log_file: Path) -> Failure:
    """Return the failure of a step that was cut short too often. `ending` says how its last attempt ended."""
    advice = "Its progress is kept. Check the job's time_limit and memory, or raise execution.slurm.resubmissions."
    return Failure(message=f"Attempt {attempts} was the last: {ending}. {advice}", log=str(log_file))


class JobArray(NamedTuple):
    """A `JobArray` is steps of one asset that are to be submitted together."""

    experiment: Experiment  # for its `execution` settings
    steps: Sequence[Step]  # inputs first

    @property
    def asset(self) -> str:
        """All the array's steps belong to this asset."""
        return self.steps[0].asset

    @property
    def settings(self) -> SlurmSettings:
        """The array is submitted with these settings."""
        return self.experiment.execution.slurm


def fit_array_sizes(arrays: Sequence[JobArray], slurm: Slurm) -> list[int]:
    """Return how many tasks each array gets, within the site's limit on submitted jobs.

    Where there is no room for all, the largest arrays shrink, and their tasks take more steps each. Where there is
    not even room for one task each, the last arrays get none.
    """
    wanted = [array_size(array.settings, array.asset, len(array.steps)) for array in arrays]
    largest = arrays[wanted.index(max(wanted))]
    options = sbatch_options(largest.settings, largest.asset)
    room = slurm.room_for_tasks(options, wanted=sum(wanted), least=len(arrays))
    if room < len(arrays):
        return [1 if position < room else 0 for position in range(len(arrays))]

    cap = max(wanted)
    while sum(min(size, cap) for size in wanted) > room:
        cap -= 1
    return [min(size, cap) for size in wanted]


def submit_arrays(
    arrays: Sequence[JobArray], sizes: Sequence[int], tracker: JobTracker, owner: str | None
) -> Iterator[tuple[JobArray, list[TrackedJob]]]:
    """Submit each array whose size is not zero, in order, and yield it with its tasks.

    An array waits for every live job that builds one of its inputs, including the arrays before it.
    """
    job_id_by_step = {step_id: job.state.array_id for job in tracker.live() for step_id in job.step_ids}
    for array, size in zip(arrays, sizes, strict=True):
        if size == 0:
            continue
        input_ids = {input_id for step in array.steps for input_id in input_ids_of(step)}
        jobs_to_wait_for = {job_id_by_step[input_id] for input_id in input_ids if input_id in job_id_by_step}

        step_ids = tuple(step_id_of(step) for step in array.steps)
        spec = JobSpec(kind=array.asset, experiment=array.experiment, owner=owner, step_ids=step_ids, array_size=size)
        jobs = tracker.launch(spec, after=sorted(jobs_to_wait_for))
        job_id_by_step.update(dict.fromkeys(step_ids, jobs[0].state.array_id))
        yield array, jobs


@dataclass(eq=False)
class TrackedJob:
    """A `TrackedJob` is a job, or one task of an array, with its state as of the tracker's last refresh."""

    folder: JobFolder
    spec: JobSpec
    state: JobState
    is_followed: bool = False  # whether this run waits for it
    _log_bytes_read: int = 0
    _next_log_read: float = 0

    def __str__(self) -> str:
        return f"job {self.state.id}"

    @property
    def key(self) -> TaskKey:
        """The launcher lists the job under this key."""
        return self.folder.path.name, self.folder.index or 0

    @property
    def step_ids(self) -> tuple[str, ...]:
        """The job builds these steps, in this order."""
        return self.folder.share_of(self.spec)

    def read_new_output(self) -> str:
        """Return what the job has printed since the last call. A running job's output is returned once a minute."""
        if self.state.state == "PENDING":
            return ""
        if self.state.is_live and time.monotonic() < self._next_log_read:
            return ""

        output, self._log_bytes_read = self._read_log(start=self._log_bytes_read)
        if output:
            self._next_log_read = time.monotonic() + _SECONDS_BETWEEN_LOG_READS
        return output

    def describe_ending(self) -> str:
        """Say why the job stopped before its work was done."""
        if self.folder.read_outcome().ending == "warned" and self.state.state != "CANCELLED":
            return f"{self} saved its progress, on a warning of pre-emption or of its time limit"

        ending = f"{self} ended as {self.state.state}"
        output, _ = self._read_log(start=0)
        lines = [line for line in output.splitlines() if not line.startswith("srun: ")]
        if lines and self.state.state in ("FAILED", "GONE"):
            ending += f", after {lines[-1].strip()[:200]!r}"
        return ending

    def _read_log(self, start: int) -> tuple[str, int]:
        """Return the log's text from byte `start`, or just its end if that is long, and the byte where it ends."""
        try:
            with self.folder.log.open("rb") as file:
                file.seek(max(start, self.folder.log.stat().st_size - _MAX_LOG_BYTES))
                return file.read().decode(errors="replace").strip(), file.tell()
        except FileNotFoundError:
            return "", start


class JobTracker:
    """A `JobTracker` submits jobs, and knows all the home's live ones, whoever started them.

    A job's folder is written before it is submitted, and the job is named after it. So asking the launcher for names
    finds every job again, at whatever moment the command that submitted it was killed.
    """

    def __init__(self, launcher: Launcher, home: Home, experiment: Experiment) -> None:
        self._launcher = launcher
        self._home = home
        self._experiment = experiment
        self._jobs: dict[TaskKey, TrackedJob] = {}
        self._submitted_names: set[str] = set()

    @contextmanager
    def refreshed(self) -> Iterator[None]:
        """Refresh the jobs' states, and keep every other run in this home from submitting until the block ends."""
        self._home.jobs.mkdir(parents=True, exist_ok=True)
        with FileLock(self._home.jobs / ".lock"):
            self.refresh()
            yield

    def refresh(self) -> None:
        """Ask the launcher for the jobs' states. An ended job is kept only if it is followed, until `forget`."""
        states = self._launcher.states()
        for key, job in list(self._jobs.items()):
            if key in states:
                job.state = states[key]
            elif job.state.is_live:
                job.state = job.state._replace(state="GONE", is_live=False)
            if not job.state.is_live and not job.is_followed:
                self.forget(job)

        read_spec = functools.cache(JobFolder.read_spec)  # the tasks of an array share one
        for (name, index), state in states.items():
            is_new = state.is_live and (name, index) not in self._jobs
            could_be_a_folder = re.fullmatch(r"\w[\w-]+", name)
            if is_new and could_be_a_folder:
                with suppress(OSError, ValidationError):  # the user's other jobs have no folder here
                    folder = JobFolder(self._home.jobs / name)
                    spec = read_spec(folder)
                    self._jobs[name, index] = TrackedJob(folder.for_task(index, spec), spec, state)

    def live(self) -> list[TrackedJob]:
        """Return the queued and running jobs of every experiment in the home, since experiments share artifacts."""
        return [job for job in self._jobs.values() if job.state.is_live]

    def live_of_experiment(self, kind: str | None = None) -> list[TrackedJob]:
        """Return the queued and running jobs of this experiment and its variants, or only those of one kind."""
        jobs = [job for job in self.live() if job.spec.experiment.family == self._experiment.family]
        return [job for job in jobs if kind is None or job.spec.kind == kind]

    def followed(self) -> list[TrackedJob]:
        """Return the jobs that this run waits for, including those that have ended and are not yet forgotten."""
        return [job for job in self._jobs.values() if job.is_followed]

    def forget(self, job: TrackedJob) -> None:
        """Stop tracking a job that has ended."""
        del self._jobs[job.key]

    def tally(self) -> str:
        """Count the followed jobs by state, as in `3 running, 2 pending (Priority)`."""
        counts: Counter[str] = Counter()
        for job in self.followed():
            label = job.state.state.lower()
            if job.state.state == "PENDING" and job.state.where:
                label += f" {job.state.where}"
            counts[label] += 1
        return ", ".join(f"{count} {label}" for label, count in counts.items())

    def launch(self, spec: JobSpec, after: Sequence[str] = ()) -> list[TrackedJob]:
        """Submit a job that starts once the jobs with the ids `after` have ended, and follow each of its tasks."""
        execution = spec.experiment.execution
        options = sbatch_options(execution.slurm, spec.kind)
        if execution.executor == "slurm" and execution.device == "auto" and asks_for_a_gpu(options):
            spec = _on_cuda(spec)  # or a job without its GPU could fall back to the CPU in silence
        if isinstance(self._launcher, Slurm) and not spec.step_ids:  # an array has just been fitted to the room
            self._launcher.require_room(options)

        folder = JobFolder.create(self._home, spec)
        self._submitted_names.add(folder.path.name)  # first, in case Ctrl-C comes while sbatch runs
        request = job_request(execution.slurm, spec.kind, folder.path, len(spec.step_ids), spec.array_size, after)
        try:
            states = self._launcher.submit(request)
        except CraftlineError:
            shutil.rmtree(folder.path)  # if the job got in after all, it finds nothing to do
            raise

        jobs = [
            TrackedJob(folder.for_task(index, spec), spec, state, is_followed=True)
            for index, state in enumerate(states)
        ]
        self._jobs.update({job.key: job for job in jobs})
        return jobs

    def cancel(self, jobs: Sequence[TrackedJob]) -> None:
        """Cancel these jobs, each with the whole of its array."""
        array_ids = {job.state.array_id for job in jobs}
        if array_ids:
            # The last goes first, or it could start once those that it waits for are gone.
            self._launcher.cancel(sorted(array_ids, key=int, reverse=True))
        for job in jobs:
            self.forget(job)

    def cancel_submitted_and_orphaned(self) -> None:
        """Cancel the jobs that this tracker submitted, and the followed ones whose owner has died."""
        if not self._submitted_names and not self.followed():
            return
        try:
            self.refresh()
            self.cancel([job for job in self.live() if self._is_submitted_or_orphaned(job)])
        except CraftlineError as error:
            log.warning("The run's jobs could not be cancelled. The next run picks them up. %s", error.message)

    def _is_submitted_or_orphaned(self, job: TrackedJob) -> bool:
        if job.folder.path.name in self._submitted_names:
            return True
        return job.is_followed and has_died(job.spec.owner or "")


def _on_cuda(spec: JobSpec) -> JobSpec:
    execution = spec.experiment.execution.model_copy(update={"device": "cuda"})
    experiment = spec.experiment.model_copy(update={"execution": execution})
    return spec.model_copy(update={"experiment": experiment})


class JobSpec(BaseModel):
    """A `JobSpec` says what a job is to do. It is the job's `task.json`, whose keys are the aliases here."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    kind: str  # an asset, `worker` or `serve`
    experiment: SerializeAsAny[Annotated[Experiment, BeforeValidator(FullExperiment.model_validate)]]
    owner: str | None = None  # the process that cancels the job when it is done with it. None leaves the job running
    step_ids: tuple[str, ...] = Field((), validation_alias="tickets", serialization_alias="tickets")
    array_size: int = Field(1, validation_alias="shares", serialization_alias="shares")
    listen_on: tuple[str | None, int] = (None, 0)  # a label server's host and port


class JobOutcome(BaseModel):
    """A `JobOutcome` is a job's own account of its work. Whether a step succeeded is for the store alone to say."""

    job_id: int | None = None
    ending: Literal["finished", "warned"] | None = None
    attempts: Counter[str] = Counter()  # by step id, over all the times that the job was requeued
    built: list[str] = []  # step ids
    failures: dict[str, Failure] = {}  # by step id, or by kind for a worker or a server


@dataclass(frozen=True)
class JobFolder:
    """A `JobFolder` is a job's folder in the home, which holds its spec, its log and its outcome."""

    path: Path
    index: int | None = None  # of one task in an array, each of which has a log and an outcome of its own

    @classmethod
    def create(cls, home: Home, spec: JobSpec) -> Self:
        """Make a folder with a new name, and write the spec to it."""
        folder = cls(home.jobs / f"{spec.kind}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}")
        write_json(folder.path / "task.json", spec.model_dump(mode="json"))
        return folder

    @property
    def home(self) -> Home:
        """The folder lies in this home."""
        return Home(self.path.parents[1])

    @property
    def log(self) -> Path:
        """The job's output goes to this file."""
        return self.path / f"{LOG}{self._suffix}"

    def for_task(self, index: int, spec: JobSpec) -> Self:
        """Return the folder as one of the job's tasks sees it."""
        return replace(self, index=index if spec.array_size > 1 else None)

    def share_of(self, spec: JobSpec) -> tuple[str, ...]:
        """Return the ids of the steps that this task builds. An array's steps are dealt to its tasks in turn."""
        return spec.step_ids[self.index :: spec.array_size]

    def read_spec(self) -> JobSpec:
        """Read what the job is to do."""
        return JobSpec.model_validate_json((self.path / "task.json").read_bytes())

    def read_outcome(self) -> JobOutcome:
        """Read what the job has said of its work so far. The outcome is empty if there is no sound file."""
        revalidate(self.path)
        try:
            return JobOutcome.model_validate_json(self._outcome_file.read_bytes())
        except (FileNotFoundError, ValidationError):
            return JobOutcome()

    def write_outcome(self, outcome: JobOutcome) -> None:
        """Replace the job's outcome."""
        write_json(self._outcome_file, outcome.model_dump(mode="json"))

    @property
    def _outcome_file(self) -> Path:
        return self.path / f"outcome{self._suffix}.json"

    @property
    def _suffix(self) -> str:
        return "" if self.index is None else f".{self.index}"


def connect_to_slurm(settings: SlurmSettings) -> Slurm:
    """Return the cluster that the settings name, which is reached over SSH if they give a host."""
    shell: Shell = LocalShell()
    if settings.host:
        from resources.cluster.ssh import SshShell  # it imports Dagster

        shell = SshShell(settings.host, settings.user, settings.port, settings.key_file, settings.known_hosts)
    return Slurm(shell, settings.python or sys.executable, settings.setup)


def require_accepted(slurm: Slurm, settings: SlurmSettings, home: Home, kinds: Iterable[str]) -> None:
    """Raise `BadInput` now for any kind of job that sbatch would refuse in the middle of the night."""
    try:
        slurm.require_shared(home.jobs)
        kind_by_options = {tuple(sbatch_options(settings, kind)): kind for kind in kinds}  # so each is asked once
        for options, kind in kind_by_options.items():
            cause = slurm.rejection_of(options)
            if cause:
                field = f"execution.slurm.jobs.{kind}" if kind in settings.jobs else "execution.slurm"
                raise BadInput(
                    f"sbatch rejects the job for {kind} ({cause}). It asked for {' '.join(options)}. Check {field}.",
                    field=field,
                )
    except ServiceUnavailable as error:
        raise BadInput(error.message, field=error.field) from None


class _StateAndReason(NamedTuple):
    state: StepState
    reason: str


class JobStatus:
    """A `JobStatus` knows which steps SLURM has queued or is running, and which failed in their last job."""

    def __init__(self, experiment: Experiment, home: Home) -> None:
        tracker = JobTracker(connect_to_slurm(experiment.execution.slurm), home, experiment)
        try:
            tracker.refresh()
        except CraftlineError as error:
            log.warning("Queued and running steps are not shown. %s", error.message)

        self._by_step_id: dict[str, _StateAndReason] = {}
        oldest_first = sorted(list_folder(home.jobs, "*/task.json"), key=lambda path: path.stat().st_mtime_ns)
        for spec_file in oldest_first:
            with suppress(OSError, ValidationError):
                self._add_failures(JobFolder(spec_file.parent))
        for job in tracker.live():
            self._add_live_job(job)

    def applied_to(self, state: AssetState) -> AssetState:
        """Return a missing or stale step's state as queued, running or failed, if its job says so."""
        in_job = self._by_step_id.get(f"{state.asset}/{state.fingerprint}")
        if in_job is None or state.state == "fresh":
            return state
        return replace(state, state=in_job.state, reason=in_job.reason)

    def _add_failures(self, folder: JobFolder) -> None:
        spec = folder.read_spec()
        for step_id in spec.step_ids:
            self._by_step_id.pop(step_id, None)  # only a step's last job counts

        for index in range(spec.array_size):
            outcome = folder.for_task(index, spec).read_outcome()
            for step_id, failure in outcome.failures.items():
                self._by_step_id[step_id] = _StateAndReason("failed", failure.as_error().message)

    def _add_live_job(self, job: TrackedJob) -> None:
        name = f"job {job.state.array_id}"
        if job.state.state == "PENDING":
            for step_id in job.step_ids:
                self._by_step_id[step_id] = _StateAndReason("queued", f"{name} {job.state.where}")
            return

        outcome = job.folder.read_outcome()
        ended = {*outcome.built, *outcome.failures}
        remaining = [step_id for step_id in job.step_ids if step_id not in ended]
        if not remaining:
            return
        for step_id in remaining:
            self._by_step_id[step_id] = _StateAndReason("queued", f"{name}, after its earlier steps")

        attempted = [step_id for step_id in remaining if outcome.attempts[step_id]]
        running = attempted[-1] if attempted else remaining[0]
        self._by_step_id[running] = _StateAndReason("running", f"{name}, on {job.state.where}")
