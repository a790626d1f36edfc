"""What running commands need of the store. A claim is a locked file, so it ends with its process, on any machine."""

import fcntl
import json
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock

from resources.files import is_locked, list_folder
from resources.home.layout import Home

Key = tuple[str, str]
"""An asset and a fingerprint."""


class Claim:
    """Take it before looking at the store: what is there then, or is built later, stays until `close`."""

    def __init__(self, home: Home, keys: Iterable[Key]) -> None:
        self._path = home.root / "claims" / f"{uuid.uuid4().hex}.json"
        with _lock(home):
            self._file = self._path.open("x")
            fcntl.flock(self._file, fcntl.LOCK_EX)
            json.dump(list(keys), self._file)
            self._file.flush()

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


@contextmanager
def frozen_claims(home: Home) -> Iterator[set[Key]]:
    """All that is claimed. Until the block ends, nothing more can be."""
    with _lock(home):
        claimed: set[Key] = set()
        for path in list_folder(home.root / "claims", "*.json"):
            with suppress(FileNotFoundError), path.open() as file:
                if is_locked(file):
                    claimed.update(map(tuple, json.load(file)))
                else:
                    path.unlink()
        yield claimed


def _lock(home: Home) -> FileLock:
    (home.root / "claims").mkdir(parents=True, exist_ok=True)
    return FileLock(home.root / "claims" / "lock")
