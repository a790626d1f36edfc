"""Where artifacts live, and how they get there: staged in a sibling folder, then published by one rename."""

import errno
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from resources.errors import Damage
from resources.files import flush, list_folder, revalidate, write_atomically
from resources.runtime.processes import has_died, this_process
from resources.runtime.progress import progress_bar
from resources.store.artifact import Artifact
from resources.store.manifest import MANIFEST, ArtifactRef, Manifest

PUBLISHED, SET_ASIDE, CHECKPOINTS = "store", "set-aside", "checkpoints"
STAGING = ".staging"
REBUILD = "rebuild"  # a mark among a step's progress, so that it holds wherever and whenever the step is built


@dataclass(frozen=True)
class ArtifactStore:
    root: Path

    @classmethod
    def holding(cls, artifact: Artifact) -> Self | None:
        """The store that an artifact lies in, or None if it has been copied out of one."""
        area = artifact.path.parent.parent
        return cls(area.parent) if area.name in (PUBLISHED, SET_ASIDE) else None

    def path(self, asset: str, fingerprint: str) -> Path:
        return self.root / PUBLISHED / asset / fingerprint

    @property
    def label_cache(self) -> Path:
        return self.root / "label-cache"

    @property
    def code(self) -> Path:
        return self.root / "code"

    @property
    def replies(self) -> Path:
        return self.root / "replies"

    @property
    def inbox(self) -> Path:
        return self.root / "preferences"

    def checkpoint_folder(self, asset: str, fingerprint: str) -> Path:
        return self.root / CHECKPOINTS / asset / fingerprint

    def progress_log(self, asset: str, fingerprint: str) -> Path:
        return self.checkpoint_folder(asset, fingerprint) / "progress.jsonl"

    def steps_under_way(self, asset: str) -> list[str]:
        """The fingerprints of those that have saved or reported progress, whether or not they are still running."""
        return [folder.name for folder in list_folder(self.root / CHECKPOINTS / asset)]

    def find(self, asset: str, fingerprint: str) -> Artifact | None:
        path = self.path(asset, fingerprint)
        return Artifact(path, Manifest.read(path)) if path.is_dir() else None

    def revalidate(self, asset: str) -> None:
        """Before looking for what another machine may just have published."""
        revalidate(self.root, self.root / PUBLISHED, self.root / PUBLISHED / asset)

    def find_build(self, ref: ArtifactRef) -> Artifact | None:
        """The build with exactly these bytes, even if it has been set aside. The digest may be its first part."""

        def places() -> Iterator[Path]:
            yield self.path(ref.asset, ref.fingerprint)
            yield from sorted((self.root / SET_ASIDE / ref.asset).glob(f"{ref.fingerprint}-*"))

        for path in places():
            with suppress(Damage):
                if (manifest := Manifest.read(path)).digest.startswith(ref.digest):
                    return Artifact(path, manifest)
        return None

    def fingerprints(self, asset: str) -> set[str]:
        """Those that are published. One listing is far quicker than asking for each of thousands."""
        return {path.name for path in list_folder(self.root / PUBLISHED / asset, "[!.]*")}

    def folders(self) -> list[Path]:
        """Every published artifact, readable or not."""
        return [path for path in list_folder(self.root / PUBLISHED, "*/[!.]*") if path.is_dir()]

    @contextmanager
    def staging(self, asset: str, fingerprint: str) -> Iterator[Path]:
        """An empty folder to build in. It is gone afterwards, published or not."""
        parent = self.path(asset, fingerprint).parent
        for leftover in parent.glob(f"{STAGING}+*"):
            if has_died(leftover.name.rpartition("+")[2]):
                shutil.rmtree(leftover, ignore_errors=True)
        folder = parent / f"{STAGING}+{fingerprint}+{uuid.uuid4().hex[:8]}+{this_process()}"
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, staged: Artifact) -> Artifact:
        """Returns what is in the store afterwards, which is another writer's build if that came first."""
        manifest = staged.manifest
        manifest.write(staged.path)
        for path in [*list_folder(staged.path, "**/*"), staged.path]:
            flush(path)
        present = self.find(manifest.asset, manifest.fingerprint)
        if present and present.manifest.inputs != manifest.inputs:
            self.set_aside(present.path)
        target = self.path(manifest.asset, manifest.fingerprint)
        try:
            staged.path.rename(target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        flush(target.parent)
        return Artifact(target, Manifest.read(target))

    def prepare_rebuild(self, asset: str, fingerprint: str) -> None:
        progress = self.checkpoint_folder(asset, fingerprint)
        shutil.rmtree(progress, ignore_errors=True)
        write_atomically(progress / REBUILD, b"")
        self.set_aside(self.path(asset, fingerprint))

    def set_aside(self, folder: Path, mark: str = "") -> Path:
        """Take an artifact out of use, keeping it for lineage and for inspection."""
        target = self.root / SET_ASIDE / folder.parent.name / f"{folder.name}-{mark}{uuid.uuid4().hex[:8]}"
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # another process got there first
            folder.rename(target)
        return target


# Checking every published file against its checksum.


@dataclass
class Verification:
    checked: int = 0
    damaged: list[Damage] = field(default_factory=list)
    set_aside: list[Path] = field(default_factory=list)


def verify(store: ArtifactStore, *, repair: bool = False) -> Verification:
    result, folders = Verification(), store.folders()
    with progress_bar("verify", len(folders), "artifacts") as advance:
        for folder in folders:
            damage = _damage_in(folder)
            result.checked += 1
            result.damaged += damage
            if damage and repair:
                result.set_aside.append(store.set_aside(folder))
            advance(1)
    return result


def _damage_in(folder: Path) -> list[Damage]:
    try:
        manifest = Manifest.read(folder)
    except Damage as damage:
        return [damage]
    if (manifest.asset, manifest.fingerprint) != (folder.parent.name, folder.name):
        return [Damage(folder / MANIFEST, "belongs to another artifact")]
    return Artifact(folder, manifest).damage()
