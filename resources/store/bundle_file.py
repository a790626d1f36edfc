"""A bundle's file is a zip whose first member, the index, lists every other member with its checksum.

A *bundle* carries an experiment to another machine: its settings, the user's own files, and its *artifacts*, which are
the folders that its steps have built. A step's *fingerprint* is the hash that identifies its artifact. The *home* is
the folder that holds Craftline's results and records.
"""

import json
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel

from resources.errors import BadInput
from resources.files import is_leftover, sha256_of_json
from resources.store.manifest import MANIFEST, FileEntry
from resources.store.store import PUBLISHED

VERSION = 1  # of the format
INDEX = "bundle.json"
EXPERIMENT = "experiment.yaml"
USERS_FILES = "files"  # the folder of the user's own modules and templates

_FIRST_NAME_OFFSET = 30  # bytes from the start of a zip file to its first member's name
_BROKEN_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    ValueError,
    NotADirectoryError,
    FileExistsError,
)


class BundleIndex(BaseModel):
    """A `BundleIndex` says what a bundle holds. It is stored in the bundle as `bundle.json`."""

    format: int = VERSION
    name: str
    plans: dict[str, dict[str, str]]  # for each variant, each step's fingerprint
    models: dict[str, Any]  # what a home remembers of them, so that it can plan offline
    files: dict[str, FileEntry] = {}

    @property
    def artifacts(self) -> list[PurePosixPath]:
        """The bundle's artifacts lie in these folders, each of the form `store/asset/fingerprint`."""
        paths = map(PurePosixPath, self.files)
        return [path.parent for path in paths if path.match(f"{PUBLISHED}/*/*/{MANIFEST}") and len(path.parts) == 4]

    @property
    def users_files(self) -> list[str]:
        """The user's own files, such as modules and templates, have these names in the bundle."""
        return [name for name in self.files if name.startswith(f"{USERS_FILES}/")]


def is_bundle(path: Path) -> bool:
    """Say whether a file is meant as a bundle: its name ends in `.zip`, or its first member is an index."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".zip" or file.read(_FIRST_NAME_OFFSET + len(INDEX)).endswith(INDEX.encode())


def pack(index: BundleIndex, files: Mapping[str, Path], target: Path) -> BundleIndex:
    """Write a bundle of `files`, which are keyed by their names in it. Return `index` with those files listed."""
    entries = {name: FileEntry.of(path) for name, path in files.items()}
    index = index.model_copy(update={"files": entries})
    content = index.model_dump(mode="json")

    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        archive.writestr(INDEX, json.dumps(content | {"checksum": sha256_of_json(content)}, indent=1))
        for name, path in files.items():
            archive.write(path, name)
    return index


def unpack(bundle: Path, folder: Path) -> BundleIndex:
    """Extract a bundle into an empty folder, and check it against its index, which is returned.

    Only plain files are made, whatever the zip says that they are.
    """
    try:
        with zipfile.ZipFile(bundle) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            require_inside(bundle, (member.filename.removesuffix("/") for member in archive.infolist()))
            index = _read_index(archive, bundle)
            _require_listed_members(bundle, members, index)
            _require_room(bundle, index, folder)
            archive.extractall(folder, index.files)
    except _BROKEN_ZIP_ERRORS as error:
        raise damaged_bundle_error(bundle, "it is not a whole zip file") from error

    for name, entry in index.files.items():
        if FileEntry.of(folder / name) != entry:
            raise damaged_bundle_error(bundle, f"{name!r} does not match its checksum")
    return index


def stays_inside(name: str) -> bool:
    """Say whether a name is a plain relative path, which can't lead out of the folder that it is put in."""
    has_odd_part = any(part in ("", ".", "..") for part in name.split("/"))
    has_odd_character = "\\" in name or "\0" in name
    return not has_odd_part and not has_odd_character


def require_inside(bundle: Path, names: Iterable[str]) -> None:
    """Refuse a bundle if any of these names could lead out of the folder that it is unpacked in."""
    for name in names:
        if not stays_inside(name):
            raise escaping_path_error(bundle, name)


def escaping_path_error(bundle: Path, name: str) -> BadInput:
    """Make the error for a bundle that has a path which leads out of it."""
    return BadInput(
        f"{bundle} has a path that leaves it: {name!r}. Nothing was imported. Ask for another.", file=bundle
    )


def damaged_bundle_error(bundle: Path, problem: str) -> BadInput:
    """Make the error for a bundle that is not as it was packed."""
    return BadInput(f"{bundle} is damaged: {problem}. Nothing was imported. Copy or pack it again.", file=bundle)


def _read_index(archive: zipfile.ZipFile, bundle: Path) -> BundleIndex:
    if INDEX not in archive.namelist():
        raise BadInput(
            f"{bundle} has no {INDEX}, so `craftline bundle` did not write it. "
            "If it holds a dataset, unzip it and import the folder.",
            file=bundle,
        )
    try:
        content = json.loads(archive.read(INDEX))
        checksum = content.pop("checksum")
        if checksum != sha256_of_json(content):
            raise damaged_bundle_error(bundle, f"{INDEX} does not match its checksum")
        if content["format"] > VERSION:
            raise BadInput(f"{bundle} has format {content['format']}. Upgrade Craftline.", file=bundle, field="format")
        return BundleIndex.model_validate(content)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged_bundle_error(bundle, f"{INDEX} can't be read") from error


def _require_listed_members(bundle: Path, members: Iterable[zipfile.ZipInfo], index: BundleIndex) -> None:
    """Refuse a zip whose files differ in name or size from its index. Leftovers such as `.DS_Store` don't count."""
    present = []
    for member in members:
        name = member.filename
        if name != INDEX and (name in index.files or not is_leftover(PurePosixPath(name))):
            present.append((name, member.file_size))

    listed = [(name, entry.size) for name, entry in index.files.items()]
    if sorted(present) != sorted(listed):
        raise damaged_bundle_error(bundle, "its files are not those that it lists")


def _require_room(bundle: Path, index: BundleIndex, folder: Path) -> None:
    needed_bytes = sum(entry.size for entry in index.files.values())
    if needed_bytes > shutil.disk_usage(folder).free:
        raise BadInput(
            f"{bundle} unpacks to {needed_bytes / 1e9:,.1f} GB, more than the home's disk has free.", file=bundle
        )
