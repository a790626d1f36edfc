"""What an op is given. It sees only the settings that are in its fingerprint, so it can't depend on others."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from ops.execution.settings import ExecutionSettings
from ops.settings import Settings
from resources.plugins import Locations
from resources.runtime.progress import Advance, progress_bar
from resources.store.artifact import Artifact
from resources.store.checkpoints import Checkpoints
from resources.store.label_cache import LabelCache
from resources.store.store import ArtifactStore

Recipe = TypeVar("Recipe", bound=Settings, covariant=True)


@dataclass(frozen=True)
class Job(Generic[Recipe]):
    name: str
    recipe: Recipe
    inputs: Sequence[Artifact]
    output: Path  # an empty folder to fill
    checkpoints: Checkpoints
    execution: ExecutionSettings
    locations: Locations
    store: ArtifactStore
    fingerprint: str
    asset_order: Sequence[str]  # every asset, inputs first, for a report's lineage
    policy_loaders: Mapping[str, str]  # by asset, since an input may be another study's checkpoint
    peers: Sequence[Artifact] = ()  # other shards that the output will be used with. They may refuse it, never shape it
    is_rebuild: bool = False

    @property
    def label_cache(self) -> LabelCache:
        return LabelCache(self.store.label_cache, self.execution.label_cache_bytes, is_write_only=self.is_rebuild)

    def all(self, asset: str) -> list[Artifact]:
        """The inputs of one asset, in partition order."""
        return [artifact for artifact in self.inputs if artifact.manifest.asset == asset]

    def one(self, asset: str) -> Artifact:
        [artifact] = self.all(asset)
        return artifact

    def progress(self, total: int, unit: str, done: int = 0) -> AbstractContextManager[Advance]:
        return progress_bar(self.name, total, unit, done)


@dataclass(frozen=True)
class Trial(Generic[Recipe]):
    """What an asset's preflight is given, to try out before a run what its op will need."""

    recipes: Sequence[Recipe]  # of the partitions that are to be built
    stated: Any  # the study's section of the experiment, to blame the right file
    locations: Locations
    execution: ExecutionSettings
    store: ArtifactStore
