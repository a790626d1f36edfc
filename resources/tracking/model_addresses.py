"""An address such as `models:/demo.real/1` means one checkpoint for good, even if MLflow's database is made again.

MLflow numbers a model's versions in the order in which they are registered, which the store doesn't know. So each
address that the home's database has given out is recorded beside the store, where `reindex --fresh` leaves it.

The *home* is the folder that holds both. A *build* is a checkpoint with certain bytes.
"""

from resources.home.layout import Home, Record
from resources.tracking import mlflow_internals
from resources.tracking.mlflow_internals import ModelAddress


class ModelAddresses:
    """`ModelAddresses` is the record of those addresses. Its writers must hold the lock of the home's MLflow."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._record = Record(home.tracking_records / "model-addresses.json")

    def of_build(self, build_id: str) -> list[ModelAddress]:
        """Return a build's addresses. It has several only if a user has renamed its model."""
        return [address for address in self._read() if address.build_id == build_id]

    def highest_version(self, name: str) -> int:
        """Return the highest number that a version of this model has ever had, or 0."""
        return max((address.version for address in self._read() if address.name == name), default=0)

    def add(self, *addresses: ModelAddress) -> None:
        """Record addresses."""
        self._record.update({address.text: address._asdict() for address in addresses})

    def add_from_database(self) -> None:
        """Record what the home's database has, which an earlier release or a user may have registered."""
        known = self._record.read()
        in_database = mlflow_internals.model_addresses(self._home)
        # A deleted version no longer says which build it was.
        self.add(*(address for address in in_database if address.build_id or address.text not in known))

    def _read(self) -> list[ModelAddress]:
        return [ModelAddress(**fields) for fields in self._record.read().values()]
