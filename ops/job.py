"""What an op is given. It sees only the settings that are in its fingerprint, so it can't depend on others."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from ops.execution.settings import ExecutionSettings
from ops.settings import Settings
from resources.plugins import Locations
from resources.runtime.progress import Advance, Bars, Reading, counting
from resources.store.artifact import Artifact
from resources.store.checkpoints import TRAIN, Checkpoints, Point, ProgressWriter
from resources.store.label_cache import LabelCache
from resources.store.store import ArtifactStore

Recipe = TypeVar("Recipe", bound=Settings, covariant=True)

RECENT_POINTS = 20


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
    progress_log: ProgressWriter | None = None
    is_watched: bool = False  # by a run, which shows its progress for it

    @property
    def label_cache(self) -> LabelCache:
        return LabelCache(self.store.label_cache, self.execution.label_cache_bytes, is_write_only=self.is_rebuild)

    def all(self, asset: str) -> list[Artifact]:
        """The inputs of one asset, in partition order."""
        return [artifact for artifact in self.inputs if artifact.manifest.asset == asset]

    def one(self, asset: str) -> Artifact:
        [artifact] = self.all(asset)
        return artifact

    @contextmanager
    def progress(
        self, total: int, unit: str, done: int = 0, curve: Callable[[], Sequence[Point]] = tuple, group: str = TRAIN
    ) -> Iterator[Advance]:
        """A learner gives its `curve` so far, which goes to MLflow as it grows, as the metrics `group/…`."""
        with nullcontext() if self.is_watched else Bars() as bars:

            def show(reading: Reading) -> None:
                points = curve()
                reading = reading._replace(text=reading.text + _headline(points))
                if bars:
                    bars.show(self.name, reading)
                if self.progress_log:
                    self.progress_log.write(reading, points, group)

            with counting(show, total, unit, done) as advance:
                yield advance


@dataclass(frozen=True)
class Trial(Generic[Recipe]):
    """What an asset's preflight is given, to try out before a run what its op will need."""

    recipes: Sequence[Recipe]  # of the partitions that are to be built
    stated: Any  # the study's section of the experiment, to blame the right file
    locations: Locations
    execution: ExecutionSettings
    store: ArtifactStore


def _headline(curve: Sequence[Point]) -> str:
    """The latest return, or the losses of a learner that doesn't play."""
    for point in reversed(curve[-RECENT_POINTS:]):
        if (earned := point.get("episode_return")) is not None:
            return f", return {earned:.3g}"
    last = curve[-1] if curve else {}
    losses = [
        name
        for name in last
        if name.endswith(("loss", "likelihood")) and "validation" not in name and last[name] is not None
    ]
    return "".join(f", {name.replace('_', ' ')} {last[name]:.3g}" for name in losses)
