"""Every study's assets, as Dagster sees them. `assets.registry` declares them, and names the op of each."""

import pkgutil
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import dagster as dg

from assets.registry import GRAPH, STUDIES, partitions_read, place_of
from assets.settings import VARIANT_MARK, Experiment
from assets.spec import AssetKind, Edge
from ops.report.previews import Markdown
from ops.report.settings import PAGE
from resources.home.layout import PAGES
from resources.runtime.addresses import without_passwords
from resources.store.artifact import Artifact

SESSION = "experiment"
"""The resource's key, which is also where the launchpad's overrides go. It is a `Session`."""
THIS_MACHINE = "this_machine"
"""The pool of assets that are built by their run's own workers."""
Metadata = dict[str, Any]

_KINDS_OF_PLACES = {"here": ["python"], "slurm": ["slurm"], "queue": ["redis"]}


def build_assets(experiment: Experiment, *, has_shared_workers: bool = False) -> list[dg.AssetsDefinition]:
    """Without shared workers, each run would fill the machine, so they are made to take turns."""
    kinds = [kind for kind in GRAPH.values() if kind.is_used(experiment) and kind.is_read(experiment)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)  # backfill policies
        return [_asset(experiment, kind, has_shared_workers) for kind in kinds]


def _asset(experiment: Experiment, kind: AssetKind, has_shared_workers: bool) -> dg.AssetsDefinition:
    key, place = asset_key(experiment.name, kind.name), place_of(kind.name, experiment.execution)

    @dg.asset(
        key=key,
        description=kind.description,
        group_name=kind.group,
        kinds={*_KINDS_OF_PLACES[place], *["mlflow"] * kind.is_checkpoint},
        code_version=str(kind.code_version),
        partitions_def=partitions_of(experiment, kind.name),
        # One run takes all the chosen partitions, and builds them side by side.
        backfill_policy=dg.BackfillPolicy.single_run(),
        deps=[dependency for edge in kind.inputs if (dependency := _dependency(experiment, kind, edge))],
        # A run over many partitions has one result for each check.
        check_specs=[
            dg.AssetCheckSpec(check.name, asset=key, description=check.description, blocking=True)
            for check in kind.load_checks()
        ],
        required_resource_keys={SESSION},
        pool=THIS_MACHINE if place == "here" and not has_shared_workers else None,
    )
    def materialise(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]:
        yield from getattr(context.resources, SESSION).materialise(context)

    return materialise


def _dependency(experiment: Experiment, kind: AssetKind, edge: Edge) -> dg.AssetDep | None:
    own, theirs = (partitions_of(experiment, asset) for asset in (kind.name, edge.asset))
    feeds: dict[str | None, list[str | None]] = defaultdict(list)
    for downstream, upstreams in partitions_read(edge, experiment, kind.partitions(experiment)).items():
        for upstream in upstreams:
            feeds[upstream].append(downstream)
    if not feeds or edge.asset == kind.name:  # Dagster lets only time windows depend on their own asset
        return None
    mapping: dg.PartitionMapping | None = None
    if own and theirs:
        keys = list(own.get_partition_keys())
        if own == theirs and feeds == {key: [key] for key in keys}:
            mapping = dg.IdentityPartitionMapping()  # which lets a backfill put both in one run
        elif feeds == dict.fromkeys(theirs.get_partition_keys(), keys):
            mapping = dg.AllPartitionMapping()
        else:
            mapping = dg.StaticPartitionMapping({str(up): list(map(str, down)) for up, down in feeds.items()})
    return dg.AssetDep(asset_key(experiment.name, edge.asset), partition_mapping=mapping)


def asset_key(experiment: str, asset: str) -> dg.AssetKey:
    """Prefixed, so that two experiments in one home keep their own status."""
    return dg.AssetKey([experiment, asset])


def partitions_of(experiment: Experiment, asset: str) -> dg.StaticPartitionsDefinition | None:
    keys = [key for key in GRAPH[asset].partitions(experiment) if key is not None]
    return dg.StaticPartitionsDefinition(keys) if keys and not GRAPH[asset].has_one else None


def partition_key(asset: str, partition: str | None) -> str | None:
    """A partition, as Dagster knows it."""
    return None if asset in GRAPH and GRAPH[asset].has_one else partition


def metadata_of(experiment: str, artifact: Artifact) -> Metadata:
    """What the UI shows beside a materialisation."""
    manifest = artifact.manifest
    kind = GRAPH.get(manifest.asset) or AssetKind(manifest.asset, "", "")  # it may have been taken out of the graph
    links = {
        "report": kind.is_report and f"report/{manifest.asset}/{manifest.fingerprint}",
        "comparison": kind.is_report
        and VARIANT_MARK in experiment
        and STUDIES[kind.group].has_results
        and "comparison",
        "viewer": kind.is_shard and f"viewer/{manifest.asset}/{manifest.fingerprint}",
    }
    shown = {
        **{name: dg.MetadataValue.url(f"{PAGES}/{page}") for name, page in links.items() if page},
        "path": artifact.path,
        "fingerprint": manifest.fingerprint,
        "bytes": sum(entry.size for entry in manifest.files.values()),
        "build_seconds": round(manifest.timings.seconds, 2),
        "host": manifest.provenance.host,
        **manifest.summary,
        **({"page": artifact.path / PAGE} if kind.is_report else {}),
        **(pkgutil.resolve_name(kind.preview)(artifact) if kind.preview else {}),
        "settings": _without_passwords(manifest.settings),
    }
    return {key: dg.MetadataValue.md(value) if isinstance(value, Markdown) else value for key, value in shown.items()}


def _without_passwords(value: Any) -> Any:
    """An older home's settings may hold one."""
    if isinstance(value, dict):
        return {key: _without_passwords(inner) for key, inner in value.items()}
    return without_passwords(value) if isinstance(value, str) else value
