"""How a study, its assets and their inputs are declared.

Code that is slow to import is named by a `Reference`, so that planning imports none of it.
"""

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from assets.pinning import Pinned
from assets.settings import Experiment
from ops.envs.played import Form
from ops.settings import Settings
from resources.plugins import Locations

Partition = str | None
Condition = Callable[[Experiment, Partition], bool]
Reference = str
"""`module:name`."""


@dataclass(frozen=True)
class Edge:
    asset: str
    same_partition: bool = False  # otherwise, all of them
    only_for: Condition = lambda experiment, downstream: True
    renamed: Callable[[Experiment, Partition], Partition] = lambda experiment, downstream: downstream
    keeps: Callable[[Experiment, Partition, Partition], bool] = lambda experiment, upstream, downstream: True


class Sizing(NamedTuple):
    """What an artifact's size is estimated from."""

    experiment: Experiment
    partition: Partition
    settings: dict[str, Any]  # of its recipe
    labels: Callable[[Partition], int]  # how many a shard has


@dataclass(frozen=True)
class AssetKind:
    name: str
    description: str
    op: str  # a module with `build(job)`
    code_version: int = 1  # raise it when the op starts to write something else for the same recipe and inputs
    recipe_type: Any = Settings  # a class of settings, or a union of them
    recipe: Callable[[Pinned, Partition], Settings] = lambda pinned, _: Settings()  # by default, its inputs decide all
    partitions: Callable[[Experiment], Sequence[Partition]] = lambda experiment: (None,)
    inputs: tuple[Edge, ...] = ()
    is_used: Callable[[Experiment], bool] = lambda experiment: True
    is_read: Callable[[Experiment], bool] = lambda experiment: True  # if not, it is built only when it is named
    locations: Callable[[Pinned, Partition], Locations] = lambda pinned, _: pinned.locations

    # Before it is built, and before it is published.
    size: Callable[[Sizing], int] = lambda sizing: 0  # bytes, for `--dry-run`
    files: Callable[[Sizing], int] = lambda sizing: 4  # and folders, beyond its own folder and manifest
    scales_with: tuple[str, ...] = ()  # what its time is proportional to: keys of its recipe, or a shard's `labels`
    preflight: Reference | None = None  # (Trial) -> None, which raises now what would fail after hours
    needs_preflight: Callable[[Any], bool] = lambda recipe: True
    checks: Reference | None = None  # a tuple of `Check`
    plays: Form | None = None  # if its op plays its recipe's `env`, whose behaviour is then recorded and compared
    checks_peers: bool = False  # its op refuses to make a shard that disagrees with the others

    # Where it is built.
    is_queued: bool = False  # by a worker, if the queue is on
    runs_like: str | None = None  # the asset whose SLURM settings it takes, if it has none of its own

    # What Dagster, MLflow and the commands make of it.
    preview: Reference | None = None  # (Artifact) -> Preview
    is_checkpoint: bool = False  # a run and a model in MLflow, which `load_policy` and `evaluate` take
    episodes_file: str | None = None  # if it evaluates a checkpoint; this and its summary go to that one's run
    results: Reference | None = None  # (Artifact) -> Results, for MLflow and `compare`
    is_report: bool = False
    plots: Reference | None = None  # of a report: (its summary, its inputs by asset) -> each `Plot` by name
    is_shard: bool = False  # its artifacts open in the episode viewer
    has_one: bool = False  # partition, which then is no choice to offer in Dagster
    group: str = "main"  # its study, which the registry fills in

    def load_checks(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name(self.checks) if self.checks else ()

    @property
    def is_chained(self) -> bool:
        """Whether its partitions build on each other."""
        return any(edge.asset == self.name for edge in self.inputs)


class Clash(NamedTuple):
    """Settings from different sections that can't work together. They are refused as the file is loaded."""

    problem: str
    keys: tuple[str, ...]  # the one to change, then the others that play a part


IsPath = Callable[[str, Path], bool]
"""Of a value as it was typed, and of the path that it would name."""


def always_a_path(typed: str, path: Path) -> bool:
    return True


def is_model_folder(typed: str, path: Path) -> bool:
    """As opposed to a name on the hub."""
    return path.is_dir() or typed.startswith((".", "~"))


@dataclass(frozen=True)
class Study:
    name: str  # the value of `study`, and the name of its section in an experiment file
    assets: tuple[AssetKind, ...]  # used by this study alone, unless they are `shared`
    results_table: Reference  # (its report's summary) -> text for the terminal
    settings: type[Settings] | None = None  # its section
    description: str = ""  # of that section
    shared: tuple[str, ...] = ()  # assets that other studies use too, as their `is_used` says
    clashes: Callable[[Experiment], Iterable[Clash]] = lambda experiment: ()  # asked where any of its assets is used
    paths: Mapping[str, IsPath] = field(default_factory=dict)  # keys that may be relative to the experiment's file
    policy_loader: Reference = "ops.policies.loading:PolicyLoader"
    has_jax_worlds: bool = True

    @property
    def has_results(self) -> bool:
        return any(kind.results for kind in self.assets)

    @property
    def kinds(self) -> list[AssetKind]:
        """Its assets, as the graph holds them."""

        def own(kind: AssetKind) -> AssetKind:
            is_shared = kind.name in self.shared
            return replace(
                kind, group=self.name, is_used=lambda e: (is_shared or e.study == self.name) and kind.is_used(e)
            )

        return list(map(own, self.assets))
