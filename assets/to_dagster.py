"""Every study's assets, as Dagster sees them. `assets.registry` declares them, and names the op of each."""

import pkgutil
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import dagster as dg

from assets.registry import GRAPH, partitions_along, place_of
from assets.settings import Experiment
from assets.spec import AssetKind, Edge
from ops.report.previews import Markdown
from ops.report.settings import PAGE
from resources.store.artifact import Artifact
from resources.tracking.dagster_instance import THIS_MACHINE

SESSION = "experiment"
"""The resource's key, which is also where the launchpad's overrides go. It maps a name to a `Session`."""
Metadata = dict[str, Any]


def build_assets(experiment: Experiment) -> list[dg.AssetsDefinition]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.PreviewWarning)  # checks with partitions
        return [_asset(experiment, kind) for kind in GRAPH.values() if kind.is_used(experiment)]


def _asset(experiment: Experiment, kind: AssetKind) -> dg.AssetsDefinition:
    key = asset_key(experiment, kind.name)
    partitions = partitions_of(experiment, kind.name)
    checks = [
        dg.AssetCheckSpec(
            check.name, asset=key, description=check.description, blocking=True, partitions_def=partitions
        )
        for check in kind.load_checks()
    ]

    @dg.asset(
        key=key,
        description=kind.description,
        group_name=kind.group,
        partitions_def=partitions,
        deps=[dependency for edge in kind.inputs if (dependency := _dependency(experiment, kind, edge))],
        check_specs=checks,
        required_resource_keys={SESSION},
        output_required=False,
        pool=THIS_MACHINE if place_of(kind.name, experiment.execution) == "here" else None,
    )
    def materialise(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]:
        yield from getattr(context.resources, SESSION)(experiment.name).materialise(kind.name, context)

    return materialise


def _dependency(experiment: Experiment, kind: AssetKind, edge: Edge) -> dg.AssetDep | None:
    feeds: dict[str | None, list[str | None]] = defaultdict(list)
    for downstream in kind.partitions(experiment):
        for upstream in partitions_along(edge, experiment, downstream):
            feeds[upstream].append(downstream)
    if not feeds or edge.asset == kind.name:  # Dagster lets only time windows depend on their own asset
        return None
    mapping = None
    if partitions_of(experiment, kind.name) and partitions_of(experiment, edge.asset):
        mapping = dg.StaticPartitionMapping({str(up): list(map(str, down)) for up, down in feeds.items()})
    return dg.AssetDep(asset_key(experiment, edge.asset), partition_mapping=mapping)


def asset_key(experiment: Experiment, asset: str) -> dg.AssetKey:
    """Prefixed, so that two experiments in one home keep their own status."""
    return dg.AssetKey([experiment.name, asset])


def partitions_of(experiment: Experiment, asset: str) -> dg.StaticPartitionsDefinition | None:
    keys = [key for key in GRAPH[asset].partitions(experiment) if key is not None]
    return dg.StaticPartitionsDefinition(keys) if keys else None


def metadata_of(artifact: Artifact) -> Metadata:
    """What the UI shows beside a materialisation."""
    manifest = artifact.manifest
    kind = GRAPH.get(manifest.asset) or AssetKind(manifest.asset, "", "")  # it may have been taken out of the graph
    shown = {
        "path": artifact.path,
        "fingerprint": manifest.fingerprint,
        "bytes": sum(entry.size for entry in manifest.files.values()),
        "build_seconds": round(manifest.timings.seconds, 2),
        "host": manifest.provenance.host,
        **manifest.summary,
        **({"page": artifact.path / PAGE} if kind.is_report else {}),
        **(pkgutil.resolve_name(kind.preview)(artifact) if kind.preview else {}),
        "settings": manifest.settings,
    }
    return {key: dg.MetadataValue.md(value) if isinstance(value, Markdown) else value for key, value in shown.items()}
