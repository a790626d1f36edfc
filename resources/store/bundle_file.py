"""A bundle's file: a zip whose first member lists every other, with its checksum."""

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

VERSION = 1
INDEX, EXPERIMENT, USERS_FILES = "bundle.json", "experiment.yaml", "files"
_FIRST_NAME_AT = 30  # in a zip file, bytes


class Index(BaseModel):
    format: int = VERSION
    name: str
    plans: dict[str, dict[str, str]]  # for each variant, each step's fingerprint
    models: dict[str, Any]  # what a home remembers of them, so that it can plan offline
    files: dict[str, FileEntry] = {}

    @property
    def artifacts(self) -> list[PurePosixPath]:
        paths = map(PurePosixPath, self.files)
        return [path.parent for path in paths if path.match(f"{PUBLISHED}/*/*/{MANIFEST}") and len(path.parts) == 4]

    @property
    def users_files(self) -> list[str]:
        return [name for name in self.files if name.startswith(f"{USERS_FILES}/")]


def is_bundle(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".zip" or file.read(_FIRST_NAME_AT + len(INDEX)).endswith(INDEX.encode())


def stays_inside(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/")) and not set(name) & set("\\\0")


def pack(index: Index, files: Mapping[str, Path], target: Path) -> Index:
    listed = {name: FileEntry.of(path) for name, path in files.items()}
    content = (index := index.model_copy(update={"files": listed})).model_dump(mode="json")
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        archive.writestr(INDEX, json.dumps(content | {"checksum": sha256_of_json(content)}, indent=1))
        for name, path in files.items():
            archive.write(path, name)
    return index


def unpack(bundle: Path, folder: Path) -> Index:
    """Into an empty folder. Only plain files are made, whatever the zip says that they are."""
    try:
        with zipfile.ZipFile(bundle) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            require_inside(bundle, (member.filename.removesuffix("/") for member in archive.infolist()))
            index = _read_index(archive, bundle)
            sizes = sorted((member.filename, member.file_size) for member in members if member.filename != INDEX)
            sizes = [
                (name, size) for name, size in sizes if name in index.files or not is_leftover(PurePosixPath(name))
            ]
            if sizes != sorted((name, entry.size) for name, entry in index.files.items()):
                raise damaged(bundle, "its files are not those that it lists")
            if (needed := sum(size for _, size in sizes)) > shutil.disk_usage(folder).free:
                raise BadInput(
                    f"{bundle} unpacks to {needed / 1e9:,.1f} GB, more than the home's disk has free.", file=bundle
                )
            archive.extractall(folder, index.files)
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        ValueError,
        NotADirectoryError,
        FileExistsError,
    ) as error:
        raise damaged(bundle, "it is not a whole zip file") from error
    for name, entry in index.files.items():
        if FileEntry.of(folder / name) != entry:
            raise damaged(bundle, f"{name!r} does not match its checksum")
    return index


def require_inside(bundle: Path, names: Iterable[str]) -> None:
    if outside := [name for name in names if not stays_inside(name)]:
        raise leaving(bundle, outside[0])


def leaving(bundle: Path, name: str) -> BadInput:
    return BadInput(
        f"{bundle} has a path that leaves it: {name!r}. Nothing was imported. Ask for another.", file=bundle
    )


def damaged(bundle: Path, problem: str) -> BadInput:
    return BadInput(f"{bundle} is damaged: {problem}. Nothing was imported. Copy or pack it again.", file=bundle)


def _read_index(archive: zipfile.ZipFile, bundle: Path) -> Index:
    if INDEX not in archive.namelist():
        problem = f"{bundle} has no {INDEX}, so `craftline bundle` did not write it"
        raise BadInput(f"{problem}. If it holds a dataset, unzip it and import the folder.", file=bundle)
    try:
        content = json.loads(archive.read(INDEX))
        if content.pop("checksum") != sha256_of_json(content):
            raise damaged(bundle, f"{INDEX} does not match its checksum")
        if content["format"] > VERSION:
            raise BadInput(f"{bundle} has format {content['format']}. Upgrade Craftline.", file=bundle, field="format")
        return Index.model_validate(content)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(bundle, f"{INDEX} can't be read") from error
