"""Which kind of thing a path names, told by the files that each format always has."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ops.data.imports.archive import BadFile
from ops.data.imports.sharding import place_in_run
from resources.errors import BadInput
from resources.files import user_path

Kind = Literal["npz", "minari", "checkpoint"]

CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".pth.tar")
_OF_MINARI = (".hdf5", ".h5", ".arrow", ".parquet")
_OF_ORBAX = ("_METADATA", "_sharding", "checkpoint")  # the last two, for Orbax 0.5


def find_files(patterns: Sequence[str]) -> list[Path]:
    """Files, what is anywhere in folders, and what globs match. A link keeps its own name, and so its number."""
    found: list[Path] = []
    for pattern in patterns:
        typed = Path(pattern).expanduser()
        matches = [typed] if user_path(pattern).exists() else map(Path, glob.iglob(str(typed), recursive=True))  # noqa: PTH207
        before = len(found)
        for path in matches:
            found += _inside(path) if path.is_dir() else [_whole_of(path)]
        if len(found) == before:
            problem = "names no file, and no folder with NPZ files, a Minari dataset or an Orbax checkpoint"
            raise BadInput(f"{pattern} {problem}. Check the path.", file=pattern)
    whole = (user_path(path) if path.is_dir() else user_path(path.parent) / path.name for path in found)
    return sorted(set(whole), key=place_in_run)


def kind_of(path: Path) -> Kind:
    """Of one that `find_files` gave."""
    if path.is_dir():
        return "minari" if _is_minari(path) else "checkpoint"
    return "checkpoint" if path.name.lower().endswith(CHECKPOINT_SUFFIXES) else "npz"


def _inside(folder: Path) -> list[Path]:
    if files := [file for file in _anywhere_in(folder, "*.[nN][pP][zZ]") if "hidden_state_stats" not in file.name]:
        return files
    # A collector leaves a folder without an id beside its datasets.
    datasets = [file.parent for file in _anywhere_in(folder, "metadata.json") if b'"dataset_id"' in file.read_bytes()]
    if datasets:
        return datasets
    saved = {file.parent for name in _OF_ORBAX for file in _anywhere_in(folder, name) if file.is_file()}
    # Orbax keeps each step as STEP/default. Of each run, the last is taken.
    in_order = sorted(saved, key=lambda path: int(path.parent.name) if re.fullmatch("[0-9]+", path.parent.name) else -1)
    return list({path.parent.parent if path.name == "default" else path: path for path in in_order}.values())


def _anywhere_in(folder: Path, pattern: str) -> list[Path]:
    """Search as a shell does. `Path.rglob` would pass over linked folders, and go into hidden ones."""
    return [folder / name for name in glob.iglob(f"**/{pattern}", root_dir=folder, recursive=True)]  # noqa: PTH207


def _whole_of(file: Path) -> Path:
    """One file of a Minari dataset stands for all of it."""
    if file.suffix.lower() not in _OF_MINARI and file.name != "metadata.json":
        return file
    if folder := next(filter(_is_minari, user_path(file).parents[:2]), None):
        return folder
    raise BadFile(file, "it is not NPZ, and has no Minari metadata.json beside it. Give a whole Minari dataset")


def _is_minari(folder: Path) -> bool:
    """Each of its Arrow episodes has a file of that name too."""
    return (about := folder / "metadata.json").is_file() and b'"total_episodes"' in about.read_bytes()
