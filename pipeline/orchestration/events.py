"""What Dagster is told about an asset's partitions. The job and the assets' own steps say the same."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, get_args, get_type_hints

import dagster as dg

# Dagster has no public way to say either, outside an asset job or before its step ends.
from dagster._core.definitions.source_asset import SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION
from dagster._core.events import AssetMaterializationPlannedData

from assets.planner.plan import AssetPartition
from assets.planner.selection import partition_ranges
from assets.to_dagster import Metadata, asset_key, partition_key
from resources.store.artifact import Artifact
from resources.store.manifest import CheckResult

# Dagster exports the type of this argument only through the signature that takes it.
_CheckTarget = get_args(get_type_hints(dg.AssetCheckEvaluation)["target_materialization_data"])[0]

Results = Mapping[str | None, tuple[CheckResult, ...]]
"""An asset's checks, by partition."""

ALREADY_REPORTED = {SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION: True}
"""As a step's metadata. Otherwise Dagster reports every partition again as the step ends, with one data version."""


def materialisation(experiment: str, artifact: Artifact, metadata: Metadata) -> dg.AssetMaterialization:
    manifest = artifact.manifest
    tags = {"dagster/data_version": manifest.fingerprint, "dagster/data_version_is_user_provided": "true"}
    partition = partition_key(manifest.asset, manifest.partition)
    return dg.AssetMaterialization(asset_key(experiment, manifest.asset), None, metadata, partition, tags)


def observation(experiment: str, node: AssetPartition, metadata: Metadata) -> dg.AssetObservation:
    return dg.AssetObservation(asset_key(experiment, node.asset), partition=partition_key(*node), metadata=metadata)


def report_attempt(context: dg.OpExecutionContext, experiment: str, node: AssetPartition) -> None:
    """The partition then shows as materialising, and as failed if the run fails without it."""
    planned = AssetMaterializationPlannedData(asset_key(experiment, node.asset), partition_key(*node))
    event = dg.DagsterEvent.build_asset_materialization_planned_event(context.job_name, str(context.op_handle), planned)
    context.instance.report_dagster_event(event, context.run.run_id)


class CheckOutcome(NamedTuple):
    name: str
    passed: bool
    description: str | None


def check_outcomes(results: Results) -> Iterator[CheckOutcome]:
    """One for each check of an asset, from its partitions' results."""
    for name in dict.fromkeys(result.name for own in results.values() for result in own):
        problems = {key: r.problem for key, own in results.items() for r in own if r.name == name and r.problem}
        if problems:
            where = _partitions(list(problems))
            yield CheckOutcome(name, False, f"{where and f'Failed on {where}. '}{next(iter(problems.values()))}")
        else:
            yield CheckOutcome(name, True, f"Passed on {where}." if (where := _partitions(list(results))) else None)


def _partitions(keys: list[str | None]) -> str:
    return partition_ranges(sorted(filter(None, keys), key=lambda key: (len(key), key)))


def check_evaluations(
    instance: dg.DagsterInstance, experiment: str, results: Mapping[str, Results], nodes: Iterable[AssetPartition]
) -> Iterator[dg.AssetCheckEvaluation]:
    """Of the assets of `nodes`, from a step that is not their own. `results` are by asset."""
    for asset in dict.fromkeys(node.asset for node in nodes if any(results.get(node.asset, {}).values())):
        key = asset_key(experiment, asset)
        target: Any = None  # the UI shows a check as not run unless it points at the latest materialisation
        for record in instance.fetch_materializations(key, limit=1).records:
            target = _CheckTarget(storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp)
        for name, passed, text in check_outcomes(results[asset]):
            yield dg.AssetCheckEvaluation(key, name, passed, description=text, target_materialization_data=target)
