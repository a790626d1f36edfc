"""The list of an import's shards. A shard is listed only once it is in the store."""

import functools
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from ops.data.imports.settings import File, ImportedShard
from resources.errors import BadInput, CraftlineError
from resources.files import read_record, sha256_of_file, sha256_of_files, write_record
from resources.home.layout import Home
from resources.plugins import Locations

# The files and folders that an import was made from, known by their content.


def digest_of(path: Path) -> str:
    if not path.is_dir():
        return sha256_of_file(path)
    # Hidden files are a file manager's.
    files = sorted(file for file in path.rglob("[!.]*") if file.is_file())
    return _of_folder(path, tuple((file, file.stat().st_size, file.stat().st_ctime_ns) for file in files))


@functools.lru_cache(maxsize=4)  # each of a dataset's shards asks
def _of_folder(folder: Path, listing: tuple[tuple[Path, int, int], ...]) -> str:
    return sha256_of_files(folder, [file for file, _, _ in listing])


def unchanged_file(file: File, locations: Locations) -> Path:
    path = Path(locations[file.sha256])
    if not path.exists() or digest_of(path) != file.sha256:
        raise CraftlineError(
            f"{path} is gone or has changed. Give `craftline import` the same files again, from wherever they are. "
            "If they no longer exist as they were, run `craftline remove-import`, and import what there is now.",
            file=path,
        )
    return path


class Catalogue(BaseModel):
    shards: list[ImportedShard] = []

    @classmethod
    def read(cls, home: Home, name: str) -> Self:
        """Empty if nothing has been imported under the name."""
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
        write_record(home.catalogue(name), self.model_dump(mode="json"))
