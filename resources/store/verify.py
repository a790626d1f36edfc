"""Checking every published file against its checksum."""

from dataclasses import dataclass, field
from pathlib import Path

from resources.errors import Damage
from resources.runtime.progress import progress_bar
from resources.store.artifact import Artifact
from resources.store.manifest import MANIFEST, Manifest
from resources.store.store import ArtifactStore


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
