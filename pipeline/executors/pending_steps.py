"""A step as a file in the home, so that a job or a worker can build it without planning.

A job or a message names a step by its ticket and carries nothing else. So whoever can write to Redis can't
choose the code or the model that a worker loads.
"""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from assets.build import ensure
from assets.planner.plan import FINGERPRINT_LENGTH, Address, AssetPartition, Step
from assets.registry import GRAPH
from ops.execution.settings import ExecutionSettings
from resources.errors import CraftlineError
from resources.files import revalidate, write_json
from resources.home.layout import Home
from resources.plugins import as_planned
from resources.runtime.progress import say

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
