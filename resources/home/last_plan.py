"""An experiment's last plan, for `status` to explain what is stale, `gc` to keep and `reindex` to show."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from resources.home.layout import Record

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
