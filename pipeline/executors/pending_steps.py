"""A step as a file in the home, so that a job or a worker can build it without planning.

A job or a message names an order by its ticket and carries nothing else. So whoever can write to Redis can't
choose the code or the model that a worker loads.
"""

import re
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from assets.planner.plan import FINGERPRINT_LENGTH, Address, AssetPartition, Step
from assets.registry import GRAPH
from resources.errors import CraftlineError
from resources.files import write_json
from resources.home.layout import Home

_TICKET = re.compile(rf"(?P<asset>\w+)/(?P<fingerprint>[0-9a-f]{{{FINGERPRINT_LENGTH}}})")


class _Order(BaseModel):
    slot: AssetPartition
    recipe: dict[str, Any]
    inputs: tuple[Address, ...]
    locations: dict[str, str]
    peers: tuple[str, ...] = ()
    dagster_run_id: str | None


def ticket_of(step: Step) -> str:
    return f"{step.asset}/{step.fingerprint}"


class Orders:
    def __init__(self, home: Home) -> None:
        self._folder, self._store = home.orders, home.store

    def place(self, step: Step, dagster_run_id: str | None) -> None:
        order = _Order(
            slot=step.slot,
            recipe=step.recipe.model_dump(mode="json", serialize_as_any=True),
            inputs=step.inputs,
            locations=dict(step.locations),
            peers=step.peers,
            dagster_run_id=dagster_run_id,
        )
        write_json(self._folder / f"{ticket_of(step)}.json", order.model_dump(mode="json"))

    def read(self, ticket: str) -> tuple[Step, str | None] | None:
        """The step, and the Dagster run that asked for it. None if the order has been filled."""
        if (parts := _TICKET.fullmatch(ticket)) is None or parts["asset"] not in GRAPH:
            raise CraftlineError(f"{ticket[:80]!r} is not a ticket of Craftline's.")
        path = self._folder / f"{ticket}.json"
        try:
            order = _Order.model_validate_json(path.read_bytes())
            kind = GRAPH[parts["asset"]]
            recipe = TypeAdapter(kind.recipe_type).validate_python(order.recipe)
        except FileNotFoundError:
            if self._store.find(parts["asset"], parts["fingerprint"]):
                return None
            raise CraftlineError(f"There is no order {path}. Use the same home as the run.", file=path) from None
        except ValidationError:
            step = None
        else:
            step = Step(order.slot, recipe, order.inputs, order.locations, order.peers)
        if step is None or ticket_of(step) != ticket:
            raise CraftlineError(
                f"{path} is damaged, or from another version of Craftline. Use one version everywhere, and run again.",
                file=path,
            )
        return step, order.dagster_run_id

    def name_of(self, ticket: str) -> str:
        """The step's name, for people."""
        try:
            return order[0].name if (order := self.read(ticket)) else ticket
        except CraftlineError:
            return ticket

    def discard(self, step: Step) -> None:
        (self._folder / f"{ticket_of(step)}.json").unlink(missing_ok=True)
