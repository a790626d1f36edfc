"""A job's folder in the home: what it is to do, its log, and what it says of how that went."""

import uuid
from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, SerializeAsAny, ValidationError

from assets.registry import FullExperiment
from assets.settings import Experiment
from pipeline.executors.failures import Failure
from resources.cluster.launcher import LOG
from resources.files import revalidate, write_json
from resources.home.layout import Home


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
