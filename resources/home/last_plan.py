"""An experiment's last plan, for `status` to explain what is stale, `gc` to keep and `reindex` to show."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from resources.files import list_folder, sha256_of_json, write_atomically
from resources.home.layout import Home, Record

_STARTS = "starts"  # a key beside the steps' names


@dataclass(frozen=True)
class Entry:
    asset: str
    fingerprints: tuple[str, ...]  # the planned one, and until that is built, the build that it replaces
    starts: tuple[tuple[str, str], ...] = ()  # the asset and fingerprint of each
    is_dropped: bool = False  # the experiment no longer has the step


class LastPlan:
    def __init__(self, record: Record) -> None:
        self._record = record
        self.path = self._record.path
        stored = self._record.read()
        starts = stored.pop(_STARTS, {})
        self.entries: dict[str, Entry] = {
            name: Entry(
                asset=name.partition("[")[0],
                fingerprints=tuple(filter(None, own)),
                starts=tuple(map(tuple, starts.get(name, ()))),
                is_dropped=not own or own[0] is None,
            )
            for name, own in stored.items()
            if isinstance(own, list)
        }

    @property
    def current(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if not entry.is_dropped]

    def update(self, planned: Mapping[str, Entry], names: Collection[str]) -> None:
        """`planned` may be only a part of the experiment, all of whose steps are `names`."""
        entries = {name: replace(old, is_dropped=name not in names) for name, old in self.entries.items()} | {**planned}
        stored = {name: [None] * entry.is_dropped + list(entry.fingerprints) for name, entry in entries.items()}
        starts = {name: list(map(list, entry.starts)) for name, entry in entries.items() if entry.starts}
        self._record.update({**stored, _STARTS: starts})


# Who has planned what in a home. Two files may share a name, and a run with `--set` is not its file's own plan.


UNKNOWN_SOURCE = ""
_LATEST, _OWN = "latest.json", "own.json"


@dataclass(frozen=True)
class Owner:
    """An experiment's name, as one file or preset has it."""

    home: Home
    name: str
    key: str

    @classmethod
    def of(cls, home: Home, name: str, source: str) -> Self:
        """Call before the name's last plan is replaced."""
        cls._adopt(home, name)
        return cls._register(home, name, source)

    @classmethod
    def all(cls, home: Home) -> list[Self]:
        for name in home.experiments():
            cls._adopt(home, name)
        return cls._named(home, "*")

    @classmethod
    def _adopt(cls, home: Home, name: str) -> None:
        """A last plan that nobody owns may be any file's, so it gets an owner of its own."""
        if not any(owner.plan_files for owner in cls._named(home, name)) and home.last_plan(name).read():
            earlier = cls._register(home, name, UNKNOWN_SOURCE)
            write_atomically(earlier.latest.path, home.last_plan(name).path.read_bytes())
            earlier.remember(own for entry in earlier.latest.entries.values() for own in entry.fingerprints)

    @classmethod
    def _named(cls, home: Home, name: str) -> list[Self]:
        return [cls(home, path.parent.name, path.name) for path in list_folder(home.root, f"plans/{name}/*/")]

    @classmethod
    def _register(cls, home: Home, name: str, source: str) -> Self:
        owner = cls(home, name, sha256_of_json(source)[:16])
        owner._about.update({"source": source})
        return owner

    @property
    def source(self) -> str:
        return self._about.read().get("source", UNKNOWN_SOURCE)

    @property
    def latest(self) -> LastPlan:
        return LastPlan(Record(self._folder / _LATEST))

    @property
    def own(self) -> LastPlan:
        """Of its last run without overrides."""
        return LastPlan(Record(self._folder / _OWN))

    @property
    def plan_files(self) -> list[Path]:
        """Empty once it is forgotten."""
        return [path for name in (_LATEST, _OWN) if (path := self._folder / name).exists()]

    @property
    def ever_planned(self) -> set[str]:
        return set(self._about.read().get("fingerprints", ()))

    def remember(self, fingerprints: Iterable[str]) -> None:
        self._about.update({"fingerprints": sorted({*self.ever_planned, *fingerprints})})

    def __str__(self) -> str:
        return self.name if self.source in (UNKNOWN_SOURCE, self.name) else f"{self.name} ({self.source})"

    @property
    def _folder(self) -> Path:
        return self.home.root / "plans" / self.name / self.key

    @property
    def _about(self) -> Record:
        return Record(self._folder / "about.json")
