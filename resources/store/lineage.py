"""Walking from an artifact back through everything that it was made from."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from resources.store.artifact import Artifact
from resources.store.manifest import ArtifactRef
from resources.store.store import ArtifactStore


class Ancestor(NamedTuple):
    ref: ArtifactRef
    artifact: Artifact | None  # None if the store no longer has it


def lineage(store: ArtifactStore, artifacts: Iterable[Artifact]) -> list[Ancestor]:
    """The artifacts and then their ancestors, nearest first, each once."""
    found: dict[ArtifactRef, Artifact | None] = {artifact.manifest.ref: artifact for artifact in artifacts}
    waiting = deque(found.values())
    while waiting:
        artifact = waiting.popleft()
        for ref in artifact.manifest.inputs if artifact else ():
            if ref not in found:
                found[ref] = store.find_build(ref)
                waiting.append(found[ref])
    return [Ancestor(*entry) for entry in found.items()]
