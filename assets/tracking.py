"""What MLflow is told about checkpoints and their evaluations."""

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

if TYPE_CHECKING:
    from resources.tracking.mlflow_tracker import Tracker, Training


def track(tracker: "Tracker", store: ArtifactStore, experiment: str, artifact: Artifact) -> str | None:
    """Returns the id of its MLflow run, if it is a checkpoint or an evaluation of one."""
    if artifact.manifest.asset in POLICY_LOADERS and CARD in artifact:
        return track_checkpoint(tracker, store, experiment, artifact)
    if (kind := KINDS.get(artifact.manifest.asset)) and kind.episodes_file:
        for checkpoint in filter(None, map(store.find_build, artifact.manifest.inputs)):
            if run_id := track(tracker, store, experiment, checkpoint):
                track_evaluation(tracker, run_id, artifact)
                return run_id
    return None


def is_tracked(asset: str) -> bool:
    return asset in POLICY_LOADERS or KINDS[asset].episodes_file is not None


def track_training(tracker: "Tracker", experiment: str, step: Step, inputs: str, dagster_run_id: str) -> str:
    """Opens the run of a checkpoint that is being trained, and returns its id."""
    training = _training(experiment, step.node, step.fingerprint, inputs, dagster_run_id)
    return tracker.open_run(training, used_settings(step.settings))


def track_checkpoint(tracker: "Tracker", store: ArtifactStore, experiment: str, checkpoint: Artifact) -> str:
    """Returns the id of the checkpoint's MLflow run."""
    manifest = checkpoint.manifest
    node = AssetPartition(manifest.asset, manifest.partition)
    return tracker.log_checkpoint(
        _training(
            experiment, node, manifest.fingerprint, inputs_digest(manifest.inputs), manifest.provenance.dagster_run_id
        ),
        checkpoint,
        settings=lambda: _settings_behind(checkpoint, store),
        curves=read_table(checkpoint, CURVES).to_dicts() if CURVES in checkpoint else [],
        model_name=f"{experiment}.{PolicyCard.read(checkpoint).player}",
        loader_module="ops.policies.pyfunc",
    )


def _training(
    experiment: str, node: AssetPartition, fingerprint: str, inputs: str, dagster_run_id: str | None
) -> "Training":
    from resources.tracking.mlflow_tracker import Training

    # As in `awr_policy[real/0] beta-5 3fa2c1`. The fingerprint tells apart the runs from before and after an edit.
    name = " ".join(filter(None, [node.name, experiment.partition(VARIANT_MARK)[2], fingerprint[:6]]))
    return Training(experiment, name, *node, fingerprint, inputs, dagster_run_id)


def track_evaluation(tracker: "Tracker", run_id: str, evaluation: Artifact) -> None:
    kind = KINDS[evaluation.manifest.asset]
    measures = dict(evaluation.manifest.summary)
    if kind.results:
        results = pkgutil.resolve_name(kind.results)(evaluation)
        measures |= results.measures() | {f"achievements/{n}": rate for n, rate in results.achievement_rates.items()}
    assert kind.episodes_file
    condition = evaluation.manifest.settings.get("condition")
    group = f"condition/{condition['name']}" if condition else "evaluation"
    tracker.log_evaluation(run_id, evaluation, measures, kind.episodes_file, group)


def _settings_behind(checkpoint: Artifact, store: ArtifactStore) -> dict[str, Any]:
    """Its own settings and its ancestors', so that runs can be compared by labeller or by dataset."""
    labels = labels_of(PolicyCard.read(checkpoint).player) or MODEL
    settings = merged_settings(reversed(lineage(store, [checkpoint])), labels)
    settings.pop("shard", None)
    if shards := sum(ref.asset == "trajectories" for ref in checkpoint.manifest.inputs):
        settings["dataset.shards"] = shards
    return settings
