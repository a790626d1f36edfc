"""The events that tell Dagster about an asset from a job that is not an asset job."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_type_hints

import dagster as dg

from assets.planner.plan import Step
from assets.settings import Experiment
from assets.to_dagster import Metadata, asset_key
from pipeline.orchestration.session import Materialised
from resources.store.artifact import Artifact
from resources.store.manifest import CheckResult

# Dagster exports the type of this argument only through the signature that takes it.
_CheckTarget = get_args(get_type_hints(dg.AssetCheckEvaluation)["target_materialization_data"])[0]


def materialisation(experiment: str, artifact: Artifact, metadata: Metadata) -> dg.AssetMaterialization:
    manifest = artifact.manifest
    tags = {"dagster/data_version": manifest.fingerprint, "dagster/data_version_is_user_provided": "true"}
    return dg.AssetMaterialization(
        [experiment, manifest.asset], partition=manifest.partition, metadata=metadata, tags=tags
    )


def materialisation_events(
    instance: dg.DagsterInstance, experiment: Experiment, step: Step, materialised: Materialised
) -> Iterator[dg.AssetMaterialization | dg.AssetCheckEvaluation]:
    key = asset_key(experiment, step.asset)
    partition = step.node.partition
    yield materialisation(experiment.name, materialised.artifact, materialised.metadata)

    # The UI shows a check as not run unless it points at the materialisation.
    wanted = dg.AssetRecordsFilter(key, asset_partitions=[partition] if partition else None)
    [record] = instance.fetch_materializations(wanted, limit=1).records
    target = _CheckTarget(storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp)
    yield from check_events(experiment, step, materialised.artifact.manifest.checks, target)


def check_events(
    experiment: Experiment, step: Step, results: Sequence[CheckResult], target: Any = None
) -> Iterator[dg.AssetCheckEvaluation]:
    # Not marked as blocking, which would stop every later asset. The job blocks just the dependants.
    for result in results:
        yield dg.AssetCheckEvaluation(
            asset_key(experiment, step.asset),
            result.name,
            passed=not result.problem,
            description=result.problem,
            partition=step.node.partition,
            target_materialization_data=target,
        )
