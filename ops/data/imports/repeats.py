"""Telling what is new in a source that has grown, or was copied or saved again, so that no step is stored twice.

Equal episodes are common in a small game. So a source counts as a repeat only if it has the whole of an earlier file
or shard, in the same order.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ops.data.imports.scanning import contents_of_first
from ops.data.imports.settings import Contents, ImportedShard
from ops.data.imports.sharding import ScannedFile
from resources.errors import BadInput
from resources.store.trajectories import Episode

log = logging.getLogger(__name__)


class _EarlierFile(NamedTuple):
    sha256: str
    path: str
    contents: Contents


def how_to_start_again(name: str) -> str:
    """Give the advice for an import that can't be changed in place."""
    return f"run `craftline remove-import {name}`, and import everything again"


def changed_since_import(path: Path, name: str) -> BadInput:
    """Make the error for a source that may be a correction of what the import has, or may be more data."""
    return BadInput(
        f"{path} has changed since it was imported into {name}, and has not only grown. If it replaces the old data, "
        f"{how_to_start_again(name)}. If it adds to it, move it to another path. Nothing was imported.",
        file=path,
    )


def episode_digest(episode: Episode) -> bytes:
    """Hash an episode, the same whether it comes from its source or from the store."""
    digest = hashlib.sha256(episode.end.encode())
    for column in (episode.observations, episode.actions, episode.rewards):
        digest.update(np.ascontiguousarray(column).data)
    return digest.digest()


def find_run(run: Iterable[bytes], digests: Sequence[bytes | None]) -> range | None:
    """Find where a run of digests first occurs. It reads the run only as far as it may still match."""
    starts: Sequence[int] = range(len(digests))
    length = 0
    for digest in run:
        starts = [start for start in starts if start + length < len(digests) and digests[start + length] == digest]
        if not starts:
            return None
        length += 1
    return range(starts[0], starts[0] + length)


def new_parts_of(
    files: Sequence[ScannedFile], shards: Sequence[ImportedShard], name: str, with_labels: bool
) -> list[ScannedFile]:
    """Leave out the NPZ files that the import has, and the first rows of those that have grown."""
    sources = {source.sha256: source for shard in shards for source in shard.recipe.files}
    digests_at: dict[str, set[str]] = defaultdict(set)
    by_opening: dict[str, list[_EarlierFile]] = defaultdict(list)
    for shard in shards:
        for digest, location in shard.locations.items():
            digests_at[location].add(digest)
        for digest, contents in shard.contents.items():
            by_opening[contents.first_seen].append(_EarlierFile(digest, shard.locations[digest], contents))

    new = []
    for file in files:
        path, scan = file.path, file.scan
        if scan.sha256 in sources:
            _require_same_interleaving(file, sources[scan.sha256].num_envs)
            continue
        repeated = _repeated_in(file, by_opening[scan.first_seen], name, with_labels)
        if digests_at[str(path)] - {earlier.sha256 for earlier in repeated}:
            raise changed_since_import(path, name)
        longest = max(repeated, key=lambda earlier: earlier.contents.rows, default=None)
        if longest and longest.contents.rows == scan.rows:
            log.warning("Left out %s: it is a copy of what was read from %s.", path, longest.path)
            continue
        if longest:
            log.warning("Left out the first %s rows of %s: %s had them.", longest.contents.rows, path, longest.path)
        new.append(file._replace(first_row=longest.contents.rows if longest else 0))
        by_opening[scan.first_seen].append(_EarlierFile(scan.sha256, str(path), scan.contents))
    return new


def _require_same_interleaving(file: ScannedFile, num_envs: int) -> None:
    if file.scan.num_envs != num_envs:
        raise BadInput(
            f"{file.path} was imported under this name with --num-envs {num_envs}. Choose another --name, "
            "or run `craftline remove-import` first.",
            file=file.path,
            field="num-envs",
        )


def _repeated_in(
    file: ScannedFile, candidates: Sequence[_EarlierFile], name: str, with_labels: bool
) -> list[_EarlierFile]:
    """List the earlier files whose steps this one begins with."""
    shorter = {earlier.contents.rows for earlier in candidates if earlier.contents.rows < file.scan.rows}
    beginnings = {file.scan.rows: file.scan.contents}
    if shorter:
        beginnings |= contents_of_first(shorter, file.path, file.scan.num_envs, with_labels)
    repeated = []
    for earlier in candidates:
        beginning = beginnings.get(earlier.contents.rows)
        if beginning is None or beginning.steps != earlier.contents.steps:
            continue
        if beginning.labels != earlier.contents.labels:
            raise BadInput(
                f"{file.path} has the steps that were read from {earlier.path}, with other hidden states or texts. "
                f"Give only one version. If {name} has the other already, {how_to_start_again(name)}.",
                file=file.path,
            )
        repeated.append(earlier)
    return repeated
