"""The list of an import's shards. A shard is listed only once it is in the store."""

from typing import Self

from pydantic import BaseModel

from ops.data.imports.settings import ImportedShard
from resources.errors import BadInput
from resources.files import read_record, write_record
from resources.home.layout import Home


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
