"""From a list of scanned files to the recipes of shards."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ops.data.imports.scanning import Scan
from ops.data.imports.settings import TEXT_KEYS, ImportRecipe, Skipped, Source

log = logging.getLogger(__name__)


class ScannedFile(NamedTuple):
    path: Path
    scan: Scan
    first_row: int = 0  # those before it are imported already


def place_in_run(path: Path) -> tuple[Path, str, int]:
    """Its folder, its name without its number, and that number. Files are in order when sorted by this."""
    parts = re.fullmatch(r"(.*?)([0-9]+)([^0-9]*)", path.stem, re.DOTALL)
    return (path.parent, f"{parts[1]}#{parts[3]}", int(parts[2])) if parts else (path.parent, path.name, 0)


def plan_shards(files: Sequence[ScannedFile], shard_steps: int, skipped: Sequence[Skipped]) -> Iterator[ImportRecipe]:
    sources = [
        Source(
            name=file.path.name,
            sha256=file.scan.sha256,
            num_envs=file.scan.num_envs,
            is_continued=after is not None and _continues(file, after),
            first_row=file.first_row,
        )
        for file, after in zip(files, [*files[1:], None], strict=True)
    ]
    games = [file.scan.other_game for file in files if file.scan.other_game]
    other_game = max(games, key=lambda game: game.actions, default=None)
    first_own = first_read = steps = 0
    # For each environment's unfinished episode: its steps so far, and the file that it began in.
    unfinished = began = np.zeros(0, int)
    for number, ((_, scan, first_row), source) in enumerate(zip(files, sources, strict=True)):
        if not len(unfinished):
            unfinished = np.zeros(scan.num_envs, int)
            began = np.full(scan.num_envs, number)
        rows = scan.rows - first_row
        length = rows // scan.num_envs
        last_ends = np.maximum(np.array(scan.last_ends) - first_row // scan.num_envs, 0)
        left_over = np.where(last_ends, length - last_ends, unfinished + length)[: scan.num_envs * source.is_continued]
        steps += int(unfinished.sum() + rows - left_over.sum())
        unfinished = left_over
        began = np.where(last_ends, number, began)[: len(left_over)]
        if steps >= shard_steps or number == len(files) - 1:
            scans = [file.scan for file in files[first_read : number + 1]]
            yield ImportRecipe(
                environment=scan.environment,
                files=tuple(sources[first_read : number + 1]),
                first_own=first_own - first_read,
                steps=steps,
                label_width=next((read.label_width for read in scans if read.label_width), None),
                texts=tuple(key for key in TEXT_KEYS if any(key in read.texts for read in scans)),
                skipped=tuple(skipped),
                other_game=other_game,
            )
            first_own = number + 1
            first_read = int(began.min(initial=number + 1))
            steps = 0


def _continues(file: ScannedFile, after: ScannedFile) -> bool:
    folder, name, number = place_in_run(file.path)
    if place_in_run(after.path) != (folder, name, number + 1) or after.first_row:
        return False
    if file.scan.num_envs == after.scan.num_envs and file.scan.seen_next in (None, after.scan.first_seen):
        return True
    log.warning("%s does not begin where %s ends, so episodes are cut between them.", after.path, file.path.name)
    return False
