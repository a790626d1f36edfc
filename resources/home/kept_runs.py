"""The home keeps every run's settings under a name, such as `demo@2`, which never comes to mean another run.

A *run* is an experiment with one set of settings, files and model revisions, however often it was started. A *step*
builds one partition of an asset, and its *fingerprint* names its output in the store. A *variant* is one combination
of the values that a sweep tries, and a plain experiment is its own only variant. Under the home's `runs/`:

    FAMILY/N/run.json      the settings of run N. The family is the experiment's name, up to any `--`
    FAMILY/N/steps.json    the fingerprint of each step that it has planned, by the variant's position
    .files/DIGEST/         a copy of the user's files that one setting names
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock
from pydantic import BaseModel

from resources.files import list_folder, write_record
from resources.home.layout import Home, Record

_NUMBERED_NAME = re.compile(r"(?P<experiment>[\w.-]+)@(?P<number>[0-9]{1,9})", re.ASCII)
_RUN_FILE = "run.json"
_STEPS_FILE = "steps.json"

Fingerprints = dict[str, str]
"""`Fingerprints` has the fingerprint of each of a variant's steps, by a name such as `awr_policy[real/0]`."""


class CopiedFiles(BaseModel):
    """`CopiedFiles` says where the home has the files that a setting's value named."""

    key: str  # the setting's
    value: str  # which names the copy, from the folder of copies


class RunRecord(BaseModel):
    """A `RunRecord` is the content of `run.json`."""

    experiment: str  # its name
    variants: list[str]  # their names, in order; empty unless it is a sweep
    identity: str  # a hash of the settings that shape results, with files counted by their content
    source: str  # the file, preset or run that it was first read from
    overrides: list[str]  # as `--set` takes them
    last_started: datetime
    settings: dict[str, Any]  # all of them, since a default may change
    copies: dict[str, CopiedFiles]  # by the value that the settings have
    commits: dict[str, str]  # of the models from the hub, by `MODEL@REVISION`


@dataclass(frozen=True)
class KeptRun:
    """A `KeptRun` is one run's folder in the home, with its record."""

    folder: Path
    record: RunRecord

    @classmethod
    def all(cls, home: Home, family: str = "*", number: str = "*") -> list[Self]:
        """Return the home's runs, or those of a family or a number, with the one that was started last at the end."""
        runs = []
        for path in list_folder(home.runs, f"{family}/{number}/{_RUN_FILE}"):
            content = Record(path).read()
            if content:
                runs.append(cls(path.parent, RunRecord.model_validate(content)))
        return sorted(runs, key=lambda run: run.record.last_started)

    @property
    def name(self) -> str:
        """The name is the experiment's, with the run's number."""
        return self.numbered(self.record.experiment)

    def numbered(self, name: str) -> str:
        """Add the run's number to the name of its experiment, or of one of its variants."""
        return f"{name}@{self.folder.name}"

    def fingerprints(self) -> dict[int, Fingerprints]:
        """Return the steps that each variant has planned, by its position."""
        return {int(position): steps for position, steps in Record(self.folder / _STEPS_FILE).read().items()}

    def agrees_with(self, planned: Mapping[int, Fingerprints]) -> bool:
        """Say whether every step that both this run and `planned` have has the same fingerprint in both."""
        known = self.fingerprints()
        for position, steps in planned.items():
            known_steps = known.get(position, {})
            if any(known_steps.get(step, fingerprint) != fingerprint for step, fingerprint in steps.items()):
                return False
        return True

    def save(self, planned: Mapping[int, Fingerprints]) -> None:
        """Write the record, and add newly planned steps to those of earlier starts, which may have planned others."""
        known = self.fingerprints()
        merged = {str(position): known.get(position, {}) | steps for position, steps in planned.items()}
        Record(self.folder / _STEPS_FILE).update(merged)
        write_record(self.folder / _RUN_FILE, self.record.model_dump(mode="json"))

    def forget(self) -> None:
        """Delete the run's records. Its folder stays, so that its number is never given again."""
        (self.folder / _RUN_FILE).unlink(missing_ok=True)
        (self.folder / _STEPS_FILE).unlink(missing_ok=True)


class NamedRun(NamedTuple):
    """A `NamedRun` is what a name stands for: a whole run, or one variant of a sweep's run."""

    run: KeptRun
    position: int | None  # of the variant

    @property
    def name(self) -> str:
        """The name always has the run's number, even if it was asked for without."""
        if self.position is None:
            return self.run.name
        return self.run.numbered(self.run.record.variants[self.position])


def is_numbered_name(text: str) -> bool:
    """Say whether a text has the form of a run's name, as `demo@2` does."""
    return _NUMBERED_NAME.fullmatch(text) is not None


def find_run(home: Home, name: str) -> NamedRun | None:
    """Return the run of this name, if the home has it. Without a number, a name stands for its latest run."""
    numbered = _NUMBERED_NAME.fullmatch(name)
    if numbered:
        name = numbered["experiment"]
        runs = KeptRun.all(home, number=numbered["number"])
    else:
        runs = KeptRun.all(home)

    for run in reversed(runs):
        if name == run.record.experiment:
            return NamedRun(run, None)
        if name in run.record.variants:
            return NamedRun(run, run.record.variants.index(name))
    return None


@contextmanager
def locked_family(home: Home, family: str) -> Iterator[list[KeptRun]]:
    """Give a family's runs, and keep other processes from adding to them or changing them until the block ends."""
    (home.runs / family).mkdir(parents=True, exist_ok=True)
    with FileLock(home.runs / family / ".lock"):
        yield KeptRun.all(home, family)


def new_run_folder(home: Home, family: str) -> Path:
    """Return the folder with the first number that the family has never used. Call this within `locked_family`."""
    folders = (home.runs / family / str(number) for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())
