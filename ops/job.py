"""An op is given a `Job`, which holds only the settings in its fingerprint, so that it can't depend on others.

An *op* is the function that builds one partition of an asset, and the folder that it fills is an *artifact*. Its
*recipe* is the settings that shape that artifact. The *fingerprint* is a hash of all that shapes it, and names it in
the *store*, where artifacts are kept. A *preflight* is an asset's quick test before a run, and is given a `Trial`.

A *pinned name* identifies a model or a user's code by its content, and not by its path. The *label cache* keeps the
vectors that a model gave for prompts, so that they need not be computed again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from ops.execution.settings import ExecutionSettings
from ops.settings import Settings
from resources.plugins import Locations
from resources.runtime.progress import Advance, Bars, ProgressReading, counting
from resources.store.artifact import Artifact
from resources.store.checkpoints import TRAIN, Checkpoints, CurvePoint, ProgressWriter
from resources.store.label_cache import LabelCache
from resources.store.store import ArtifactStore

Recipe = TypeVar("Recipe", bound=Settings, covariant=True)

_RECENT_POINTS = 20  # how far back in a learning curve a progress bar looks for a return


@dataclass(frozen=True)
class Job(Generic[Recipe]):
    """A `Job` is all that an op's `build` gets to make one artifact: a recipe, inputs and an empty folder."""

    name: str  # of the asset and its partition
    recipe: Recipe  # the settings that shape the output
    inputs: Sequence[Artifact]
    output: Path  # an empty folder to fill
    checkpoints: Checkpoints  # progress that survives an interruption
    execution: ExecutionSettings  # where and how fast to work
    locations: Locations  # where each pinned name, of a model or of a user's code, is on this machine
    store: ArtifactStore
    fingerprint: str
    asset_order: Sequence[str]  # every asset, inputs first, for a report's lineage
    policy_loaders: Mapping[str, str]  # by asset, since an input may be another study's checkpoint
    recipe_types: Mapping[str, Any]  # by asset, for a report's list of settings
    peers: Sequence[Artifact] = ()  # other shards that the output will be used with. They may refuse it, never shape it
    is_rebuild: bool = False
    progress_log: ProgressWriter | None = None
    is_watched: bool = False  # whether a run shows this job's progress, so that it needs no bar of its own

    @property
    def label_cache(self) -> LabelCache:
        """The label cache is the store's. A rebuild writes to it, but reads nothing from it."""
        return LabelCache(self.store.label_cache, self.execution.label_cache_bytes, is_write_only=self.is_rebuild)

    def all(self, asset: str) -> list[Artifact]:
        """Return the inputs that are partitions of `asset`, in partition order."""
        return [artifact for artifact in self.inputs if artifact.manifest.asset == asset]

    def one(self, asset: str) -> Artifact:
        """Return the input of `asset`, of which there must be exactly one."""
        [artifact] = self.all(asset)
        return artifact

    @contextmanager
    def progress(
        self,
        total: int,
        unit: str,
        done: int = 0,
        curve: Callable[[], Sequence[CurvePoint]] = tuple,
        group: str = TRAIN,
    ) -> Iterator[Advance]:
        """Show progress from `done` to `total`, and yield a function to call with each amount of work finished.

        A learner passes `curve`, which returns its learning curve so far. That goes to MLflow as it grows, as the
        metrics `group/…`.
        """
        display = nullcontext() if self.is_watched else Bars()
        with display as bars:

            def show(reading: ProgressReading) -> None:
                points = curve()
                reading = reading._replace(text=reading.text + _summarise_curve(points))
                if bars:
                    bars.show(self.name, reading)
                if self.progress_log:
                    self.progress_log.write(reading, points, group)

            with counting(show, total, unit, done) as advance:
                yield advance


@dataclass(frozen=True)
class Trial(Generic[Recipe]):
    """A `Trial` is what an asset's preflight gets, to try out before a run what its op will need."""

    recipes: Sequence[Recipe]  # of the partitions that are to be built
    study_settings: Any  # the study's section of the experiment, to blame the right file
    locations: Locations
    execution: ExecutionSettings
    store: ArtifactStore


def _summarise_curve(curve: Sequence[CurvePoint]) -> str:
    """Return the end of a progress line: the latest return, or the losses of a learner that doesn't play."""
    if not curve:
        return ""

    for point in reversed(curve[-_RECENT_POINTS:]):
        episode_return = point.get("episode_return")
        if episode_return is not None:
            return f", return {episode_return:.3g}"

    summary = ""
    for name, value in curve[-1].items():
        is_training_loss = name.endswith(("loss", "likelihood")) and "validation" not in name
        if is_training_loss and value is not None:
            summary += f", {name.replace('_', ' ')} {value:.3g}"
    return summary
