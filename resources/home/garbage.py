"""Garbage collection finds the folders in the store that nothing needs, and removes them.

An *artifact* is the folder of files that one step of the pipeline has built. Its *fingerprint* is the hash of the
step's settings and inputs. Two *builds* of one fingerprint may differ in their bytes, and one that is replaced or
damaged is *set aside* in another folder. A step builds in a *staging* folder, and the *home* is the folder around the
store.

A *root* is an artifact that must be kept, with all that it was made from. A running command makes the artifacts of its
plan roots by taking a `Claim` on them.
"""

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
from resources.store.lineage import Ancestor, lineage
from resources.store.manifest import Manifest
from resources.store.store import CHECKPOINTS, PUBLISHED, SET_ASIDE, STAGING, ArtifactStore

ArtifactKey = tuple[str, str]
"""An artifact's key is its asset and its fingerprint."""

IRREPLACEABLE = ("imported", "imported_policy")
"""The store may hold the only copy of these assets, so even one that was set aside as damaged is kept."""

REMOVED_MARK = "removed-"
"""An irreplaceable artifact has this in its name if it was set aside because its user removed it."""

_TRASH = "trash"


# --- Claims ---


class Claim:
    """A `Claim` keeps `gc` from removing some artifacts until `close`, whether they are stored now or built later.

    Take it before looking at the store. It is a locked file, so it also ends with its process, on any machine.
    """

    def __init__(self, home: Home, keys: Iterable[ArtifactKey]) -> None:
        self._path = home.root / "claims" / f"{uuid.uuid4().hex}.json"
        with _lock_on_claims(home):
            self._file = self._path.open("x")
            fcntl.flock(self._file, fcntl.LOCK_EX)
            json.dump(list(keys), self._file)
            self._file.flush()

    def close(self) -> None:
        """End the claim."""
        self._path.unlink(missing_ok=True)
        self._file.close()


@contextmanager
def frozen_claims(home: Home) -> Iterator[set[ArtifactKey]]:
    """Yield the keys of all that is claimed. Until the block ends, nothing more can be."""
    with _lock_on_claims(home):
        claimed: set[ArtifactKey] = set()
        for path in list_folder(home.root / "claims", "*.json"):
            with suppress(FileNotFoundError), path.open() as file:
                if is_locked(file):
                    claimed.update((asset, fingerprint) for asset, fingerprint in json.load(file))
                else:
                    path.unlink()  # its process has died
        yield claimed


def _lock_on_claims(home: Home) -> FileLock:
    folder = home.root / "claims"
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / "lock")


# --- Finding garbage ---


class Garbage(NamedTuple):
    """A piece of `Garbage` is a folder that nothing needs."""

    path: Path
    asset: str
    kind: str  # `artifact`, `set aside`, `progress` or `staging`
    bytes: int  # without files that another artifact shares

    @property
    def fingerprint(self) -> str:
        """The folder belongs to the step with this fingerprint."""
        # Its name is `FINGERPRINT`, or `FINGERPRINT-…` if it is set aside, or `.staging+FINGERPRINT+…`.
        name = self.path.name.removeprefix(f"{STAGING}+")
        return name.partition("+")[0].partition("-")[0]


def find_garbage(
    store: ArtifactStore, roots: Collection[ArtifactKey], every_build_of: Collection[ArtifactKey]
) -> list[Garbage]:
    """Return the folders that are needed by no root, and by no build of `every_build_of`, even one that is set aside.

    A root need not be built yet. One that is damaged raises `Damage`, since what it needs is unknown.
    `every_build_of` is for registered models, which may stand for an earlier build than the one now in use.
    """
    all_roots = {*roots, *every_build_of}
    # These are the builds to keep, all that they were made from, and the checkpoints that their training began from.
    ancestors = lineage(store, _builds_to_keep(store, all_roots, every_build_of), with_starts=True)
    # An ancestor that is damaged, or was rebuilt with other bytes, is kept by its key.
    needed_keys = all_roots | {(ref.asset, ref.fingerprint) for ref, _ in ancestors}

    folders_by_kind = {
        "artifact": [path for path in store.folders() if _key_of(path) not in needed_keys],
        "set aside": _unneeded_set_aside(store, ancestors),
        "progress": [path for path in list_folder(store.root / CHECKPOINTS, "*/*") if _key_of(path) not in all_roots],
        "staging": _abandoned_staging(store),
    }
    garbage = []
    for kind, folders in folders_by_kind.items():
        garbage += [Garbage(folder, folder.parent.name, kind, _unshared_bytes(folder)) for folder in folders]
    return garbage


def _builds_to_keep(
    store: ArtifactStore, roots: Collection[ArtifactKey], every_build_of: Collection[ArtifactKey]
) -> list[Artifact]:
    builds = []
    for asset, fingerprint in roots:
        artifact = store.find(asset, fingerprint)
        if artifact:
            builds.append(artifact)

    for asset, fingerprint in every_build_of:
        for path in list_folder(store.root / SET_ASIDE / asset, f"{fingerprint}-*"):
            with suppress(Damage):
                builds.append(Artifact(path, Manifest.read(path)))
    return builds


def _unneeded_set_aside(store: ArtifactStore, ancestors: Collection[Ancestor]) -> list[Path]:
    needed_paths = {artifact.path for _, artifact in ancestors if artifact}
    # If an ancestor can't be found, a damaged folder with its key may be all that is left of it.
    lost_keys = {(ref.asset, ref.fingerprint) for ref, artifact in ancestors if artifact is None}

    unneeded = []
    for path in list_folder(store.root / SET_ASIDE, "*/*"):
        asset = path.parent.name
        fingerprint = path.name.partition("-")[0]
        may_be_only_copy = asset in IRREPLACEABLE and REMOVED_MARK not in path.name
        if not may_be_only_copy and path not in needed_paths and (asset, fingerprint) not in lost_keys:
            unneeded.append(path)
    return unneeded


def _abandoned_staging(store: ArtifactStore) -> list[Path]:
    """Return the folders that a process was building in when it died. The end of each name gives its process."""
    folders = (store.root / PUBLISHED).glob(f"*/{STAGING}+*")
    return [folder for folder in folders if has_died(folder.name.rpartition("+")[2])]


def _key_of(folder: Path) -> ArtifactKey:
    return folder.parent.name, folder.name


def _unshared_bytes(folder: Path) -> int:
    """Return the bytes that removing a folder frees. A file that is hard-linked elsewhere frees none."""
    stats = [path.stat() for path in list_folder(folder, "**/*") if path.is_file()]
    return sum(stat.st_size for stat in stats if stat.st_nlink == 1)


# --- Removing it ---


def discard(store: ArtifactStore, paths: Iterable[Path]) -> None:
    """Move folders to the trash, each by one rename, so that nobody finds half an artifact."""
    for path in paths:
        (store.root / _TRASH).mkdir(exist_ok=True)
        path.rename(store.root / _TRASH / uuid.uuid4().hex)


def empty_trash(store: ArtifactStore) -> None:
    """Delete what `discard` has moved to the trash, which frees its space."""
    for path in (store.root / _TRASH).glob("*"):
        shutil.rmtree(path, ignore_errors=True)
