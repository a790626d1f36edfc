"""A job's folder in the home: what it is to do, its log, and what it says of how that went."""

import uuid
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, SerializeAsAny, ValidationError

from assets.registry import FullExperiment
from assets.settings import Experiment
from pipeline.executors.failures import Failure
from resources.cluster.launcher import LOG
from resources.files import write_json
from resources.home.layout import Home


class Task(BaseModel):
    kind: str  # an asset, `worker` or `serve`
    experiment: SerializeAsAny[Annotated[Experiment, BeforeValidator(FullExperiment.model_validate)]]
    owner: str | None = None  # the process that cancels it when done; None leaves it running
    tickets: tuple[str, ...] = ()
    listen_on: tuple[str | None, int] = (None, 0)  # a server's host and port


class Outcome(BaseModel):
    """Only ever an explanation. Whether a step succeeded is for the store to say."""

    ending: Literal["finished", "warned"] | None = None
    failures: dict[str, Failure] = {}  # by ticket, or by kind for a worker or a server


@dataclass(frozen=True)
class JobFolder:
    path: Path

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
        return self.path / LOG

    def read_task(self) -> Task:
        return Task.model_validate_json((self.path / "task.json").read_bytes())

    def read_outcome(self) -> Outcome:
        try:
            return Outcome.model_validate_json((self.path / "outcome.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return Outcome()

    def write_outcome(self, outcome: Outcome) -> None:
        write_json(self.path / "outcome.json", outcome.model_dump(mode="json"))
