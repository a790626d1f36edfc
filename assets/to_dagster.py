"""Each study's assets become Dagster assets here, with their partitions, dependencies, checks and metadata.

`assets.registry` declares the assets, and names the op of each.

There an `AssetKind` declares an asset, and an `Edge` one of its inputs. An *artifact* is a built partition in
Craftline's store, and its *manifest* records how it was made. An asset's *place* is where it is built: on this machine,
in a SLURM job or by a queue's workers. `pipeline.definitions` calls `build_assets`.
"""

import pkgutil
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import dagster as dg

from assets.registry import GRAPH, STUDIES, partitions_read, place_of
from assets.settings import VARIANT_MARK, Experiment
from assets.spec import AssetKind, Edge
from ops.report.previews import Markdown
from ops.report.settings import PAGE
from resources.home.layout import PAGES_ROUTE
from resources.runtime.addresses import without_passwords
from resources.store.artifact import Artifact

RESOURCE_KEY = "experiment"
"""The key of the one resource that every asset and op needs. The launchpad's overrides go under it."""

Metadata = dict[str, Any]
"""What Dagster's UI shows beside an event, by label."""

AssetBody = Callable[[dg.AssetExecutionContext], Iterator[Any]]
"""The function that materialises whichever asset its context names, and yields Dagster's events."""

_LOCAL_POOL = "this_machine"  # the concurrency pool of assets that are built by their run's own workers
_BADGE_BY_PLACE = {"here": "python", "slurm": "slurm", "queue": "redis"}  # Dagster calls its badges kinds


def build_assets(
    experiment: Experiment, body: AssetBody, *, has_shared_workers: bool = False
) -> list[dg.AssetsDefinition]:
    """Return a Dagster asset for each asset that a run of the experiment builds.

    Without shared workers each run would fill the machine, so runs that build on this machine are made to take turns.
    """
    kinds = [kind for kind in GRAPH.values() if kind.is_used(experiment) and kind.is_read(experiment)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)  # backfill policies are in beta
        return [_define_asset(experiment, kind, body, has_shared_workers) for kind in kinds]


def _define_asset(
    experiment: Experiment, kind: AssetKind, body: AssetBody, has_shared_workers: bool
) -> dg.AssetsDefinition:
    key = asset_key(experiment.name, kind.name)
    place = place_of(kind.name, experiment.execution)
    dependencies = [_define_dependency(experiment, kind, edge) for edge in kind.inputs]

    badges = {_BADGE_BY_PLACE[place]}
    if kind.is_checkpoint:
        badges.add("mlflow")

    @dg.asset(
        key=key,
        description=kind.description,
        group_name=_group_name(experiment, kind),
        kinds=badges,
        code_version=str(kind.code_version),
        partitions_def=_define_partitions(experiment, kind.name),
        # One run takes all the chosen partitions, and builds them side by side.
        backfill_policy=dg.BackfillPolicy.single_run(),
        deps=[dependency for dependency in dependencies if dependency],
        # A run over many partitions has one result for each check.
        check_specs=[
            dg.AssetCheckSpec(check.name, asset=key, description=check.description, blocking=True)
            for check in kind.load_checks()
        ],
        required_resource_keys={RESOURCE_KEY},
        pool=_LOCAL_POOL if place == "here" and not has_shared_workers else None,
    )
    def materialise(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]:
        yield from body(context)

    return materialise


def _group_name(experiment: Experiment, kind: AssetKind) -> str:
    """Return the title of the asset's box under Lineage. It is its study or, in a sweep, its variant."""
    if VARIANT_MARK in experiment.name:
        return as_identifier(experiment.name)
    return kind.study_name


def as_identifier(text: str) -> str:
    """Return text in the form that Dagster takes for the name of a group, a job or an op."""
    return re.sub(r"\W", "_", text)


def _define_dependency(experiment: Experiment, kind: AssetKind, edge: Edge) -> dg.AssetDep | None:
    """Return Dagster's form of one of an asset's inputs, or None if no partition reads it or Dagster can't show it."""
    if edge.asset == kind.name:  # Dagster lets only time windows depend on their own asset
        return None

    readers_by_upstream: dict[str | None, list[str | None]] = defaultdict(list)
    for downstream, upstreams in partitions_read(edge, experiment, kind.partitions(experiment)).items():
        for upstream in upstreams:
            readers_by_upstream[upstream].append(downstream)
    if not readers_by_upstream:
        return None

    upstream_partitions = _define_partitions(experiment, edge.asset)
    downstream_partitions = _define_partitions(experiment, kind.name)
    mapping = None
    if upstream_partitions and downstream_partitions:
        mapping = _partition_mapping(upstream_partitions, downstream_partitions, readers_by_upstream)
    return dg.AssetDep(asset_key(experiment.name, edge.asset), partition_mapping=mapping)


def _partition_mapping(
    upstream: dg.StaticPartitionsDefinition,
    downstream: dg.StaticPartitionsDefinition,
    readers_by_upstream: dict[str | None, list[str | None]],
) -> dg.PartitionMapping:
    """Return the simplest of Dagster's mappings that says which downstream partitions read each upstream one."""
    downstream_keys = list(downstream.get_partition_keys())
    if downstream == upstream and readers_by_upstream == {key: [key] for key in downstream_keys}:
        return dg.IdentityPartitionMapping()  # which lets a backfill put both assets in one run
    if readers_by_upstream == dict.fromkeys(upstream.get_partition_keys(), downstream_keys):
        return dg.AllPartitionMapping()
    return dg.StaticPartitionMapping(
        {str(key): list(map(str, readers)) for key, readers in readers_by_upstream.items()}
    )


def _define_partitions(experiment: Experiment, asset: str) -> dg.StaticPartitionsDefinition | None:
    """Return the asset's partitions, or None if Dagster is to show it as unpartitioned."""
    keys = [key for key in GRAPH[asset].partitions(experiment) if key is not None]
    if not keys or GRAPH[asset].is_single_partition:
        return None
    return dg.StaticPartitionsDefinition(keys)


def asset_key(experiment: str, asset: str) -> dg.AssetKey:
    """Return an asset's key. It starts with the experiment's name, so that each in a home keeps its own status."""
    return dg.AssetKey([experiment, asset])


def partition_key(asset: str, partition: str | None) -> str | None:
    """Return Dagster's key for a partition, which is None if the asset never has more than one."""
    if asset in GRAPH and GRAPH[asset].is_single_partition:
        return None
    return partition


def metadata_of(experiment: str, artifact: Artifact) -> Metadata:
    """Return the links, figures, previews and settings that the UI shows beside an artifact's materialisation."""
    manifest = artifact.manifest
    kind = GRAPH.get(manifest.asset) or AssetKind(manifest.asset, "", "")  # it may have been taken out of the graph

    metadata: Metadata = {
        **_links_to_pages(experiment, kind, manifest.fingerprint),
        "path": artifact.path,
        "fingerprint": manifest.fingerprint,
        "bytes": sum(entry.size for entry in manifest.files.values()),
        "build_seconds": round(manifest.timings.seconds, 2),
        "host": manifest.provenance.host,
        **manifest.summary,
    }
    if kind.is_report:
        metadata["page"] = artifact.path / PAGE
    if kind.preview:
        make_preview = pkgutil.resolve_name(kind.preview)
        metadata.update(make_preview(artifact))
    metadata["settings"] = _hide_passwords(manifest.settings)

    return {
        label: dg.MetadataValue.md(value) if isinstance(value, Markdown) else value for label, value in metadata.items()
    }


def _links_to_pages(experiment: str, kind: AssetKind, fingerprint: str) -> Metadata:
    """Return links to the pages that `craftline ui` serves for an artifact."""
    pages = {}
    if kind.is_report:
        pages["report"] = f"report/{kind.name}/{fingerprint}"
        is_in_sweep = VARIANT_MARK in experiment
        if is_in_sweep and STUDIES[kind.study_name].has_results:
            pages["comparison"] = "comparison"
    if kind.is_shard:
        pages["viewer"] = f"viewer/{kind.name}/{fingerprint}"
    return {label: dg.MetadataValue.url(f"{PAGES_ROUTE}/{page}") for label, page in pages.items()}


def _hide_passwords(settings: Any) -> Any:
    """Take the passwords out of any addresses in nested settings. An older home's may hold some."""
    if isinstance(settings, dict):
        return {key: _hide_passwords(value) for key, value in settings.items()}
    if isinstance(settings, str):
        return without_passwords(settings)
    return settings
