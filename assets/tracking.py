"""What MLflow is told about checkpoints and their evaluations."""

from typing import TYPE_CHECKING, Any

from ops.evaluation.results import EPISODES, Results
from ops.policies.arms import MODEL, labels_of
from ops.policies.card import CARD, CHECKPOINT_ASSETS, CURVES, PolicyCard
from ops.report.writing import merged_settings
from resources.store.artifact import Artifact
from resources.store.lineage import lineage
from resources.store.store import ArtifactStore
from resources.store.tables import read_table

if TYPE_CHECKING:
    from resources.tracking.mlflow_tracker import Tracker


def track(tracker: "Tracker", store: ArtifactStore, experiment: str, artifact: Artifact) -> str | None:
    """Returns the id of its MLflow run, if it is a checkpoint or an evaluation of one."""
    if artifact.manifest.asset in CHECKPOINT_ASSETS and CARD in artifact:
        return track_checkpoint(tracker, store, experiment, artifact)
    if artifact.manifest.asset == "evaluation":
        for checkpoint in filter(None, map(store.find_build, artifact.manifest.inputs)):
            track_evaluation(tracker, run_id := track_checkpoint(tracker, store, experiment, checkpoint), artifact)
            return run_id
    return None


def track_checkpoint(tracker: "Tracker", store: ArtifactStore, experiment: str, checkpoint: Artifact) -> str:
    """Returns the id of the checkpoint's MLflow run."""
    return tracker.log_checkpoint(
        experiment,
        checkpoint,
        settings=_settings_behind(checkpoint, store),
        curves=read_table(checkpoint, CURVES).to_dicts() if CURVES in checkpoint else [],
        model_name=f"{experiment}.{PolicyCard.read(checkpoint).player}",
        loader_module="ops.policies.pyfunc",
    )


def track_evaluation(tracker: "Tracker", run_id: str, evaluation: Artifact) -> None:
    results = Results.read(evaluation)
    rates = {f"achievements/{name}": rate for name, rate in results.achievement_rates.items()}
    tracker.log_evaluation(run_id, evaluation, results.measures() | rates, EPISODES)


def _settings_behind(checkpoint: Artifact, store: ArtifactStore) -> dict[str, Any]:
    """Its own settings and its ancestors', so that runs can be compared by labeller or by dataset."""
    labels = labels_of(PolicyCard.read(checkpoint).player) or MODEL
    settings = merged_settings(reversed(lineage(store, [checkpoint])), labels)
    settings.pop("shard", None)
    if shards := sum(ref.asset == "trajectories" for ref in checkpoint.manifest.inputs):
        settings["dataset.shards"] = shards
    return settings
