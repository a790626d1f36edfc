"""Reading an artifact. Every file is checked against the manifest before its content is used."""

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
    path: Path
    manifest: Manifest
    _verified: dict[str, int] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def open(cls, path: Path | str, *assets: str) -> Self:
        """The artifact at `path`, or holding the file at `path`. It must be one of `assets`, if given."""
        given = user_path(path)
        folder = given.parent if given.is_file() else given
        if not (folder / MANIFEST).exists():
            problem = f"has no {MANIFEST}" if given.exists() else "does not exist"
            raise BadInput(
                f"{given} {problem}. Give an artifact's folder: `craftline status --json` lists them.", file=given
            )
        manifest = Manifest.read(folder)
        if assets and manifest.asset not in assets:
            raise BadInput(
                f"{folder} holds {manifest.name}. Give the folder of {' or '.join(assets)} instead.", file=folder
            )
        return cls(folder, manifest)

    def __contains__(self, name: str) -> bool:
        return name in self.manifest.files

    def part(self, folder: str) -> Self:
        """The files in one of its folders, by their names there."""
        files = self.manifest.files.items()
        own = {name.removeprefix(f"{folder}/"): entry for name, entry in files if name.startswith(f"{folder}/")}
        return type(self)(self.path / folder, self.manifest.model_copy(update={"files": own}))

    def read_bytes(self, name: str) -> bytes:
        data = self.present_path(name).read_bytes()
        self._require_checksum(name, hashlib.sha256(data).hexdigest())
        return data

    def read_json(self, name: str) -> Any:
        return json.loads(self.read_bytes(name))

    def verified_path(self, name: str) -> Path:
        """For libraries that open a file themselves. It is hashed again only if it has changed."""
        path = self.present_path(name)
        changed = path.stat().st_ctime_ns
        if self._verified.get(name) != changed:
            self._require_checksum(name, sha256_of_file(path))
            self._verified[name] = changed
        return path

    def damage(self) -> list[Damage]:
        found = []
        for name in self.manifest.files:
            try:
                self._require_checksum(name, sha256_of_file(self.present_path(name)))
            except Damage as damage:
                found.append(damage)
        return found

    def present_path(self, name: str) -> Path:
        """Of a file that has the right size."""
        path = self.path / name
        if name not in self:
            raise Damage(path, "is not listed in the manifest")
        if not path.is_file():
            raise Damage(path, "is missing")
        size = path.stat().st_size
        expected = self.manifest.files[name].size
        if size != expected:
            raise Damage(path, f"has {size} bytes instead of {expected}")
        return path

    def _require_checksum(self, name: str, sha256: str) -> None:
        if sha256 != self.manifest.files[name].sha256:
            raise Damage(self.path / name, "does not match its checksum")
