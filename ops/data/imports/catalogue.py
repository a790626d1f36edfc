"""A catalogue lists an import's shards, and knows the files that they were made from by their content.

An *import* is the data that `craftline import` has taken in under one name, and a *shard* is one piece of it. A shard's
*recipe* names its source files by hash, and `locations` says where they are. The *home* is Craftline's working folder,
which holds the catalogues and the *store* of built data.
"""

import functools
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel

from ops.data.imports.settings import HashedFile, ImportedShard
from resources.errors import BadInput, CraftlineError
from resources.files import read_record, sha256_of_file, sha256_of_files, write_record
from resources.home.layout import Home
from resources.plugins import Locations


class Catalogue(BaseModel):
    """The catalogue of one import name is a file in the home. A shard is listed only once it is in the store."""

    shards: list[ImportedShard] = []

    @classmethod
    def read(cls, home: Home, name: str) -> Self:
        """Read an import's catalogue, which is empty if nothing has been imported under the name."""
        path = home.catalogue(name)
        try:
            return cls.model_validate(read_record(path))
        except FileNotFoundError:
            return cls()
        except ValueError:
            raise BadInput(
                f"{path} is damaged. Restore it, or delete it and repeat the imports of {name} in their order.",
                file=path,
            ) from None

    def write(self, home: Home, name: str) -> None:
        """Save this as the catalogue of the import `name`."""
        write_record(home.catalogue(name), self.model_dump(mode="json"))


def locate_unchanged(file: HashedFile, locations: Locations) -> Path:
    """Return the path of a recipe's file or folder, after checking that it still has the content that was imported."""
    path = Path(locations[file.sha256])
    if not path.exists() or digest_of(path) != file.sha256:
        raise CraftlineError(
            f"{path} is gone or has changed. Give `craftline import` the same files again, from wherever they are. "
            "If they no longer exist as they were, run `craftline remove-import`, and import what there is now.",
            file=path,
        )
    return path


class _FileVersion(NamedTuple):
    path: Path
    size: int
    changed_ns: int


def digest_of(path: Path) -> str:
    """Return the SHA-256 of a file, or of the files in a folder without hidden ones, which are a file manager's."""
    if not path.is_dir():
        return sha256_of_file(path)

    versions = []
    for file in sorted(path.rglob("[!.]*")):
        if file.is_file():
            stat = file.stat()
            versions.append(_FileVersion(file, stat.st_size, stat.st_ctime_ns))
    return _folder_digest(path, tuple(versions))


@functools.lru_cache(maxsize=4)
def _folder_digest(folder: Path, versions: tuple[_FileVersion, ...]) -> str:
    """Hash a folder again only if a file in it has changed, since each of a dataset's shards asks for its digest."""
    return sha256_of_files(folder, [version.path for version in versions])
