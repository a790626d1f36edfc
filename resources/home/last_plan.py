"""The home remembers each experiment's last plan, for `status` to explain, `gc` to keep and `reindex` to show.

A *plan* lists an experiment's steps. A *step* builds one partition of an asset, and its *fingerprint* is the hash that
identifies its output. The *home* is the folder that holds Craftline's results and records. A *preset* is an experiment
that comes with Craftline.

Two files may give their experiments one name, and a run with `--set` is not its file's own plan. So there are several
records under the home's `plans/`:

    NAME.json                  the last plan under that name, from whichever file
    NAME/KEY/latest.json       the last plan from one file or preset, which is called its owner
    NAME/KEY/own.json          that owner's last plan without overrides
    NAME/KEY/about.json        the owner's path or preset, and every fingerprint that it has ever planned
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from resources.files import list_folder, sha256_of_json, write_atomically
from resources.home.layout import Home, Record
from resources.store.manifest import split_step_name

_STARTS = "starts"  # a key of the stored record, beside the steps' names
_UNKNOWN_SOURCE = ""
_LATEST_FILE = "latest.json"
_WITHOUT_OVERRIDES_FILE = "own.json"


@dataclass(frozen=True)
class PlannedStep:
    """A `PlannedStep` is what a recorded plan remembers of one step."""

    asset: str
    fingerprints: tuple[str, ...]  # the planned one, and until that is built, the build that it replaces
    starts: tuple[tuple[str, str], ...] = ()  # the asset and fingerprint of each checkpoint that it trains on from
    is_dropped: bool = False  # whether the experiment no longer has the step


class LastPlan:
    """A `LastPlan` is one recorded plan. `entries` has each step's entry by the step's name, as it was when read.

    The record maps each step's name to its list of fingerprints. A dropped step's list starts with null.
    """

    def __init__(self, record: Record) -> None:
        self._record = record
        self.path = record.path

        stored = record.read()
        starts_by_step = stored.pop(_STARTS, {})
        self.entries: dict[str, PlannedStep] = {}
        for name, fingerprints in stored.items():
            if isinstance(fingerprints, list):
                asset, _ = split_step_name(name)
                self.entries[name] = PlannedStep(
                    asset=asset,
                    fingerprints=tuple([fingerprint for fingerprint in fingerprints if fingerprint]),
                    starts=tuple(map(tuple, starts_by_step.get(name, ()))),
                    is_dropped=not fingerprints or fingerprints[0] is None,
                )

    @property
    def current(self) -> list[PlannedStep]:
        """The current entries are those of the steps that the experiment still has."""
        return [entry for entry in self.entries.values() if not entry.is_dropped]

    def update(self, planned: Mapping[str, PlannedStep], names: Collection[str]) -> None:
        """Write the `planned` entries, which may be only a part of the experiment, to the record.

        `names` are all the experiment's steps. An older entry stays, and is marked as dropped if it is not among them.
        """
        entries = {name: replace(entry, is_dropped=name not in names) for name, entry in self.entries.items()}
        entries.update(planned)

        stored: dict[str, Any] = {}
        starts_by_step = {}
        for name, entry in entries.items():
            stored[name] = [None, *entry.fingerprints] if entry.is_dropped else list(entry.fingerprints)
            if entry.starts:
                starts_by_step[name] = [list(start) for start in entry.starts]
        stored[_STARTS] = starts_by_step
        self._record.update(stored)


@dataclass(frozen=True)
class PlanOwner:
    """A `PlanOwner` is one file or preset that has planned an experiment of some name in a home."""

    home: Home
    name: str  # the experiment's
    key: str  # a hash of its source

    @classmethod
    def of(cls, home: Home, name: str, source: str) -> Self:
        """Register and return the owner for a file's path or a preset. Call it before the name's plan is replaced."""
        cls._adopt_unowned_plan(home, name)
        return cls._register(home, name, source)

    @classmethod
    def all(cls, home: Home) -> list[Self]:
        """Return all of a home's owners, even those that `gc --forget` has left without plans."""
        for name in home.experiments():
            cls._adopt_unowned_plan(home, name)
        return cls._matching(home, "*")

    @classmethod
    def _adopt_unowned_plan(cls, home: Home, name: str) -> None:
        """Give a last plan that has no owner one of its own, since it may have come from any file."""
        has_owner = any(owner.plan_files for owner in cls._matching(home, name))
        last_plan = home.last_plan(name)
        if has_owner or not last_plan.read():
            return

        owner = cls._register(home, name, _UNKNOWN_SOURCE)
        write_atomically(owner.latest.path, last_plan.path.read_bytes())
        owner.remember(fingerprint for entry in owner.latest.entries.values() for fingerprint in entry.fingerprints)

    @classmethod
    def _matching(cls, home: Home, name_pattern: str) -> list[Self]:
        folders = list_folder(home.root, f"plans/{name_pattern}/*/")
        return [cls(home, name=folder.parent.name, key=folder.name) for folder in folders]

    @classmethod
    def _register(cls, home: Home, name: str, source: str) -> Self:
        owner = cls(home, name, key=sha256_of_json(source)[:16])
        owner._about.update({"source": source})
        return owner

    @property
    def source(self) -> str:
        """The source is the file's path or the preset's name. It is empty if that is unknown."""
        return self._about.read().get("source", _UNKNOWN_SOURCE)

    @property
    def latest(self) -> LastPlan:
        """The owner's last run had this plan, with or without overrides."""
        return LastPlan(Record(self._folder / _LATEST_FILE))

    @property
    def without_overrides(self) -> LastPlan:
        """The owner's last run without overrides had this plan."""
        return LastPlan(Record(self._folder / _WITHOUT_OVERRIDES_FILE))

    @property
    def plan_files(self) -> list[Path]:
        """The owner's plans are recorded in these files. It has none once it is forgotten."""
        paths = [self._folder / _LATEST_FILE, self._folder / _WITHOUT_OVERRIDES_FILE]
        return [path for path in paths if path.exists()]

    @property
    def ever_planned(self) -> set[str]:
        """The owner has planned these fingerprints at some time, so `gc` can say whose a piece of garbage was."""
        return set(self._about.read().get("fingerprints", ()))

    def remember(self, fingerprints: Iterable[str]) -> None:
        """Add fingerprints to `ever_planned`."""
        self._about.update({"fingerprints": sorted({*self.ever_planned, *fingerprints})})

    def __str__(self) -> str:
        return self.name if self.source in (_UNKNOWN_SOURCE, self.name) else f"{self.name} ({self.source})"

    @property
    def _folder(self) -> Path:
        return self.home.root / "plans" / self.name / self.key

    @property
    def _about(self) -> Record:
        return Record(self._folder / "about.json")
