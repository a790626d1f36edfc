"""MLflow is told about checkpoints and their evaluations here.

Each checkpoint has one MLflow run, and its evaluations are attached to that run.

An *artifact* is a built partition of an asset, and its *manifest* records its settings, its inputs and its
*fingerprint*, the hash that identifies it. A *checkpoint* is an artifact that holds a trained policy, and its *card*
describes that policy. `POLICY_LOADERS` has a key for each asset that is one. A *condition* is a change that a policy
meets only in evaluation, such as zeroed labels.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from assets.planner.plan import AssetPartition, Step
from assets.registry import KINDS, POLICY_LOADERS
from assets.settings import VARIANT_MARK
from ops.policies.arms import MODEL, labels_of
from ops.policies.card import CARD, CURVES, PolicyCard
from ops.report.writing import merged_settings, used_settings
from resources.store.artifact import Artifact
from resources.store.lineage import lineage
from resources.store.manifest import inputs_digest
from resources.store.store import ArtifactStore
from resources.store.tables import read_table

if TYPE_CHECKING:  # MLflow is slow to import
    from resources.tracking.mlflow_tracker import TrackedTraining, Tracker


def is_tracked(asset: str) -> bool:
    """Tell whether MLflow is told about an asset, which it is for checkpoints and evaluations."""
    return asset in POLICY_LOADERS or KINDS[asset].episodes_file is not None


def track(tracker: "Tracker", store: ArtifactStore, experiment: str, artifact: Artifact) -> str | None:
    """Log a checkpoint, or an evaluation of one, and return the id of its MLflow run. Anything else gives None."""
    asset = artifact.manifest.asset
    if asset in POLICY_LOADERS and CARD in artifact:
        return track_checkpoint(tracker, store, experiment, artifact)

    kind = KINDS.get(asset)  # a stored asset may have left the graph
    if kind is None or not kind.episodes_file:
        return None
    for ref in artifact.manifest.inputs:
        checkpoint = store.find_build(ref)
        run_id = track(tracker, store, experiment, checkpoint) if checkpoint else None
        if run_id:
            track_evaluation(tracker, run_id, artifact)
            return run_id
    return None


def track_training(tracker: "Tracker", experiment: str, step: Step, inputs: str, dagster_run_id: str) -> str:
    """Open the run of a checkpoint that is being trained, and return its id. `inputs` is the digest of its inputs."""
    training = _describe_training(experiment, step.node, step.fingerprint, inputs, dagster_run_id)
    return tracker.open_run(training, used_settings(step.settings))


def track_checkpoint(tracker: "Tracker", store: ArtifactStore, experiment: str, checkpoint: Artifact) -> str:
    """Log a finished checkpoint with its settings, its curves and its model, and return the id of its run."""
    manifest = checkpoint.manifest
    training = _describe_training(
        experiment,
        AssetPartition(manifest.asset, manifest.partition),
        manifest.fingerprint,
        inputs_digest(manifest.inputs),
        manifest.provenance.dagster_run_id,
    )
    return tracker.log_checkpoint(
        training,
        checkpoint,
        settings=lambda: _settings_behind(checkpoint, store),
        curves=read_table(checkpoint, CURVES).to_dicts() if CURVES in checkpoint else [],
        model_name=f"{experiment}.{PolicyCard.read(checkpoint).player}",
        loader_module="ops.policies.pyfunc",
    )


def track_evaluation(tracker: "Tracker", run_id: str, evaluation: Artifact) -> None:
    """Attach an evaluation's measures and its episodes to the run of the checkpoint that played."""
    kind = KINDS[evaluation.manifest.asset]
    assert kind.episodes_file

    metrics = dict(evaluation.manifest.summary)
    if kind.results:
        results = pkgutil.resolve_name(kind.results)(evaluation)
        metrics.update(results.measures())
        for achievement, rate in results.achievement_rates.items():
            metrics[f"achievements/{achievement}"] = rate

    condition = evaluation.manifest.settings.get("condition")
    group = f"condition/{condition['name']}" if condition else "evaluation"
    tracker.log_evaluation(run_id, evaluation, metrics, kind.episodes_file, group)


def _describe_training(
    experiment: str, node: AssetPartition, fingerprint: str, inputs: str, dagster_run_id: str | None
) -> "TrackedTraining":
    """Identify a checkpoint's run, and give it a name such as `awr_policy[real/0] beta-5 3fa2c1`."""
    from resources.tracking.mlflow_tracker import TrackedTraining

    _, _, variant = experiment.partition(VARIANT_MARK)
    name = f"{node.name} {variant}" if variant else node.name
    run_name = f"{name} {fingerprint[:6]}"  # the fingerprint tells apart the runs from before and after an edit
    return TrackedTraining(experiment, run_name, node.asset, node.partition, fingerprint, inputs, dagster_run_id)


def _settings_behind(checkpoint: Artifact, store: ArtifactStore) -> dict[str, Any]:
    """Return a checkpoint's flat settings with its ancestors', so that runs can be compared by labeller or dataset."""
    labels = labels_of(PolicyCard.read(checkpoint).player) or MODEL
    settings = merged_settings(reversed(lineage(store, [checkpoint])), labels)
    settings.pop("shard", None)

    shards = [ref for ref in checkpoint.manifest.inputs if ref.asset == "trajectories"]
    if shards:
        settings["dataset.shards"] = len(shards)
    return settings
