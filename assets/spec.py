"""A study, its assets and their inputs are declared with the classes here: `Study`, `AssetKind` and `Edge`.

Code that is slow to import is named by a `Reference`, so that planning imports none of it.

A *study* is a research question, with the assets that answer it. An asset's *op* is the module that builds it, and its
*recipe* is the settings that shape one partition. A built partition is an *artifact* in the store. Recipes are made
from a `Pinned`, which is the experiment with the names of its models and files resolved to their content.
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
"""A partition is named by a key, such as the shard `3` or the policy `real/0`. An unpartitioned asset has None."""

PartitionFilter = Callable[[Experiment, Partition], bool]
"""A partition filter says whether something holds for one partition of an asset."""

Reference = str
"""A reference names a function or a value as `module:name`, so that it is imported only when it is needed."""


@dataclass(frozen=True)
class Edge:
    """An `Edge` says that an asset reads another, and which of that one's partitions.

    The asset that is read is upstream, and the one that reads it is downstream.
    """

    # The upstream asset.
    asset: str
    # If true, each downstream partition reads one upstream partition. Otherwise it reads all of them.
    same_partition: bool = False
    # Whether a downstream partition has this input at all.
    only_for: PartitionFilter = lambda experiment, downstream: True
    # With `same_partition`, the upstream partition's key, in case it differs from the downstream one's.
    upstream_partition: Callable[[Experiment, Partition], Partition] = lambda experiment, downstream: downstream
    # Without `same_partition`, whether a downstream partition reads this upstream one.
    reads_partition: Callable[[Experiment, Partition, Partition], bool] = lambda experiment, upstream, downstream: True


class Sizing(NamedTuple):
    """A `Sizing` holds what the size of one artifact is estimated from, before it is built."""

    experiment: Experiment
    partition: Partition
    settings: dict[str, Any]  # the artifact's recipe, as JSON
    labels_in: Callable[[Partition], int]  # returns the number of labels in a shard


@dataclass(frozen=True)
class AssetKind:
    """An `AssetKind` declares one asset: what it is made from, which op builds it, and how it is shown."""

    name: str
    description: str
    # A module with a function `build(job)`.
    op: str
    # Increase it when the op starts to write something else for the same recipe and inputs.
    code_version: int = 1
    # The recipe's class of settings, or a union of such classes.
    recipe_type: Any = Settings
    # Returns the settings that shape one partition. By default there are none, and the inputs decide everything.
    recipe: Callable[[Pinned, Partition], Settings] = lambda pinned, partition: Settings()
    partitions: Callable[[Experiment], Sequence[Partition]] = lambda experiment: (None,)
    inputs: tuple[Edge, ...] = ()
    # Whether an experiment has this asset at all.
    is_used: Callable[[Experiment], bool] = lambda experiment: True
    # Whether anything in the experiment reads it. If not, it is built only when a command names it.
    is_read: Callable[[Experiment], bool] = lambda experiment: True
    # Returns where the files are that the recipe names by their content.
    locations: Callable[[Pinned, Partition], Locations] = lambda pinned, partition: pinned.locations

    # --- Estimates, for `--dry-run` ---
    # Returns an artifact's size in bytes.
    size: Callable[[Sizing], int] = lambda sizing: 0
    # Returns its number of files and folders, not counting its own folder and its manifest.
    files: Callable[[Sizing], int] = lambda sizing: 4
    # What its build time is proportional to: keys of its recipe, or `labels` for the number of labels in its shard.
    scales_with: tuple[str, ...] = ()

    # --- Checks ---
    # A function `(Trial) -> None`, which raises before the run what would otherwise fail after hours.
    preflight: Reference | None = None
    # Whether a recipe needs that preflight.
    needs_preflight: Callable[[Any], bool] = lambda recipe: True
    # A tuple of `Check`, which an artifact must pass before it is published.
    checks: Reference | None = None
    # How the op opens its recipe's `env`, if it plays it. The game's behaviour is then recorded and compared.
    plays: Form | None = None
    # Whether, with a recipe, the op refuses to make a partition that disagrees with the other partitions.
    checks_peers: Callable[[Any], bool] = lambda recipe: False

    # --- Where it is built ---
    # Whether a queue worker builds it, if the queue is on.
    is_queued: bool = False
    # The asset whose SLURM settings it takes, if the experiment gives none for this one.
    runs_like: str | None = None

    # --- How Dagster, MLflow and the commands treat it ---
    # A function `(Artifact) -> Preview`, whose result Dagster shows.
    preview: Reference | None = None
    # A checkpoint gets a run and a model in MLflow, and `load_policy` and `evaluate` take it.
    is_checkpoint: bool = False
    # For an evaluation of a checkpoint, its table of episodes. That and its summary go to the checkpoint's MLflow run.
    episodes_file: str | None = None
    # A function `(Artifact) -> Results`, for MLflow and `compare`.
    results: Reference | None = None
    is_report: bool = False
    # For a report, a function from its summary and its inputs, by asset, to each `Plot` by name.
    plots: Reference | None = None
    # A shard opens in the episode viewer.
    is_shard: bool = False
    # Whether it never has more than one partition, so that Dagster need not offer a choice.
    is_single_partition: bool = False
    # The name of its study, which `Study.kinds` fills in.
    study_name: str = "main"

    def load_checks(self) -> tuple[Any, ...]:
        """Import and return the checks that an artifact of this asset must pass."""
        return pkgutil.resolve_name(self.checks) if self.checks else ()

    @property
    def is_chained(self) -> bool:
        """An asset is chained if its partitions build on each other."""
        return any(edge.asset == self.name for edge in self.inputs)


class Clash(NamedTuple):
    """A `Clash` names settings from different sections that can't work together. Loading the file refuses them."""

    problem: str
    keys: tuple[str, ...]  # the key to change, and then the others that play a part


IsPath = Callable[[str, Path], bool]
"""An `IsPath` says whether a setting's value is a path. It gets the value as typed, and the path that it would name."""


def always_a_path(typed: str, path: Path) -> bool:
    """Say that the value is a path, for a setting that can be nothing else."""
    return True


def is_model_folder(typed: str, path: Path) -> bool:
    """Say whether a model is given as a folder, and not as a name on the Hugging Face hub."""
    return path.is_dir() or typed.startswith((".", "~"))


@dataclass(frozen=True)
class Study:
    """A `Study` declares one graph of assets, with its section of the experiment file."""

    # The value of the key `study`, and the name of the study's section in an experiment file.
    name: str
    # Only this study uses them, unless they are named in `shared`.
    assets: tuple[AssetKind, ...]
    # A function from its report's summary to text for the terminal.
    results_table: Reference
    # A module with `paper_table(summary, names)` and `paragraphs(facts, names)`, for a paper.
    paper: str | None = None
    # The class of its section, and that section's description in the settings reference.
    settings: type[Settings] | None = None
    description: str = ""
    # The assets that other studies use too, wherever their `is_used` says so.
    shared: tuple[str, ...] = ()
    # Yields the settings that can't work together. It is called for any experiment that uses one of the assets.
    clashes: Callable[[Experiment], Iterable[Clash]] = lambda experiment: ()
    # The keys whose value may be a path, which is then relative to the experiment's file.
    paths: Mapping[str, IsPath] = field(default_factory=dict)
    # The subclass of `PolicyLoader` that opens its checkpoints.
    policy_loader: Reference = "ops.policies.loading:PolicyLoader"
    # Whether it evaluates in the worlds of a JAX `Environment`, and not in those of a `VectorEnv`.
    has_jax_worlds: bool = True

    @property
    def has_results(self) -> bool:
        """A study has results if `compare` can read the evaluations of one of its assets."""
        return any(kind.results for kind in self.assets)

    @property
    def kinds(self) -> list[AssetKind]:
        """The graph holds the study's assets in this form: named for the study, and used by no other unless shared."""
        return [self._as_member(kind) for kind in self.assets]

    def _as_member(self, kind: AssetKind) -> AssetKind:
        is_shared = kind.name in self.shared

        def is_used(experiment: Experiment) -> bool:
            return (is_shared or experiment.study == self.name) and kind.is_used(experiment)

        return replace(kind, study_name=self.name, is_used=is_used)
