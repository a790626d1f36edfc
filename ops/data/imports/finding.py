"""`craftline import` finds here what a user's paths hold: NPZ files, Minari datasets or checkpoints.

Each format is recognised by the files that it always has. A *run* is the training that wrote the files elsewhere, whose
NPZ files share a folder and a name, and are numbered in order.
"""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ops.data.imports.archive import BadFile
from ops.data.imports.sharding import place_in_run
from resources.errors import BadInput
from resources.files import user_path

ImportKind = Literal["npz", "minari", "checkpoint"]

_TORCH_SUFFIXES = (".pth", ".pt", ".ckpt", ".pth.tar")
_MINARI_SUFFIXES = (".hdf5", ".h5", ".arrow", ".parquet")
_MINARI_METADATA = "metadata.json"
_ORBAX_FILE_NAMES = ("_METADATA", "_sharding", "checkpoint")  # the last two, for Orbax 0.5


def find_files(patterns: Sequence[str]) -> list[Path]:
    """Return what these paths and globs name, or hold at any depth, as absolute paths in the order of their runs.

    Each is a file, or the folder of a Minari dataset or of an Orbax checkpoint.
    """
    paths: list[Path] = []
    for pattern in patterns:
        paths += _find_matching(pattern)
    return sorted({_absolute(path) for path in paths}, key=place_in_run)


def kind_of(path: Path) -> ImportKind:
    """Return the format of a path that `find_files` gave."""
    if path.is_dir():
        return "minari" if _is_minari_dataset(path) else "checkpoint"
    return "checkpoint" if path.name.lower().endswith(_TORCH_SUFFIXES) else "npz"


def _find_matching(pattern: str) -> list[Path]:
    expanded = Path(pattern).expanduser()
    if user_path(pattern).exists():
        matches = [expanded]
    else:
        matches = [Path(match) for match in glob.iglob(str(expanded), recursive=True)]  # noqa: PTH207

    paths = []
    for match in matches:
        if match.is_dir():
            paths += _find_in_folder(match)
        else:
            paths.append(_file_or_its_dataset(match))

    if not paths:
        problem = "names no file, and no folder with NPZ files, a Minari dataset or an Orbax checkpoint"
        raise BadInput(f"{pattern} {problem}. Check the path.", file=pattern)
    return paths


def _absolute(path: Path) -> Path:
    """Resolve a path, except that a link to a file keeps its own name, and so its number in the run."""
    if path.is_dir():
        return user_path(path)
    return user_path(path.parent) / path.name


def _find_in_folder(folder: Path) -> list[Path]:
    """Return the NPZ files under a folder, or else its Minari datasets, or else its Orbax checkpoints."""
    npz_files = [file for file in _search(folder, "*.[nN][pP][zZ]") if "hidden_state_stats" not in file.name]
    if npz_files:
        return npz_files

    # Minari's collector leaves a folder without an id beside its datasets.
    datasets = [file.parent for file in _search(folder, _MINARI_METADATA) if b'"dataset_id"' in file.read_bytes()]
    if datasets:
        return datasets

    return _last_orbax_checkpoints(folder)


def _last_orbax_checkpoints(folder: Path) -> list[Path]:
    """Return the last checkpoint of each run under a folder. Orbax keeps a run's steps as RUN/STEP/default."""
    checkpoints: set[Path] = set()
    for name in _ORBAX_FILE_NAMES:
        checkpoints.update(file.parent for file in _search(folder, name) if file.is_file())

    last_by_run = {}
    for checkpoint in sorted(checkpoints, key=_orbax_step):
        run = checkpoint.parent.parent if checkpoint.name == "default" else checkpoint
        last_by_run[run] = checkpoint
    return list(last_by_run.values())


def _orbax_step(checkpoint: Path) -> int:
    step_name = checkpoint.parent.name
    return int(step_name) if re.fullmatch("[0-9]+", step_name) else -1


def _search(folder: Path, pattern: str) -> list[Path]:
    """Search at any depth, as a shell does. `Path.rglob` would pass over linked folders, and go into hidden ones."""
    return [folder / name for name in glob.iglob(f"**/{pattern}", root_dir=folder, recursive=True)]  # noqa: PTH207


def _file_or_its_dataset(file: Path) -> Path:
    """Return the dataset's folder for any file of a Minari dataset, and any other file as it is."""
    if file.suffix.lower() not in _MINARI_SUFFIXES and file.name != _MINARI_METADATA:
        return file
    for folder in user_path(file).parents[:2]:
        if _is_minari_dataset(folder):
            return folder
    raise BadFile(file, "it is not NPZ, and has no Minari metadata.json beside it. Give a whole Minari dataset")


def _is_minari_dataset(folder: Path) -> bool:
    # The file's name is not enough, since each episode of an Arrow dataset has a metadata.json too.
    metadata = folder / _MINARI_METADATA
    return metadata.is_file() and b'"total_episodes"' in metadata.read_bytes()
