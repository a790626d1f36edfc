"""Finding what no root needs, and removing it."""

import fcntl
import json
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from resources.errors import Damage
from resources.files import is_locked, list_folder
from resources.home.layout import Home
from resources.runtime.processes import has_died
from resources.store.artifact import Artifact
from resources.store.lineage import lineage
from resources.store.manifest import Manifest
from resources.store.store import CHECKPOINTS, PUBLISHED, SET_ASIDE, STAGING, ArtifactStore

# What running commands need of the store. A claim is a locked file, so it ends with its process, on any machine.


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


TRASH = "trash"
IRREPLACEABLE = ("imported", "imported_policy")
"""The store may hold the only copy, so even a damaged one is kept."""
REMOVED = "removed-"  # in the name of one that its user has let go of


class Garbage(NamedTuple):
    path: Path
    asset: str
    kind: str  # `artifact`, `set aside`, `progress` or `staging`
    bytes: int  # without files that another artifact shares

    @property
    def fingerprint(self) -> str:
        return self.path.name.removeprefix(f"{STAGING}+").replace("+", "-").partition("-")[0]


def find_garbage(store: ArtifactStore, roots: Collection[Key], every_build_of: Collection[Key]) -> list[Garbage]:
    """A root need not be built yet. One that is damaged raises, since its needs are unknown."""
    roots = {*roots, *every_build_of}
    built = [artifact for root in roots if (artifact := store.find(*root))]
    for asset, fingerprint in every_build_of:
        for path in list_folder(store.root / SET_ASIDE / asset, f"{fingerprint}-*"):
            with suppress(Damage):
                built.append(Artifact(path, Manifest.read(path)))
    ancestors = lineage(store, built, with_starts=True)
    needed = {artifact.path for _, artifact in ancestors if artifact}
    # An ancestor that is damaged, or was rebuilt with other bytes, is kept by its name.
    names = {*roots, *((ref.asset, ref.fingerprint) for ref, _ in ancestors)}
    lost = {(ref.asset, ref.fingerprint) for ref, artifact in ancestors if artifact is None}
    found = [(path, "artifact") for path in store.folders() if (path.parent.name, path.name) not in names]
    for path in list_folder(store.root / SET_ASIDE, "*/*"):
        if path.parent.name in IRREPLACEABLE and REMOVED not in path.name:
            continue
        if path not in needed and (path.parent.name, path.name.partition("-")[0]) not in lost:
            found.append((path, "set aside"))
    for path in list_folder(store.root / CHECKPOINTS, "*/*"):
        if (path.parent.name, path.name) not in roots:
            found.append((path, "progress"))
    staged = (store.root / PUBLISHED).glob(f"*/{STAGING}+*")
    found += [(path, "staging") for path in staged if has_died(path.name.rpartition("+")[2])]
    return [Garbage(path, path.parent.name, kind, _own_bytes(path)) for path, kind in found]


def discard(store: ArtifactStore, paths: Iterable[Path]) -> None:
    """Each goes by one rename, so that nobody finds half an artifact. `empty_trash` frees the space."""
    for path in paths:
        (store.root / TRASH).mkdir(exist_ok=True)
        path.rename(store.root / TRASH / uuid.uuid4().hex)


def empty_trash(store: ArtifactStore) -> None:
    for path in (store.root / TRASH).glob("*"):
        shutil.rmtree(path, ignore_errors=True)


def _own_bytes(folder: Path) -> int:
    files = [path.stat() for path in list_folder(folder, "**/*") if path.is_file()]
    return sum(file.st_size for file in files if file.st_nlink == 1)
