"""What the dispatcher needs of a place that builds steps, and what it hears back."""

import re
import time
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from pydantic import BaseModel, TypeAdapter, ValidationError, field_validator

from assets.build import ensure, find_current
from assets.planner.plan import FINGERPRINT_LENGTH, Address, AssetPartition, Step
from assets.registry import GRAPH
from ops.checks import ChecksFailed
from ops.execution.settings import ExecutionSettings
from resources.errors import CraftlineError, DiskFull, is_disk_full, one_line
from resources.files import revalidate, write_json
from resources.home.layout import Home
from resources.plugins import as_planned
from resources.runtime.addresses import without_passwords
from resources.runtime.progress import say
from resources.store.manifest import CheckResult
from resources.store.store import ArtifactStore

# An error as data, on its way from a job or a worker back to the run.


class Failure(BaseModel):
    message: str
    file: str | None = None
    field: str | None = None
    checks: tuple[CheckResult, ...] = ()
    log: str | None = None
    traceback: str | None = None

    @field_validator("message", "traceback")
    @classmethod
    def _hide_passwords(cls, text: str | None) -> str | None:
        """A client's error often quotes its address, and this goes on to logs, Dagster and Redis."""
        return text and without_passwords(text)

    @classmethod
    def of(cls, error: Exception, advice: str = "") -> Self:
        """`advice` is for an error that is not Craftline's, and so has none of its own."""
        trace = "".join(traceback.format_exception(error))
        if is_disk_full(error) and not isinstance(error, CraftlineError):
            error = DiskFull()
        if not isinstance(error, CraftlineError):
            file = error.filename if isinstance(error, OSError) else None
            return cls(message=f"{one_line(error)}. {advice}".strip(), file=file and str(file), traceback=trace)
        checks = tuple(error.results) if isinstance(error, ChecksFailed) else ()
        return cls(message=error.message, file=error.file, field=error.field, checks=checks)

    @classmethod
    def logged(cls, error: Exception, log: Path | None) -> Self:
        """Also prints the error, to what is kept as `log`."""
        failure = cls.of(error)
        say(failure.traceback or f"error: {failure.message}")
        return failure.model_copy(update={"log": str(log) if log else None, "traceback": None})

    @classmethod
    def read(cls, content: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(content)
        except ValidationError:
            return cls(message=str(content)[:400])

    def as_error(self, advice: str = "") -> CraftlineError:
        error = ChecksFailed(self.checks) if self.checks else CraftlineError("", file=self.file, field=self.field)
        error.message = " ".join(filter(None, [self.message, advice, self.log and f"Log: {self.log}"]))
        error.args, error.log, error.traceback = (error.message,), self.log, self.traceback
        return error


def out_of_attempts(attempts: int, ending: str, log: Path) -> Failure:
    advice = "Its progress is kept. Check the job's time_limit and memory, or raise execution.slurm.resubmissions."
    return Failure(message=f"Attempt {attempts} was the last: {ending}. {advice}", log=str(log))


# A step as a file in the home, so that a job or a worker can build it without planning.
# A job or a message names a step by its ticket and carries nothing else. So whoever can write to Redis can't choose the
# code or the model that a worker loads.


_TICKET = re.compile(rf"(?P<asset>\w+)/(?P<fingerprint>[0-9a-f]{{{FINGERPRINT_LENGTH}}})")


class _PendingStep(BaseModel):
    slot: AssetPartition  # the step's node, under the key that stored files have
    recipe: dict[str, Any]
    inputs: tuple[Address, ...]
    locations: dict[str, str]
    peers: tuple[str, ...] = ()
    dagster_run_id: str | None


def ticket_of(step: Step) -> str:
    return f"{step.asset}/{step.fingerprint}"


def input_tickets(step: Step) -> list[str]:
    return [f"{node.asset}/{fingerprint}" for node, fingerprint in step.inputs]


class PendingSteps:
    def __init__(self, home: Home) -> None:
        self._folder, self._store = home.pending_steps, home.store

    def add(self, step: Step, dagster_run_id: str | None) -> None:
        pending = _PendingStep(
            slot=step.node,
            recipe=step.recipe.model_dump(mode="json", serialize_as_any=True),
            inputs=step.inputs,
            locations=dict(step.locations),
            peers=step.peers,
            dagster_run_id=dagster_run_id,
        )
        write_json(self._path(ticket_of(step)), pending.model_dump(mode="json"))

    def read(self, ticket: str) -> tuple[Step, str | None] | None:
        """The step, and the Dagster run that asked for it. None if it has been built."""
        if (parts := _TICKET.fullmatch(ticket)) is None or parts["asset"] not in GRAPH:
            raise CraftlineError(f"{ticket[:80]!r} is not a ticket of Craftline's.")
        path = self._path(ticket)
        revalidate(self._folder, path.parent)
        try:
            pending = _PendingStep.model_validate_json(path.read_bytes())
            kind = GRAPH[parts["asset"]]
            recipe = TypeAdapter(kind.recipe_type).validate_python(pending.recipe)
        except FileNotFoundError:
            self._store.revalidate(parts["asset"])
            if self._store.find(parts["asset"], parts["fingerprint"]):
                return None
            raise CraftlineError(f"There is no order {path}. Use the same home as the run.", file=path) from None
        except ValidationError:
            step = None
        else:
            step = Step(pending.slot, recipe, pending.inputs, pending.locations, pending.peers)
        if step is None or ticket_of(step) != ticket:
            raise CraftlineError(
                f"{path} is damaged, or from another version of Craftline. Use one version everywhere, and run again.",
                file=path,
            )
        return step, pending.dagster_run_id

    def name_of(self, ticket: str) -> str:
        """The step's name, for people."""
        try:
            return pending[0].name if (pending := self.read(ticket)) else ticket
        except CraftlineError:
            return ticket

    def build(self, ticket: str, execution: ExecutionSettings, should_stop: Callable[[], bool]) -> float | None:
        """In a job or a worker. Returns the seconds that it took, or None if the artifact was there already."""
        started = time.monotonic()
        if (pending := self.read(ticket)) is None:
            return None
        step, run_id = pending
        say(f"started {step.name}")
        for asset in {step.asset, *(node.asset for node, _ in step.inputs)}:
            self._store.revalidate(asset)
        with as_planned(self._store.code):
            was_built = ensure(step, self._store, execution, dagster_run_id=run_id, should_stop=should_stop).was_built
        self._path(ticket).unlink(missing_ok=True)
        seconds = time.monotonic() - started
        say(f"{'built ' if was_built else 'reused'}  {step.name} in {seconds:.1f} s")
        return seconds if was_built else None

    def _path(self, ticket: str) -> Path:
        return self._folder / f"{ticket}.json"


class StepResult(NamedTuple):
    step: Step
    built_by: dict[str, Any] | None = None  # metadata about its job; None if it did not have to be built
    error: CraftlineError | None = None


class LogMessage(NamedTuple):
    text: str
    is_log: bool = False  # a job's own output


Event = StepResult | LogMessage


class Executor(Protocol):
    poll_seconds: float

    def check(self, assets: Collection[str]) -> None:
        """Raises `BadInput` if steps of these assets could not be run."""

    def add(self, step: Step) -> None:
        """Its inputs are in the store, or were added before. Unless it stays here, it is among the pending steps."""

    def poll(self, upcoming: Collection[str]) -> list[Event]:
        """Move the work along. More steps of the assets `upcoming` are yet to be added."""

    def summary(self) -> str: ...

    def close(self) -> None:
        """Cancel whatever is left."""


def is_published(step: Step, store: ArtifactStore) -> bool:
    """The one test of success. No job's exit status or message is taken for it."""
    store.revalidate(step.asset)
    try:
        return store.path(step.asset, step.fingerprint).is_dir() and find_current(step, store) is not None
    except CraftlineError:
        return False
