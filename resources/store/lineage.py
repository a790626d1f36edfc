"""An artifact's lineage is everything that it was made from: its inputs, their inputs, and so on.

An *artifact* is the folder of files that one step of the pipeline has built, from settings called its *recipe*. Its
*fingerprint* is a hash of what was asked for, and its *digest* is a hash of the bytes that came out, which identifies
one *build*. Its *manifest* records all these, with its inputs and its *locations*: the paths of what the recipe names.

It may also include *starts*. A start is a checkpoint that training carries on from. It is not an input, since it may
lie in any store. A recipe names it by its content, and the step's locations say where it was.
"""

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

# A start's name is `ASSET/FINGERPRINT@DIGEST`, with `_N` after it for the weights from training step N.
_START_NAME = re.compile(r"(?P<asset>\w+_policy)/(?P<fingerprint>\w+)@(?P<short_digest>[0-9a-f]+)(_\d+)?")


class StartingCheckpoint(NamedTuple):
    """A `StartingCheckpoint` is a start as a recipe names it."""

    asset: str
    fingerprint: str
    short_digest: str
    name: str  # the whole name, as `start_name` makes it


class Ancestor(NamedTuple):
    """An `Ancestor` is one build in a lineage."""

    ref: ArtifactRef
    artifact: Artifact | None  # None if the store no longer has it


def start_name(checkpoint: Manifest, step: str | None = None) -> str:
    """Return the name by which a recipe knows a checkpoint, or the weights that it holds from one training step."""
    name = f"{checkpoint.asset}/{checkpoint.fingerprint}@{checkpoint.digest[:16]}"
    return f"{name}_{step}" if step else name


def starts_of(settings: Mapping[str, Any], locations: Iterable[str]) -> list[StartingCheckpoint]:
    """Return the checkpoints that a step's training starts from.

    All of an experiment's steps share its locations, so only those that the step's settings name count.
    """
    starts = []
    for name in locations:
        match = _START_NAME.fullmatch(name)
        if match and name in json.dumps(settings):
            starts.append(StartingCheckpoint(match["asset"], match["fingerprint"], match["short_digest"], name))
    return starts


def lineage(store: ArtifactStore, artifacts: Iterable[Artifact], *, with_starts: bool = False) -> list[Ancestor]:
    """Return the artifacts and then their ancestors, nearest first, each once.

    `with_starts` also follows the checkpoints that training began from, which were made with other settings.
    """
    builds = {artifact.manifest.ref: artifact for artifact in artifacts}
    reached: dict[ArtifactRef, Artifact | None] = dict(builds)
    unvisited = deque(builds.values())
    while unvisited:
        artifact = unvisited.popleft()
        parents = [_find_input(store, artifact, ref) for ref in artifact.manifest.inputs if ref not in reached]
        if with_starts:
            parents += _find_starts(store, artifact.manifest)

        for parent in parents:
            if parent.ref not in reached:
                reached[parent.ref] = parent.artifact
                if parent.artifact:
                    unvisited.append(parent.artifact)
    return [Ancestor(ref, artifact) for ref, artifact in reached.items()]


def _find_input(store: ArtifactStore, child: Artifact, ref: ArtifactRef) -> Ancestor:
    """Look for an input of `child` in `store`, and then in the store that `child` lies in, which may be another."""
    artifact = store.find_build(ref)
    if artifact is None:
        childs_store = ArtifactStore.holding(child) or store
        artifact = childs_store.find_build(ref)
    return Ancestor(ref, artifact)


def _find_starts(store: ArtifactStore, manifest: Manifest) -> Iterator[Ancestor]:
    """Look for each start in `store`, and then where it was when the step was built."""
    for start in starts_of(manifest.settings, manifest.locations):
        ref = ArtifactRef(asset=start.asset, partition=None, fingerprint=start.fingerprint, digest=start.short_digest)
        artifact = store.find_build(ref) or _find_at(Path(manifest.locations[start.name]), ref)
        if artifact:
            yield Ancestor(artifact.manifest.ref, artifact)
        else:
            yield Ancestor(ref, None)


def _find_at(location: Path, ref: ArtifactRef) -> Artifact | None:
    """Return the build `ref` if `location` is still its folder, or a file in it."""
    for folder in (location, *location.parents[:2]):
        with suppress(Damage, OSError):
            manifest = Manifest.read(folder)
            if manifest.digest.startswith(ref.digest):
                return Artifact(folder, manifest)
    return None
