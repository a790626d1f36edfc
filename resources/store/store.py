"""The store is where artifacts live. Each is built in a staging folder, and then published by one rename.

A *step* builds one partition of an asset, and the folder that it builds is an *artifact*. The artifact's *fingerprint*
is a hash of the step's settings and inputs, and names its folder. Its *manifest* lists its files' checksums, and its
*digest* is a hash of those. The *home* is the folder that holds the store, with Dagster's and MLflow's records.
"""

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

# Each of these folders has a folder for each asset, and in that one for each fingerprint.
PUBLISHED = "store"
SET_ASIDE = "set-aside"
CHECKPOINTS = "checkpoints"

STAGING = ".staging"  # how a staging folder's name begins
# A file of this name tells a step to use no cached results. It lies in the step's checkpoint folder, so that it holds
# wherever and whenever the step is built.
REBUILD = "rebuild"


@dataclass(frozen=True)
class ArtifactStore:
    """An `ArtifactStore` is the part of a home that holds artifacts, and what steps need while they build them."""

    root: Path

    @classmethod
    def holding(cls, artifact: Artifact) -> Self | None:
        """Return the store that an artifact lies in, or None if it has been copied out of one."""
        folder_of_assets = artifact.path.parent.parent
        return cls(folder_of_assets.parent) if folder_of_assets.name in (PUBLISHED, SET_ASIDE) else None

    @property
    def label_cache(self) -> Path:
        """The cache of labels, the vectors that models have given for prompts, lies in this folder."""
        return self.root / "label-cache"

    @property
    def kept_code(self) -> Path:
        """Copies of users' modules, as they were when a run was planned, lie in this folder."""
        return self.root / "code"

    @property
    def replies(self) -> Path:
        """Chat models' replies are kept in this folder."""
        return self.root / "replies"

    @property
    def spending(self) -> Path:
        """The tokens that runs with a cap have used are counted in this folder."""
        return self.root / "spending"

    @property
    def inbox(self) -> Path:
        """The clips that a person is asked to compare, and the answers, lie in this folder."""
        return self.root / "preferences"

    def path(self, asset: str, fingerprint: str) -> Path:
        """Return the folder that an artifact has once it is published."""
        return self.root / PUBLISHED / asset / fingerprint

    def checkpoint_folder(self, asset: str, fingerprint: str) -> Path:
        """Return the folder in which a step saves and reports its progress."""
        return self.root / CHECKPOINTS / asset / fingerprint

    def progress_log(self, asset: str, fingerprint: str) -> Path:
        """Return the file to which a running step appends its progress."""
        return self.checkpoint_folder(asset, fingerprint) / "progress.jsonl"

    def steps_under_way(self, asset: str) -> list[str]:
        """List the fingerprints of the steps that have saved or reported progress, whether or not they still run."""
        return [folder.name for folder in list_folder(self.root / CHECKPOINTS / asset)]

    def find(self, asset: str, fingerprint: str) -> Artifact | None:
        """Return the published artifact that has this fingerprint, or None. Raise `Damage` if its manifest is bad."""
        folder = self.path(asset, fingerprint)
        return Artifact(folder, Manifest.read(folder)) if folder.is_dir() else None

    def find_build(self, ref: ArtifactRef) -> Artifact | None:
        """Return the build with exactly these bytes, even if it has been set aside. The digest may be a first part."""
        for folder in self._possible_folders(ref):
            with suppress(Damage):
                manifest = Manifest.read(folder)
                if manifest.digest.startswith(ref.digest):
                    return Artifact(folder, manifest)
        return None

    def _possible_folders(self, ref: ArtifactRef) -> Iterator[Path]:
        yield self.path(ref.asset, ref.fingerprint)
        yield from sorted((self.root / SET_ASIDE / ref.asset).glob(f"{ref.fingerprint}-*"))

    def revalidate(self, asset: str) -> None:
        """Make NFS list an asset's artifacts afresh. Call this before looking for one that another machine built."""
        revalidate(self.root, self.root / PUBLISHED, self.root / PUBLISHED / asset)

    def fingerprints(self, asset: str) -> set[str]:
        """Return an asset's published fingerprints. One listing is far quicker than asking for each of thousands."""
        return {path.name for path in list_folder(self.root / PUBLISHED / asset, "[!.]*")}

    def folders(self) -> list[Path]:
        """List the folder of every published artifact, readable or not."""
        return [path for path in list_folder(self.root / PUBLISHED, "*/[!.]*") if path.is_dir()]

    @contextmanager
    def staging(self, asset: str, fingerprint: str) -> Iterator[Path]:
        """Yield an empty folder to build in. It is gone afterwards, published or not."""
        asset_folder = self.path(asset, fingerprint).parent
        for earlier_folder in asset_folder.glob(f"{STAGING}+*"):
            builder = earlier_folder.name.rpartition("+")[2]
            if has_died(builder):
                shutil.rmtree(earlier_folder, ignore_errors=True)

        folder = asset_folder / f"{STAGING}+{fingerprint}+{uuid.uuid4().hex[:8]}+{this_process()}"
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, staged: Artifact) -> Artifact:
        """Write a staged artifact's manifest, and move it into place.

        Return what is in the store afterwards, which is another writer's build if that came first.
        """
        manifest = staged.manifest
        manifest.write(staged.path)
        for path in [*list_folder(staged.path, "**/*"), staged.path]:
            flush(path)

        existing = self.find(manifest.asset, manifest.fingerprint)
        if existing and existing.manifest.inputs != manifest.inputs:  # it was made from other bytes
            self.set_aside(existing.path)

        target = self.path(manifest.asset, manifest.fingerprint)
        try:
            staged.path.rename(target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # these mean that another writer came first
                raise
        flush(target.parent)
        return Artifact(target, Manifest.read(target))

    def prepare_rebuild(self, asset: str, fingerprint: str) -> None:
        """Have a step built from the start: drop its saved progress, mark it, and set its artifact aside."""
        checkpoint_folder = self.checkpoint_folder(asset, fingerprint)
        shutil.rmtree(checkpoint_folder, ignore_errors=True)
        write_atomically(checkpoint_folder / REBUILD, b"")
        self.set_aside(self.path(asset, fingerprint))

    def set_aside(self, folder: Path, mark: str = "") -> Path:
        """Take an artifact out of use, and return where it is kept for lineage and inspection.

        `mark` goes into the name of its new folder.
        """
        asset = folder.parent.name
        target = self.root / SET_ASIDE / asset / f"{folder.name}-{mark}{uuid.uuid4().hex[:8]}"
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # another process got there first
            folder.rename(target)
        return target


@dataclass(frozen=True)
class CachedStore(ArtifactStore):
    """A `CachedStore` looks each artifact up once, for reading many variants or lineages that share them.

    It doesn't notice what happens to an artifact after that, so keep it no longer than one command.
    """

    _artifacts: dict[tuple[str, str], Artifact | None] = field(default_factory=dict, compare=False, repr=False)
    _builds: dict[ArtifactRef, Artifact | None] = field(default_factory=dict, compare=False, repr=False)

    def find(self, asset: str, fingerprint: str) -> Artifact | None:
        """Return the published artifact that has this fingerprint, as it was when it was first asked for."""
        if (asset, fingerprint) not in self._artifacts:
            self._artifacts[asset, fingerprint] = super().find(asset, fingerprint)
        return self._artifacts[asset, fingerprint]

    def find_build(self, ref: ArtifactRef) -> Artifact | None:
        """Return the build with exactly these bytes, as it was when it was first asked for."""
        if ref not in self._builds:
            self._builds[ref] = super().find_build(ref)
        return self._builds[ref]


@dataclass
class Verification:
    """A `Verification` is what `verify` found, and what it did about it."""

    checked: int = 0  # artifacts
    damaged: list[Damage] = field(default_factory=list)
    set_aside: list[Path] = field(default_factory=list)  # where the damaged artifacts now lie


def verify(store: ArtifactStore, *, repair: bool = False) -> Verification:
    """Check every published file against its checksum. `repair` sets each damaged artifact aside, to be rebuilt."""
    verification = Verification()
    folders = store.folders()
    with progress_bar("verify", len(folders), "artifacts") as advance:
        for folder in folders:
            damage = _damage_in(folder)
            verification.checked += 1
            verification.damaged += damage
            if damage and repair:
                verification.set_aside.append(store.set_aside(folder))
            advance(1)
    return verification


def _damage_in(folder: Path) -> list[Damage]:
    try:
        manifest = Manifest.read(folder)
    except Damage as damage:
        return [damage]
    if (manifest.asset, manifest.fingerprint) != (folder.parent.name, folder.name):
        return [Damage(folder / MANIFEST, "belongs to another artifact")]
    return Artifact(folder, manifest).damage()
