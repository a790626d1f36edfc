"""Several homes may share one MLflow server, so each has an id by which it knows its own runs there.

The *home* is the folder that holds Craftline's results. Its path would not do, since a home can move, and two machines
can each have one at the same path.
"""

import uuid
from pathlib import Path

from resources.home.layout import Home, Record


def id_of(home: Home) -> str:
    """Return the home's id. A home that has moved keeps it, and a copy whose original is in reach gets a new one."""
    record = _record_in(home.root)
    stored = record.read()
    home_id = stored.get("id")
    if home_id is None or _is_copy(home, Path(stored["root"]), home_id):
        home_id = uuid.uuid4().hex[:12]
    record.update({"id": home_id, "root": str(home.root)})
    return home_id


def _is_copy(home: Home, earlier_root: Path, home_id: str) -> bool:
    try:
        return _record_in(earlier_root).read().get("id") == home_id and not earlier_root.samefile(home.root)
    except PermissionError:  # the original is another account's
        return True


def _record_in(root: Path) -> Record:
    return Record(Home(root).tracking_records / "home-id.json")
