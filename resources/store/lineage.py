"""Walking from an artifact back through everything that it was made from."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from resources.errors import Damage
from resources.store.artifact import Artifact
from resources.store.manifest import ArtifactRef, Manifest
from resources.store.store import ArtifactStore

# A start is a checkpoint that training carries on from. It is not an input, since it may lie in any home.
# A recipe names it by its content, and the step's locations say where it was.


_NAME = re.compile(r"(\w+_policy)/(\w+)@([0-9a-f]+)(_\d+)?")


class Start(NamedTuple):
    asset: str
    fingerprint: str
    short_digest: str
    name: str


def start_name(checkpoint: Manifest, step: str | None = None) -> str:
    return f"{checkpoint.asset}/{checkpoint.fingerprint}@{checkpoint.digest[:16]}" + (f"_{step}" if step else "")


def starts_of(settings: Mapping[str, Any], locations: Iterable[str]) -> list[Start]:
    """All of an experiment's steps share its locations, so only those that the settings name count."""
    matches = filter(None, map(_NAME.fullmatch, locations))
    return [Start(found[1], found[2], found[3], found[0]) for found in matches if found[0] in json.dumps(settings)]


class Ancestor(NamedTuple):
    ref: ArtifactRef
    artifact: Artifact | None  # None if the store no longer has it


def lineage(store: ArtifactStore, artifacts: Iterable[Artifact], *, with_starts: bool = False) -> list[Ancestor]:
    """The artifacts and then their ancestors, nearest first, each once.

    `with_starts` also follows the checkpoints that training began from, which were made with other settings.
    """
    found: dict[ArtifactRef, Artifact | None] = {artifact.manifest.ref: artifact for artifact in artifacts}
    waiting = deque(filter(None, found.values()))
    while waiting:
        artifact = waiting.popleft()
        beside = ArtifactStore.holding(artifact) or store
        parents = [
            Ancestor(ref, store.find_build(ref) or beside.find_build(ref))
            for ref in artifact.manifest.inputs
            if ref not in found
        ]
        for ref, parent in [*parents, *(_starts(store, artifact.manifest) if with_starts else ())]:
            if ref not in found:
                found[ref] = parent
                waiting += [parent] if parent else []
    return [Ancestor(*entry) for entry in found.items()]


def _starts(store: ArtifactStore, manifest: Manifest) -> Iterator[Ancestor]:
    for start in starts_of(manifest.settings, manifest.locations):
        ref = ArtifactRef(asset=start.asset, partition=None, fingerprint=start.fingerprint, digest=start.short_digest)
        found = store.find_build(ref) or _find_around(Path(manifest.locations[start.name]), ref)
        yield Ancestor(found.manifest.ref if found else ref, found)


def _find_around(location: Path, ref: ArtifactRef) -> Artifact | None:
    """`location` was its folder, or a file in it."""
    for folder in (location, *location.parents[:2]):
        with suppress(Damage, OSError):
            if (manifest := Manifest.read(folder)).digest.startswith(ref.digest):
                return Artifact(folder, manifest)
    return None
