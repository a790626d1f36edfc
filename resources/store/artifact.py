"""An artifact is read through this module, which checks every file against the manifest before its content is used.

An *artifact* is the folder of files that one step of the pipeline has built, such as a policy's weights or a shard of
trajectories. Its *manifest* says what it is, and lists each file's size and checksum.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from resources.errors import BadInput, Damage
from resources.files import sha256_of_file, user_path
from resources.store.manifest import MANIFEST, Manifest


@dataclass(frozen=True)
class Artifact:
    """An `Artifact` is a folder that a step has built, with its manifest.

    Its methods take a file's name within the folder, and raise `Damage` if the file is not what the manifest lists.
    """

    path: Path
    manifest: Manifest
    # For each file that `verified_path` has hashed, its time of last change then.
    _verified_ctimes: dict[str, int] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def open(cls, path: Path | str, *assets: str) -> Self:
        """Open the artifact at `path`, or that holds the file at `path`. It must be of one of `assets`, if given."""
        path = user_path(path)
        folder = path.parent if path.is_file() else path
        if not (folder / MANIFEST).exists():
            problem = f"has no {MANIFEST}" if path.exists() else "does not exist"
            raise BadInput(
                f"{path} {problem}. Give an artifact's folder, or its address, as in NAME:real/0.", file=path
            )

        manifest = Manifest.read(folder)
        if assets and manifest.asset not in assets:
            raise BadInput(
                f"{folder} holds {manifest.name}. Give the folder of {' or '.join(assets)} instead.", file=folder
            )
        return cls(folder, manifest)

    def __contains__(self, name: str) -> bool:
        return name in self.manifest.files

    def subfolder(self, folder: str) -> Self:
        """Return one of this artifact's subfolders as an artifact, whose files have their names in that folder."""
        prefix = f"{folder}/"
        files = {
            name.removeprefix(prefix): entry for name, entry in self.manifest.files.items() if name.startswith(prefix)
        }
        return type(self)(self.path / folder, self.manifest.model_copy(update={"files": files}))

    def read_bytes(self, name: str) -> bytes:
        """Return a file's content, after checking it against its checksum."""
        data = self.size_checked_path(name).read_bytes()
        self._require_checksum(name, hashlib.sha256(data).hexdigest())
        return data

    def read_json(self, name: str) -> Any:
        """Parse a JSON file, after checking it against its checksum."""
        return json.loads(self.read_bytes(name))

    def verified_path(self, name: str) -> Path:
        """Check a file against its checksum, and return its path, for a library that opens files itself.

        The file is hashed again only if it has changed since the last call.
        """
        path = self.size_checked_path(name)
        ctime = path.stat().st_ctime_ns
        if self._verified_ctimes.get(name) != ctime:
            self._require_checksum(name, sha256_of_file(path))
            self._verified_ctimes[name] = ctime
        return path

    def size_checked_path(self, name: str) -> Path:
        """Return a file's path, after checking only that it is listed, is there, and has the right size."""
        path = self.path / name
        if name not in self:
            raise Damage(path, "is not listed in the manifest")
        if not path.is_file():
            raise Damage(path, "is missing")

        size = path.stat().st_size
        expected_size = self.manifest.files[name].size
        if size != expected_size:
            raise Damage(path, f"has {size} bytes instead of {expected_size}")
        return path

    def damage(self) -> list[Damage]:
        """Hash every file, and return an error for each that is not what the manifest lists."""
        errors = []
        for name in self.manifest.files:
            try:
                self._require_checksum(name, sha256_of_file(self.size_checked_path(name)))
            except Damage as error:
                errors.append(error)
        return errors

    def _require_checksum(self, name: str, sha256: str) -> None:
        if sha256 != self.manifest.files[name].sha256:
            raise Damage(self.path / name, "does not match its checksum")
