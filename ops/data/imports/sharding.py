"""Scanned NPZ files are grouped into the recipes of shards, so that no episode is split between two shards.

A *shard* is one piece of the imported dataset, and its *recipe* lists the files to build it from. A file's `Scan` sums
up its contents, so `craftline import` can plan the shards here without reading it again. A *run* is a series of
numbered files, in which an episode may go on from one file into the next.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ops.data.imports.scanning import Scan
from ops.data.imports.settings import TEXT_KEYS, ImportRecipe, SkippedFile, SourceFile

log = logging.getLogger(__name__)


class ScannedFile(NamedTuple):
    """A scanned file has passed its checks, and is to be imported from `first_row` on."""

    path: Path
    scan: Scan
    first_row: int = 0  # those before it are imported already


class PlaceInRun(NamedTuple):
    """The files of one run share a folder and a name, and differ in their number. Sorting puts them in order."""

    folder: Path
    name: str  # with `#` for the number
    number: int


def place_in_run(path: Path) -> PlaceInRun:
    """Return which run a file belongs to, and its number there, which is the last in its name."""
    match = re.fullmatch(r"(.*?)([0-9]+)([^0-9]*)", path.stem, re.DOTALL)
    if match is None:
        return PlaceInRun(path.parent, path.name, 0)
    prefix, digits, suffix = match.groups()
    return PlaceInRun(path.parent, f"{prefix}#{suffix}", int(digits))


def plan_shards(
    files: Sequence[ScannedFile], shard_steps: int, skipped: Sequence[SkippedFile]
) -> Iterator[ImportRecipe]:
    """Yield a recipe whenever the episodes that have ended add up to `shard_steps`, and one for the rest."""
    sources = _source_files(files)
    # Each file knows only of the actions that were taken in it.
    other_games = [file.scan.other_game for file in files if file.scan.other_game]
    other_game = max(other_games, key=lambda game: game.actions, default=None)

    open_episodes = _OpenEpisodes()
    first_own_file = 0
    first_read_file = 0  # an earlier one, if episodes that began there end in this shard
    steps = 0
    for number, file in enumerate(files):
        steps += open_episodes.read(number, file, sources[number].is_continued)
        if steps < shard_steps and number < len(files) - 1:
            continue

        scans = [read_file.scan for read_file in files[first_read_file : number + 1]]
        yield ImportRecipe(
            environment=file.scan.environment,
            files=tuple(sources[first_read_file : number + 1]),
            first_own=first_own_file - first_read_file,
            steps=steps,
            label_width=next((scan.label_width for scan in scans if scan.label_width), None),
            texts=_text_keys_in(scans),
            skipped=tuple(skipped),
            other_game=other_game,
        )
        first_own_file = number + 1
        first_read_file = open_episodes.earliest_file(default=number + 1)
        steps = 0


class _OpenEpisodes:
    """The episodes that go on into the next file are followed here, one for each environment."""

    _lengths: np.ndarray  # (num_envs,) each episode's steps so far
    _first_files: np.ndarray  # (num_envs,) the number of the file that each began in

    def __init__(self) -> None:
        self._clear()

    def read(self, number: int, file: ScannedFile, is_continued: bool) -> int:
        """Move past a file, and return the total length of the episodes that end in it, or are cut at its end."""
        num_envs = file.scan.num_envs
        if len(self._lengths) == 0:
            self._lengths = np.zeros(num_envs, int)
            self._first_files = np.full(num_envs, number)

        new_rows = file.scan.rows - file.first_row
        steps_so_far = int(self._lengths.sum()) + new_rows
        if not is_continued:
            self._clear()
            return steps_so_far

        steps_per_env = new_rows // num_envs
        steps_to_last_end = np.array(file.scan.last_ends) - file.first_row // num_envs
        has_ended = steps_to_last_end > 0
        self._lengths = np.where(has_ended, steps_per_env - steps_to_last_end, self._lengths + steps_per_env)
        self._first_files = np.where(has_ended, number, self._first_files)
        return steps_so_far - int(self._lengths.sum())

    def earliest_file(self, default: int) -> int:
        """Return the number of the first file that an open episode needs, or `default` if none is open."""
        return int(self._first_files.min(initial=default))

    def _clear(self) -> None:
        self._lengths = np.zeros(0, int)
        self._first_files = np.zeros(0, int)


def _source_files(files: Sequence[ScannedFile]) -> list[SourceFile]:
    sources = []
    for file, next_file in zip(files, [*files[1:], None], strict=True):
        source = SourceFile(
            name=file.path.name,
            sha256=file.scan.sha256,
            num_envs=file.scan.num_envs,
            is_continued=next_file is not None and _is_continued_by(file, next_file),
            first_row=file.first_row,
        )
        sources.append(source)
    return sources


def _is_continued_by(file: ScannedFile, next_file: ScannedFile) -> bool:
    """Say whether `next_file` carries on the episodes of `file`. Warn if only their names suggest that it does."""
    place = place_in_run(file.path)
    is_next_in_run = place_in_run(next_file.path) == place._replace(number=place.number + 1)
    if not is_next_in_run or next_file.first_row:
        return False

    observations_agree = file.scan.seen_next in (None, next_file.scan.first_seen)
    if file.scan.num_envs == next_file.scan.num_envs and observations_agree:
        return True
    log.warning("%s does not begin where %s ends, so episodes are cut between them.", next_file.path, file.path.name)
    return False


def _text_keys_in(scans: Sequence[Scan]) -> tuple[str, ...]:
    present_keys = {key for scan in scans for key in scan.texts}
    return tuple(key for key in TEXT_KEYS if key in present_keys)
