"""An `Executor` is a place that builds steps. Its protocol is here, with all that the executors share.

That is the events that they report, an error in a form that can pass between processes, and the file from which
another process reads the step that it is to build.

A *step* builds one partition of an asset from the settings in its *recipe*. Its output in the store is an *artifact*,
which is identified by a hash called its *fingerprint*. The *dispatcher* gives each step to an executor: this machine,
SLURM jobs, or the workers of a Redis queue. The *home* is the folder that holds the store, and all of them share it. To
*revalidate* a folder is to make NFS show what other machines have written there.
"""

import functools
import re
import time
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from assets.build import ensure, find_current
from assets.planner.plan import FINGERPRINT_LENGTH, Address, AssetPartition, Step
from assets.registry import GRAPH
from ops.checks import ChecksFailed
from ops.execution.settings import ExecutionSettings
from resources.errors import CraftlineError, DiskFull, is_disk_full, one_line
from resources.files import revalidate, write_json
from resources.home.layout import Home
from resources.plugins import using_kept_code
from resources.runtime.addresses import without_passwords
from resources.runtime.progress import say
from resources.store.manifest import CheckResult
from resources.store.store import ArtifactStore

_STEP_ID = re.compile(rf"(?P<asset>\w+)/(?P<fingerprint>[0-9a-f]{{{FINGERPRINT_LENGTH}}})")


class StepResult(NamedTuple):
    """A `StepResult` says that a step has ended: it failed if there is an `error`, and is otherwise in the store."""

    step: Step
    built_by: dict[str, Any] | None = None  # Dagster metadata about its job. None if the step did not have to be built
    error: CraftlineError | None = None


class LogMessage(NamedTuple):
    """A `LogMessage` is text for the run's log. It goes to the terminal too, unless it is a job's own output."""

    text: str
    is_job_output: bool = False


Event = StepResult | LogMessage


class Executor(Protocol):
    """An `Executor` takes steps from the dispatcher, has them built, and says how each ended when it is polled."""

    poll_seconds: float
    """The time to leave between polls."""
    is_local: bool
    """Whether it builds on this machine, in which case a poll may take as long as a step."""
    can_wait_for_inputs: bool
    """Whether it can be given a step whose inputs it is still building itself."""

    def check(self, assets: Collection[str]) -> None:
        """Raise `BadInput` if steps of these assets could not be built here."""

    def add(self, step: Step) -> None:
        """Take a step. Its inputs are in the store or, if the executor can wait for inputs, were added before it."""

    def poll(self, upcoming_assets: Collection[str]) -> list[Event]:
        """Move the work along, and return what has happened. More steps of `upcoming_assets` are yet to be added."""

    def summary(self) -> str:
        """Describe the work under way in a few words, or return an empty string."""

    def close(self) -> None:
        """Cancel whatever is left."""


def is_published(step: Step, store: ArtifactStore) -> bool:
    """Say whether the step's artifact is in the store. No job's exit status or message is taken for success."""
    store.revalidate(step.asset)
    try:
        return store.path(step.asset, step.fingerprint).is_dir() and find_current(step, store) is not None
    except CraftlineError:
        return False


class Failure(BaseModel):
    """A `Failure` is an error as data, on its way from a job or a worker back to the run."""

    message: str
    file: str | None = None
    field: str | None = None
    checks: tuple[CheckResult, ...] = ()
    check: str | None = None  # the one that the work would have failed, had it gone on to its end
    steps: tuple[str, ...] = ()  # those that would have failed, if this comes from a preflight
    log: str | None = None  # the file that has the job's output
    traceback: str | None = None  # only for an error that is not Craftline's

    @field_validator("message", "traceback")
    @classmethod
    def _hide_passwords(cls, text: str | None) -> str | None:
        """Take out passwords, since a client's error often quotes its address, and this goes to logs and Redis."""
        return without_passwords(text) if text else text

    @classmethod
    def of(cls, error: Exception, advice: str = "") -> Self:
        """Describe an exception. `advice` is added to an error that is not Craftline's, and so gives none itself."""
        if isinstance(error, CraftlineError):
            checks = tuple(error.results) if isinstance(error, ChecksFailed) else ()
            return cls(
                message=error.message,
                file=error.file,
                field=error.field,
                checks=checks,
                check=error.check,
                steps=error.steps,
            )
        if is_disk_full(error):
            return cls.of(DiskFull())

        file = None
        if isinstance(error, OSError) and error.filename is not None:
            file = str(error.filename)
        message = f"{one_line(error)}. {advice}".strip()
        return cls(message=message, file=file, traceback="".join(traceback.format_exception(error)))

    @classmethod
    def logged(cls, error: Exception, log: Path | None) -> Self:
        """Print an exception to this process's output, kept in `log`, and describe it without its traceback."""
        failure = cls.of(error)
        say(failure.traceback or f"error: {failure.message}")
        return failure.model_copy(update={"log": str(log) if log else None, "traceback": None})

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Read a failure that was stored in Redis. Content of any other shape is quoted as the message."""
        try:
            return cls.model_validate(content)
        except ValidationError:
            return cls(message=str(content)[:400])

    def as_error(self, advice: str = "") -> CraftlineError:
        """Return the error for the run to report. Its message ends with `advice`, and with where the log is."""
        sentences = [self.message, advice]
        if self.log:
            sentences.append(f"Log: {self.log}")

        error = ChecksFailed(self.checks) if self.checks else CraftlineError("", file=self.file, field=self.field)
        error.message = " ".join(sentence for sentence in sentences if sentence)
        error.args = (error.message,)
        error.check = self.check
        error.log = self.log
        error.traceback = self.traceback
        return error


def step_id_of(step: Step) -> str:
    """Return the text by which jobs and the queue refer to a step, which is `asset/fingerprint`."""
    return f"{step.asset}/{step.fingerprint}"


def input_ids_of(step: Step) -> list[str]:
    """Return the step id of each of the step's inputs."""
    return [f"{node.asset}/{fingerprint}" for node, fingerprint in step.inputs]


class PendingStep(NamedTuple):
    """A `PendingStep` is a step that a run has asked a job or a worker to build."""

    step: Step
    dagster_run_id: str | None
    backfill_id: str | None = None  # a detached backfill has no Dagster run


class StoredStep(BaseModel):
    """A `StoredStep` is a step in the form that a JSON file holds it."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    node: AssetPartition = Field(validation_alias="slot", serialization_alias="slot")  # as stored files have it
    recipe: dict[str, Any]
    inputs: tuple[Address, ...]
    locations: dict[str, str]
    peers: tuple[str, ...] = ()

    @classmethod
    def of(cls, step: Step, **other_fields: Any) -> Self:
        """Describe a step. `other_fields` are those that a subclass adds."""
        recipe = step.recipe.model_dump(mode="json", serialize_as_any=True)
        return cls(
            node=step.node,
            recipe=recipe,
            inputs=step.inputs,
            locations=dict(step.locations),
            peers=step.peers,
            **other_fields,
        )

    def as_step(self, asset: str) -> Step:
        """Return the step, or raise `ValidationError` if its recipe is not one of this asset's."""
        recipe = _recipe_adapter(asset).validate_python(self.recipe)
        return Step(self.node, recipe, self.inputs, self.locations, self.peers)


@functools.cache
def _recipe_adapter(asset: str) -> TypeAdapter[Any]:
    return TypeAdapter(GRAPH[asset].recipe_type)


class _StepFile(StoredStep):
    dagster_run_id: str | None
    backfill_id: str | None = None


class PendingSteps:
    """`PendingSteps` keeps steps as files in the home, so that a job or a worker can build one without planning.

    A job or a message on the queue carries a step's id and nothing else. So whoever can write to Redis can't choose
    the code or the model that a worker loads.
    """

    def __init__(self, home: Home) -> None:
        self._folder = home.pending_steps
        self._store = home.store

    def add(self, step: Step, dagster_run_id: str | None, backfill_id: str | None = None) -> None:
        """Write the step's file, which stays until the step is built."""
        content = _StepFile.of(step, dagster_run_id=dagster_run_id, backfill_id=backfill_id)
        write_json(self._path(step_id_of(step)), content.model_dump(mode="json"))

    def read(self, step_id: str) -> PendingStep | None:
        """Return the step with this id, or None if it has been built. Raise if the id or the file is not sound."""
        parts = _STEP_ID.fullmatch(step_id)
        if parts is None or parts["asset"] not in GRAPH:
            raise CraftlineError(f"{step_id[:80]!r} is not the id of a step.")
        asset = parts["asset"]

        path = self._path(step_id)
        revalidate(self._folder, path.parent)
        try:
            pending = _parse_step_file(path.read_bytes(), asset)
        except FileNotFoundError:
            self._store.revalidate(asset)
            if self._store.find(asset, parts["fingerprint"]):
                return None
            raise CraftlineError(f"There is no pending step {path}. Use the same home as the run.", file=path) from None

        if pending is None or step_id_of(pending.step) != step_id:
            raise CraftlineError(
                f"{path} is damaged, or from another version of Craftline. Use one version everywhere, and run again.",
                file=path,
            )
        return pending

    def name_of(self, step_id: str) -> str:
        """Return the step's name for people, as in `prompts[3]`, or its id if its file can't be read."""
        try:
            pending = self.read(step_id)
        except CraftlineError:
            return step_id
        return pending.step.name if pending else step_id

    def build(self, step_id: str, execution: ExecutionSettings, should_stop: Callable[[], bool]) -> float | None:
        """Build a step in this process. Return the seconds that it took, or None if its artifact was there already."""
        started = time.monotonic()
        pending = self.read(step_id)
        if pending is None:
            return None
        step = pending.step

        say(f"started {step.name}")
        for asset in {step.asset, *(node.asset for node, _ in step.inputs)}:
            self._store.revalidate(asset)
        with using_kept_code(self._store.kept_code):
            ensured = ensure(
                step,
                self._store,
                execution,
                dagster_run_id=pending.dagster_run_id,
                should_stop=should_stop,
                backfill_id=pending.backfill_id,
            )
        self._path(step_id).unlink(missing_ok=True)

        seconds = time.monotonic() - started
        if not ensured.was_built:
            say(f"reused  {step.name} in {seconds:.1f} s")
            return None
        say(f"built   {step.name} in {seconds:.1f} s")
        return seconds

    def _path(self, step_id: str) -> Path:
        return self._folder / f"{step_id}.json"


def _parse_step_file(text: bytes, asset: str) -> PendingStep | None:
    """Return the step that a file describes, or None if the file doesn't have the shape of one of this asset's."""
    try:
        content = _StepFile.model_validate_json(text)
        step = content.as_step(asset)
    except ValidationError:
        return None
    return PendingStep(step, content.dagster_run_id, content.backfill_id)
