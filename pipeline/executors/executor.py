"""What the dispatcher needs of a place that builds steps, and what it hears back."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from assets.build import find_current
from assets.planner.plan import Step
from resources.errors import CraftlineError
from resources.store.store import ArtifactStore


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
