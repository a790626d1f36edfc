"""A source may have grown, or been copied or saved again. What it repeats of earlier sources is left out.

A *source* is an NPZ file or a Minari dataset that is given to `craftline import`. An *import* is all that was taken in
under one name, and is stored in pieces called *shards*. A *label* is a model's hidden state for one step.

Equal episodes are common in a small game. So a source counts as a repeat only if it has the whole of an earlier file
or shard, in the same order:

- An NPZ file has a *row* for each step of each of its `num_envs` environments, interleaved. Its `sha256` is of its
  bytes, and finds an exact copy. Its `contents` are hashes of its rows, and find an earlier file that it begins with,
  however either was saved. `without_repeats` uses both.
- A Minari dataset is compared episode by episode. `from_minari.py` hashes each with `episode_digest`, and looks for
  each shard's episodes among them with `find_subsequence`.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ops.data.imports.scanning import hash_beginnings
from ops.data.imports.settings import ContentHashes, ImportedShard
from ops.data.imports.sharding import ScannedFile
from resources.errors import BadInput
from resources.store.trajectories import Episode

log = logging.getLogger(__name__)


class _EarlierFile(NamedTuple):
    """An earlier file is one that the import has, or that comes before this one in the same command."""

    sha256: str
    path: str
    contents: ContentHashes


def without_repeats(
    files: Sequence[ScannedFile], shards: Sequence[ImportedShard], import_name: str, with_labels: bool
) -> list[ScannedFile]:
    """Return the NPZ files that add steps to an import with these shards, each with its first new row.

    `with_labels` says whether the files' hidden states are imported too, and so must match as well.
    """
    imported_sources = {source.sha256: source for shard in shards for source in shard.recipe.files}
    sha256s_by_path: dict[str, set[str]] = defaultdict(set)
    # The key is `first_seen`, a hash of a file's first observations. Only files that share it can repeat each other.
    earlier_by_first_step: dict[str, list[_EarlierFile]] = defaultdict(list)
    for shard in shards:
        for sha256, path in shard.locations.items():
            sha256s_by_path[path].add(sha256)
        for sha256, contents in shard.contents.items():
            earlier_by_first_step[contents.first_seen].append(_EarlierFile(sha256, shard.locations[sha256], contents))

    new_files = []
    for file in files:
        scan = file.scan
        if scan.sha256 in imported_sources:
            _require_same_num_envs(file, imported_sources[scan.sha256].num_envs)
            continue

        beginnings = _earlier_files_that_begin(file, earlier_by_first_step[scan.first_seen], import_name, with_labels)
        # Whatever was imported from this path before must still be how the file begins.
        if not sha256s_by_path[str(file.path)] <= {earlier.sha256 for earlier in beginnings}:
            raise changed_since_import(file.path, import_name)

        first_new_row = _count_repeated_rows(file, beginnings)
        if first_new_row < scan.rows:
            new_files.append(file._replace(first_row=first_new_row))
            earlier_by_first_step[scan.first_seen].append(_EarlierFile(scan.sha256, str(file.path), scan.contents))
    return new_files


def _require_same_num_envs(file: ScannedFile, imported_num_envs: int) -> None:
    if file.scan.num_envs != imported_num_envs:
        raise BadInput(
            f"{file.path} was imported under this name with --num-envs {imported_num_envs}. Choose another --name, "
            "or run `craftline remove-import` first.",
            file=file.path,
            field="num-envs",
        )


def _earlier_files_that_begin(
    file: ScannedFile, candidates: Sequence[_EarlierFile], import_name: str, with_labels: bool
) -> list[_EarlierFile]:
    """Return those candidates whose steps are the first steps of `file`. Refuse one that labels them otherwise."""
    hashes_by_length = {file.scan.rows: file.scan.contents}
    shorter_lengths = {earlier.contents.rows for earlier in candidates if earlier.contents.rows < file.scan.rows}
    if shorter_lengths:
        hashes_by_length |= hash_beginnings(file.path, shorter_lengths, file.scan.num_envs, with_labels)

    beginnings = []
    for earlier in candidates:
        hashes = hashes_by_length.get(earlier.contents.rows)
        if hashes is None or hashes.steps != earlier.contents.steps:
            continue
        if hashes.labels != earlier.contents.labels:
            raise BadInput(
                f"{file.path} has the steps that were read from {earlier.path}, with other hidden states or texts. "
                f"Give only one version. If {import_name} has the other already, {how_to_start_again(import_name)}.",
                file=file.path,
            )
        beginnings.append(earlier)
    return beginnings


def _count_repeated_rows(file: ScannedFile, beginnings: Sequence[_EarlierFile]) -> int:
    """Return how many of the file's first rows were read before, and warn that those are left out."""
    if not beginnings:
        return 0
    longest = max(beginnings, key=lambda earlier: earlier.contents.rows)
    if longest.contents.rows == file.scan.rows:
        log.warning("Left out %s: it is a copy of what was read from %s.", file.path, longest.path)
    else:
        log.warning("Left out the first %s rows of %s: %s had them.", longest.contents.rows, file.path, longest.path)
    return longest.contents.rows


def episode_digest(episode: Episode) -> bytes:
    """Hash an episode, the same whether it comes from its Minari dataset or from the store."""
    digest = hashlib.sha256(episode.end.encode())
    for column in (episode.observations, episode.actions, episode.rewards):
        digest.update(np.ascontiguousarray(column).data)
    return digest.digest()


def find_subsequence(wanted: Iterable[bytes], digests: Sequence[bytes | None]) -> range | None:
    """Return the first positions in `digests` that hold all the wanted ones in a row, or None.

    `wanted` is read only as far as it may still match, since each of its digests costs reading an episode.
    """
    starts: Sequence[int] = range(len(digests))
    length = 0
    for digest in wanted:
        starts = [start for start in starts if start + length < len(digests) and digests[start + length] == digest]
        if not starts:
            return None
        length += 1
    return range(starts[0], starts[0] + length)


def changed_since_import(path: Path, import_name: str) -> BadInput:
    """Make the error for a source that may be a correction of what the import has, or may be more data."""
    return BadInput(
        f"{path} has changed since it was imported into {import_name}, and has not only grown. If it replaces the old "
        f"data, {how_to_start_again(import_name)}. If it adds to it, move it to another path. Nothing was imported.",
        file=path,
    )


def how_to_start_again(import_name: str) -> str:
    """Return the advice for an import that can't be changed in place."""
    return f"run `craftline remove-import {import_name}`, and import everything again"
