"""How an asset and its inputs are declared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from assets.main.partitions import Partition
from assets.pinning import Pinned
from assets.settings import Experiment
from ops.settings import Settings
from resources.plugins import Locations

Condition = Callable[[Experiment, Partition], bool]


@dataclass(frozen=True)
class Edge:
    asset: str
    same_partition: bool = False  # otherwise, all of them
    only_for: Condition = lambda experiment, downstream: True
    renamed: Callable[[Experiment, Partition], Partition] = lambda experiment, downstream: downstream
    keeps: Callable[[Partition, Partition], bool] = lambda upstream, downstream: True


@dataclass(frozen=True)
class AssetKind:
    name: str
    description: str
    op: str  # a module with `build(job)`, named so that planning doesn't import it
    code_version: int
    recipe_type: Any  # a class of settings, or a union of them
    recipe: Callable[[Pinned, Partition], Settings]
    partitions: Callable[[Experiment], Sequence[Partition]] = lambda experiment: (None,)
    inputs: tuple[Edge, ...] = ()
    is_used: Callable[[Experiment], bool] = lambda experiment: True
    locations: Callable[[Pinned, Partition], Locations] = lambda pinned, _: pinned.locations
    group: str = "main"  # its study
    is_report: bool = False
    checks_peers: bool = False  # its op refuses to make a shard that disagrees with the others

    @property
    def is_chained(self) -> bool:
        """Whether its partitions build on each other."""
        return any(edge.asset == self.name for edge in self.inputs)


def in_study(study: str, *kinds: AssetKind) -> tuple[AssetKind, ...]:
    """Puts them in its group, and has only that study use them."""

    def restricted(kind: AssetKind) -> AssetKind:
        return replace(kind, group=study, is_used=lambda e: e.study == study and kind.is_used(e))

    return tuple(map(restricted, kinds))
